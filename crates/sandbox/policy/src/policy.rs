//! What the program may reach. It is fixed for the run, and decided on
//! descriptors: a path is resolved once, and the call acts on what was found.

use std::io::{ErrorKind, IsTerminal};
use std::os::fd::{AsRawFd, RawFd};
use std::path::{self, Path};
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result, anyhow};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::tcgetsid;

use crate::fs::file::{Access, FileRef, Mounts, proc_fd_path};
use crate::fs::tmp::PrivateTmp;
use crate::fs::tree::Tree;
use crate::fs::unix::UnixSockets;
use crate::learn::{Recorder, Use};
use crate::net::Network;
use crate::say::{cause, quoted, say};
use crate::{Grants, defaults, lock};

/// What all of a run's processes share.
pub struct Policy {
    pub tree: Tree,
    pub mounts: Mounts,
    pub network: Network,
    pub unix: UnixSockets,
    /// Set if what would be denied is to be allowed and noted.
    pub recorder: Option<Recorder>,
    /// The nodes of /dev/tty and /dev/pts, through which the program's own terminals are opened.
    pub terminals: [Option<usize>; 2],
    /// The caller's working directory.
    pub start: FileRef,
}

impl Policy {
    /// Also gives what holds the private folders, unless the real ones are granted.
    pub fn new(
        grants: &Grants,
        program: &Path,
        recorder: Option<Recorder>,
    ) -> Result<(Self, Option<PrivateTmp>)> {
        let mut tree = Tree::new().context("cannot open / and /proc")?;
        for (paths, access) in [
            (defaults::READ, Access::Read),
            (defaults::DEVICES, Access::Device),
        ] {
            // No system has them all.
            paths
                .iter()
                .for_each(|path| _ = tree.grant(path.as_ref(), access));
        }
        for path in defaults::TRAVERSABLE {
            _ = tree.insert(path.as_ref());
        }
        show_terminals(&mut tree);
        let terminals = ["/dev/tty", "/dev/pts"].map(|path| tree.insert(path.as_ref()).ok());
        let mut grant = |path: &Path, access| {
            path::absolute(path)
                .and_then(|path| Ok(tree.grant(&path, access)?))
                .map_err(|error| {
                    let is_new = access == Access::Write && error.kind() == ErrorKind::NotFound;
                    let advice = if is_new {
                        "; to let the program create it, grant its folder"
                    } else {
                        ""
                    };
                    anyhow!("cannot grant {}: {}{advice}", quoted(path), cause(error))
                })
        };
        grant(program, Access::Read)?;
        let mut given = Vec::new();
        for (paths, access) in [(&grants.read, Access::Read), (&grants.write, Access::Write)] {
            for path in paths {
                given.push((path, access, grant(path, access)?));
            }
        }
        let unix = UnixSockets::new(&grants.unix, &mut tree)?;
        let cwd = env::current_dir()
            .ok()
            .and_then(|cwd| tree.insert(&cwd).ok());

        let mut tmp = None;
        tree.finish(&mut tmp)?;
        for (path, access, node) in given {
            if tree.is_proc(node) {
                say(format_args!(
                    "{} is in /proc, which no flag opens further",
                    quoted(path)
                ));
            } else if access == Access::Write && tree.is_file_in_private(node) {
                say(format_args!(
                    "files made beside {} are private, and go when the run ends; to keep them, grant its folder",
                    quoted(path)
                ));
            } else if access == Access::Read && tree.is_in_writable(node) {
                say(format_args!(
                    "{} stays writable, as it is in a --rw folder",
                    quoted(path)
                ));
            }
        }
        let start = match cwd {
            Some(node) => tree.file(node),
            None => tree
                .unnamed_cwd()
                .context("cannot open the working directory")?,
        };
        let policy = Self {
            tree,
            mounts: Mounts::default(),
            network: Network::new(grants),
            unix,
            recorder,
            terminals,
            start,
        };
        Ok((policy, tmp))
    }

    /// Notes a use if the run learns, and says whether it does.
    pub fn learns(&self, what: Use, text: &[u8]) -> bool {
        self.recorder
            .as_ref()
            .inspect(|it| it.note(what, text))
            .is_some()
    }

    /// The descriptors of the files that it holds open.
    pub fn held(&self) -> impl Iterator<Item = &Arc<std::os::fd::OwnedFd>> {
        self.tree.held().chain([&self.start]).map(|file| &file.fd)
    }

    /// All the descriptors that it holds.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let recorder = self.recorder.iter().map(|it| it.file.as_raw_fd());
        self.held()
            .map(|fd| fd.as_raw_fd())
            .chain(recorder)
            .collect()
    }

    /// Keeps other threads out of its locks, so that a fork finds them free.
    pub fn lock_for_fork(&self) -> impl Sized {
        let recorder = self.recorder.as_ref().map(|it| lock(&it.noted));
        (lock(&self.mounts.0), lock(&self.network.senders), recorder)
    }
}

/// Lets the program find its terminal's name, and open /dev/tty if that is its stdin anyway.
fn show_terminals(tree: &mut Tree) {
    for terminal in [stdin(), stdout(), stderr()]
        .iter()
        .filter(|fd| fd.is_terminal())
    {
        if let Ok(name) = fs::read_link(proc_fd_path(terminal)) {
            _ = tree.insert(&name);
        }
    }
    if tcgetsid(stdin()).is_ok()
        && fcntl_getfl(stdin()).is_ok_and(|flags| flags.contains(OFlags::RDWR))
    {
        _ = tree.grant("/dev/tty".as_ref(), Access::Device);
    }
}
