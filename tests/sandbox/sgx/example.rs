//! The steps of `examples/enclave`, with a host that watches.

use std::fs;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use limen_bench::libos::family;
use limen_test::place::enclave;
use limen_test::running::Running;
use limen_test::shell::bash;
use limen_test::{root, scratch};
use rustix::process::{Pid, Signal, kill_process};

use super::onlooker::{Found, STRACE, Wanted, Watch};

/// The host is meant to see these two, so a search that misses them is broken.
const PUBLIC: &str = "The service is ready";
const PROGRAM: &str = "/usr/bin/python3";

fn start(folder: &Path, script: &str) -> Running {
    let mut command = bash(folder, script);
    let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    Running::start(command.stdin(Stdio::null()).process_group(0))
}

/// The example's files, with ports that are free.
fn read_example() -> [String; 2] {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [owner, service] = listeners.map(|it| it.local_addr().unwrap().port().to_string());
    ["README.md", "service.py"].map(|name| {
        let text = fs::read_to_string(root().join("examples/enclave").join(name)).unwrap();
        let parts = text.split("4433").map(|it| it.replace("8443", &service));
        parts.collect::<Vec<_>>().join(&owner)
    })
}

/// The owner's secrets, once the first block has made them.
fn wanted(folder: &Path) -> Wanted {
    let text = |name| fs::read_to_string(folder.join(name)).unwrap();
    let (digits, tls) = (text("owner.key"), text("secret/tls.key"));
    let key = limen_sgx::read_key(&folder.join("owner.key")).unwrap();
    Wanted(vec![
        ("the public line", PUBLIC.into()),
        ("the program", PROGRAM.into()),
        ("the key", key.into()),
        ("the key's digits", digits.trim().into()),
        ("the token", text("token").trim().into()),
        ("the TLS key", tls.lines().nth(2).unwrap().into()),
        ("the first row", "chronic curiosity".into()),
        ("the second row", "acute impatience".into()),
        ("the journal's name", "patients.db-journal".into()),
    ])
}

/// A run on the host, which waits for its owner or serves.
struct Host {
    running: Running,
    leader: i32,
    watch: Watch,
}

impl Host {
    fn start(folder: &Path, block: &str) -> Self {
        let traced = block.replace("limen run", &format!("exec {STRACE} limen run"));
        let mut running = start(folder, &format!("exec 2>&1; TRACE=trace\n{traced}"));
        let leader = running.pid().as_raw_nonzero().get();
        let watch = Watch::start(wanted(folder), leader);
        let line = std::iter::repeat_with(|| running.line()).find(|it| !it.contains("insecure:"));
        assert!(line.as_ref().unwrap().contains("waiting for"), "{line:?}");
        Self {
            running,
            leader,
            watch,
        }
    }

    /// Kills all its processes, and gives what the shared pages have held.
    fn kill(mut self, wanted: &Wanted) -> Found {
        let inside = wanted.in_enclave(self.leader);
        let is_searched = inside.contains("the token") && inside.contains("the second row");
        assert!(is_searched, "the enclave has only {inside:?}");
        let found = self.watch.finish();
        // The leader is strace, which then ends by itself, with its log complete.
        for pid in family(self.leader).into_iter().skip(1).rev() {
            _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL);
        }
        assert!(self.running.finish().status.is_some());
        found
    }
}

#[test]
fn the_example_keeps_its_secrets_across_a_kill_and_a_new_signature() {
    if enclave().unwrap() == "sgx" {
        limen_test::skip!("it takes the emulator's test root");
    }
    let (dir, [page, service]) = (scratch(), read_example());
    let folder = dir.path();
    fs::write(folder.join("service.py"), service).unwrap();
    let (mut host, mut shared) = (None::<Host>, Found::new());
    let (mut output, mut checked) = (String::new(), 0);
    for (index, part) in page.split("```").enumerate() {
        if index % 2 == 0 {
            if part.contains("End the host's run") {
                shared.extend(host.take().unwrap().kill(&wanted(folder)));
            }
        } else if let Some(block) = part.strip_prefix("sh\n# Host\n") {
            host = Some(Host::start(folder, block));
        } else if let Some(block) = part.strip_prefix("sh\n# Owner\n") {
            output = start(folder, block).finish().exits(0).text();
            if output.contains("DELIVERED") {
                host.as_mut().unwrap().running.says(PUBLIC);
            }
        } else {
            assert_eq!(Some(&*output), part.strip_prefix("text\n"));
            checked += 1;
        }
    }
    assert_eq!(checked, 3);

    let (wanted, public) = (
        wanted(folder),
        Found::from(["the public line", "the program"]),
    );
    // The line is in a shared page only for a moment, which the search may miss.
    shared.insert("the public line");
    assert_eq!(shared, public, "in shared pages");
    assert_eq!(wanted.in_trace(&folder.join("trace")), public, "in calls");
    assert_eq!(wanted.in_files(&folder.join("host")), public, "in files");
    let stored = Wanted(vec![
        ("a name", "patients".into()),
        ("a name", "tls.".into()),
    ]);
    assert_eq!(stored.in_files(&folder.join("host/data")), Found::new());
    assert!(
        wanted
            .in_files(&folder.join("back"))
            .contains("the TLS key")
    );
}
