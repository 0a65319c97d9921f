//! The example copies its input exactly, on either engine.

use std::io::Write;
use std::process::{Command, Stdio};

/// Returns what the example says on stderr.
fn copy(engine: &str) -> String {
    let input: Vec<u8> = (0..=250).cycle().take(300_000).collect();
    let mut example = Command::new(env!("CARGO_BIN_EXE_limen-example"));
    example
        .env("LIMEN_ENGINE", engine)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = example.spawn().unwrap();
    let (mut stdin, bytes) = (child.stdin.take().unwrap(), input.clone());
    std::thread::spawn(move || stdin.write_all(&bytes));
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stdout == input);
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn the_twin_copies() {
    assert!(copy("native").ends_with("(native)\n"));
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_the_kernel_copies_in_one_crossing() {
    assert!(copy("auto").ends_with("crossings: 1 (kernel)\n"));
}
