//! Node, which reserves more addresses than it uses, at the sizes that the manual gives.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use limen_test::compile::scratch;
use limen_test::place::Place;
use limen_test::running::{Outcome, run};

use crate::inside;

/// Node's `fetch()` parses HTTP with WebAssembly. The module here exports a memory of one page.
const SCRIPT: &str = r#"
    const port = Number(process.argv[2]);
    require("http").createServer((_, reply) => reply.end("fetched")).listen(port, "127.0.0.1", async () => {
        console.log(await (await fetch(`http://127.0.0.1:${port}/`)).text());
        const code = Buffer.from("0061736d010000000503010001070501016d0200", "hex");
        const memory = (await WebAssembly.instantiate(code)).instance.exports.m;
        memory.grow(1);
        console.log(memory.buffer.byteLength);
        process.exit();
    });
"#;
const OUTPUT: &str = "fetched\n131072\n";
const NO_GUARDS: &str = "--disable-wasm-trap-handler";

fn node(size: &str, options: &[&str]) -> Outcome {
    let (dir, listener) = (scratch(), TcpListener::bind("127.0.0.1:0").unwrap());
    fs::write(dir.path().join("main.js"), SCRIPT).unwrap();
    let address = listener.local_addr().unwrap();
    drop(listener);
    let (port, address) = (address.port().to_string(), address.to_string());
    let network = ["--listen", &address, "--connect", &address];
    let place = inside(&["--enclave-size", size]).with(&network);
    run(&mut place.command(dir.path(), "node", &[options, &["main.js", &port]].concat()))
}

#[test]
#[ignore = "needs Node"]
fn full_node_runs_webassembly_at_the_default_size_without_guard_regions() {
    let mut version = Place::Linux.command(Path::new("/"), "node", &[NO_GUARDS, "-e", ""]);
    if run(&mut version).status != Some(0) {
        limen_test::skip!("this Node lacks {NO_GUARDS}");
    }
    let outcome = node("1G", &[NO_GUARDS]).exits(0);
    assert_eq!([outcome.text(), outcome.stderr], [OUTPUT, ""]);
}

#[test]
#[ignore = "builds an enclave of 32G, and needs Node"]
fn full_node_needs_10_gib_for_each_memory_with_guard_regions() {
    let parts = ["MiB of addresses", "enclave's 1024 MiB", "--enclave-size"];
    node("1G", &[]).exits(1).complains(&parts);
    let outcome = node("32G", &[]).exits(0);
    assert_eq!([outcome.text(), outcome.stderr], [OUTPUT, ""]);
}
