//! A folder and an address for one run.

use std::fs::{self, Permissions};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use limen_test::place::Place;
use limen_test::running::{Outcome, Running, eventually, run};
use rustix::process::{WaitId, WaitIdOptions, waitid};
use tempfile::TempDir;

use crate::LIMEN;

pub struct Site(TempDir);

impl Site {
    /// Not in the checkout, where a server that gives up root may not be let in.
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
        Self(dir)
    }

    pub fn dir(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    pub fn mkdir(&self, name: &str) {
        fs::create_dir_all(self.path(name)).unwrap();
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let file = self.path(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, content).unwrap();
        fs::set_permissions(file, Permissions::from_mode(0o644)).unwrap();
    }

    /// Nothing, if the file is missing.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into()
    }

    /// `limen run` with these options and no other grant, for a script of `sh`.
    pub fn limen(&self, options: &str, script: &str) -> Command {
        let mut command = Place::Linux.command(self.dir(), LIMEN, &["run"]);
        command.args(options.split_whitespace());
        command.args(["--", "sh", "-c", script]);
        command
    }

    pub fn run(&self, options: &str, script: &str) -> Outcome {
        run(&mut self.limen(options, script))
    }
}

/// Linux first, and then each kind of delegate. A failing test's output ends with its place.
pub fn places() -> impl Iterator<Item = Place> {
    Place::each().inspect(|place| eprintln!("{place:?}"))
}

/// Demands the same from each place as from Linux, and gives that.
#[track_caller]
pub fn same_everywhere(transcript: impl Fn(&Place) -> String) -> String {
    let mut transcripts = places().map(|place| transcript(&place));
    let native = transcripts.next().unwrap();
    for inside in transcripts {
        assert!(inside == native, "Linux:\n{native}\nInside:\n{inside}");
    }
    native
}

pub fn free_address() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap()
}

/// Lets the program serve on that address, and on no other.
pub fn serving(place: &Place, address: SocketAddr) -> Place {
    place.with(&["--listen", &address.to_string()])
}

/// Leaves the status for [`Running::finish`].
pub fn has_ended(running: &Running) -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let status = waitid(WaitId::Pid(running.pid()), options);
    status.unwrap().is_some()
}

/// Waits for something that a server is to bring about.
#[track_caller]
pub fn until(server: &mut Running, what: &str, mut holds: impl FnMut() -> bool) {
    if eventually(|| {
        holds()
            .then_some(true)
            .or(has_ended(server).then_some(false))
    }) != Some(true)
    {
        server.signal(rustix::process::Signal::KILL);
        panic!("never {what}: {}", server.finish());
    }
}

#[track_caller]
pub fn start_server(command: &mut Command, address: SocketAddr) -> Running {
    let mut server = Running::start(command);
    until(&mut server, "listens", || {
        TcpStream::connect(address).is_ok()
    });
    server
}
