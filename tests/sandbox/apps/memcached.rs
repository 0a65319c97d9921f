//! memcached with four threads.

use std::iter;
use std::net::SocketAddr;
use std::thread;

use limen_bench::libos::find_server;
use rustix::process::Signal;

use crate::site::{Site, free_address, same_everywhere, serving, start_server};
use crate::wire::{Wire, pattern};

const CLIENTS: usize = 8;
const KEYS: usize = 250;

fn client(address: SocketAddr, index: usize) {
    let mut wire = Wire::connect(address);
    for key in (index * KEYS..).take(KEYS) {
        let len = if key % 100 == 0 { 400_000 } else { key % 700 };
        let value = pattern(key, len);
        assert_eq!(
            wire.ask(&format!("set {key} 0 0 {len}\r\n{value}")),
            "STORED"
        );
        assert_eq!(
            wire.ask(&format!("get {key}")),
            format!("VALUE {key} 0 {len}")
        );
        assert!(wire.line() == value && wire.line() == "END", "key {key}");
        wire.ask("incr count 1").parse::<usize>().unwrap();
        if key % 5 == 0 {
            assert_eq!(wire.ask(&format!("delete {key}")), "DELETED");
            // The next thread takes the next connection.
            wire = Wire::connect(address);
        }
    }
}

#[test]
fn four_threads_serve_eight_clients() {
    let totals = same_everywhere(|place| {
        let (site, address) = (Site::new(), free_address());
        let port = address.port().to_string();
        let args = ["-t", "4", "-u", "nobody", "-l", "127.0.0.1", "-p", &port];
        let program = find_server("memcached").unwrap();
        let mut command = serving(place, address).command(site.dir(), program, &args);
        let mut memcached = start_server(&mut command, address);
        let mut wire = Wire::connect(address);
        assert_eq!(wire.ask("set count 0 0 1\r\n0"), "STORED");
        thread::scope(|scope| {
            for index in 0..CLIENTS {
                scope.spawn(move || client(address, index));
            }
        });
        assert_eq!(wire.ask("incr count 0"), (CLIENTS * KEYS).to_string());
        wire.send("stats");
        let stats = iter::repeat_with(|| wire.line()).take_while(|line| line != "END");
        let exact = ["threads", "curr_items", "cmd_set", "get_hits", "get_misses"];
        let stats = stats.filter(|line| exact.contains(&line.split(' ').nth(1).unwrap()));
        let stats = stats.collect::<Vec<_>>().join("\n");
        memcached.signal(Signal::TERM);
        stats + "\n" + &memcached.finish().exits(0).stderr
    });
    assert!(totals.contains("STAT threads 4\n"), "{totals}");
    assert!(totals.contains("STAT curr_items 1601\n"), "{totals}");
}
