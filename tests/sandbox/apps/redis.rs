//! Redis with its default settings, under which it forks to save.

use std::fs;
use std::net::SocketAddr;

use limen_bench::libos::{family, server_program};
use limen_test::place::Place;
use limen_test::running::Running;
use rustix::process::{Pid, Signal, kill_process};

use crate::load::{CLIENTS, Load};
use crate::site::{Site, free_address, places, serving, start_server, until};
use crate::wire::{Wire, pattern};

/// The keys that a client sets in one step.
const BATCH: usize = 10;

pub struct Redis {
    pub server: Running,
    address: SocketAddr,
    pub wire: Wire,
}

impl Redis {
    fn start(place: &Place, site: &Site, args: &[&str]) -> Self {
        let (address, program) = (free_address(), server_program(site.dir()).unwrap());
        let mut command = serving(place, address).command(site.dir(), program, args);
        command.args(["--bind", "127.0.0.1", "--port", &address.port().to_string()]);
        Self::connect(start_server(&mut command, address), address)
    }

    pub fn connect(mut server: Running, address: SocketAddr) -> Self {
        let mut wire = Wire::connect(address);
        until(&mut server, "loads", || wire.ask("PING") == "+PONG");
        Self {
            server,
            address,
            wire,
        }
    }

    /// Gives a command that forks, and waits for the child's success.
    pub fn in_background(&mut self, command: &str) {
        let reply = self.wire.ask(command);
        assert!(reply.starts_with('+'), "{command}: {reply}");
        let mut info = String::new();
        until(&mut self.server, "saves", || {
            info = self.wire.ask("INFO persistence");
            let busy = [
                "bgsave_in_progress:1",
                "rewrite_in_progress:1",
                "scheduled:1",
            ];
            !busy.iter().any(|sign| info.contains(sign))
        });
        assert!(!info.contains("status:err"), "{command}: {info}");
    }

    /// Demands the keys that the clients have set in these many steps.
    fn has(&mut self, steps: [usize; CLIENTS]) {
        for (client, steps) in steps.into_iter().enumerate() {
            for step in 0..steps {
                let (keys, values): (Vec<_>, Vec<_>) = pairs(client, step).unzip();
                self.wire.ask(&format!("MGET {}", keys.join(" ")));
                for (key, value) in keys.iter().zip(values) {
                    assert_eq!(self.wire.reply(), value, "{key}");
                }
            }
        }
    }
}

fn pairs(client: usize, step: usize) -> impl Iterator<Item = (String, String)> {
    let numbers = (step * BATCH..)
        .take(BATCH)
        .map(move |n| n * CLIENTS + client);
    numbers.map(|n| (format!("key:{n}"), pattern(n, 1 + n % 300)))
}

fn native_with_the_dump_of(site: &Site) -> (Redis, Site) {
    let copy = Site::new();
    fs::copy(site.path("dump.rdb"), copy.path("dump.rdb")).unwrap();
    (Redis::start(&Place::Linux, &copy, &[]), copy)
}

#[test]
fn saves_and_rewrites_under_load() {
    for place in places() {
        let site = Site::new();
        let mut redis = Redis::start(&place, &site, &[]);
        let load = Load::start(|client| {
            let mut wire = Wire::connect(redis.address);
            move |step| {
                let sets = pairs(client, step).map(|(key, value)| format!("SET {key} {value}\r\n"));
                wire.send(&(sets.collect::<String>() + "INCR steps"));
                (0..BATCH).for_each(|_| assert_eq!(wire.reply(), "+OK"));
                assert!(wire.reply().starts_with(':'));
            }
        });
        load.advance(100);
        let before_the_save = load.steps();
        for command in ["BGSAVE", "CONFIG SET appendonly yes", "BGREWRITEAOF"] {
            redis.in_background(command);
            load.advance(20);
        }
        let steps = load.finish();
        native_with_the_dump_of(&site).0.has(before_the_save);

        redis.in_background("BGSAVE");
        assert!(redis.wire.ask("INFO stats").contains("total_forks:4\r"));
        redis.wire.send("SHUTDOWN NOSAVE");
        assert_eq!(redis.server.finish().exits(0).stderr, "");
        let (from_dump, _copy) = native_with_the_dump_of(&site);
        fs::remove_file(site.path("dump.rdb")).unwrap();
        let from_log = Redis::start(&Place::Linux, &site, &["--appendonly", "yes"]);
        let total: usize = steps.iter().sum();
        for mut native in [from_dump, from_log] {
            native.has(steps);
            // A command that was logged twice would show here.
            assert_eq!(native.wire.ask("GET steps"), total.to_string());
            assert_eq!(native.wire.ask("DBSIZE"), format!(":{}", total * BATCH + 1));
        }
    }
}

/// Only inside: natively the daemon would leave the test's care.
#[test]
fn a_daemon_is_stopped_through_its_pid_file() {
    for place in places().skip(1) {
        let site = Site::new();
        let args = ["--daemonize", "yes", "--pidfile", "redis.pid"];
        let mut redis = Redis::start(&place, &site, &args);
        assert_eq!(redis.wire.ask("SET a b"), "+OK");
        let pid = site.read("redis.pid").trim().parse().unwrap();
        assert!(family(redis.server.pid().as_raw_nonzero().get()).contains(&pid));
        kill_process(Pid::from_raw(pid).unwrap(), Signal::TERM).unwrap();
        redis.server.finish().exits(0);
        assert!(!site.path("redis.pid").exists());
        assert_eq!(native_with_the_dump_of(&site).0.wire.ask("GET a"), "b");
    }
}
