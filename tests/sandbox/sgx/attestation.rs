//! `limen attest`, the enclave that waits for it, and /dev/attestation.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use limen_sgx::{Claimant, PATIENCE, read_message, split_answer, write_message};
use limen_test::compile::GLIBC;
use limen_test::place::{Place, enclave};
use limen_test::running::{Outcome, Running, run};
use rustix::process::Signal;

use super::app::{App, KEY, make_key};
use crate::LIMEN;

const OWNER: [u8; 32] = [7; 32];

/// A signed enclave, and its owner.
struct Owned {
    app: App,
    mrenclave: String,
    mrsigner: String,
}

/// `limen attest` with the words of `args`.
fn attest(app: &App, args: &str) -> Outcome {
    let args: Vec<_> = ["attest"].into_iter().chain(args.split(' ')).collect();
    let mut command = Place::Linux.command(app.0.path(), LIMEN, &args);
    run(command.env("TOKEN", "from the environment"))
}

/// Skips the test on hardware, whose quotes need collateral from Intel.
macro_rules! needs_test_root {
    () => {
        if enclave().unwrap() == "sgx" {
            limen_test::skip!("it takes the emulator's test root");
        }
    };
}

impl Owned {
    fn sign(app: App) -> Self {
        let text = app.sign_with(&KEY).exits(0).text();
        let words: Vec<_> = text.split_whitespace().collect();
        let [mrenclave, mrsigner] = [words[1], words[3]].map(Into::into);
        Self {
            app,
            mrenclave,
            mrsigner,
        }
    }

    /// One that prints its environment once it has `TOKEN`.
    fn new(rest: &str) -> Self {
        let app = App::new("/usr/bin/env", &format!("secrets = 'TOKEN'\n{rest}\n"));
        app.write("owner.key", limen_sgx::hex(&OWNER) + "\r\n");
        let line = attest(&app, "--key owner.key --print-owner")
            .exits(0)
            .text();
        let manifest = std::fs::read_to_string(app.path("app.toml")).unwrap();
        app.write("app.toml", manifest + &line);
        Self::sign(app)
    }

    /// Gives the run, with stderr on its stdout, and where it waits.
    fn start(&self, options: &[&str]) -> (Running, String) {
        let inner = self
            .app
            .command(&[options, &["--attest", "127.0.0.1:0", "env"]].concat());
        let script = ["-c", "exec \"$@\" 2>&1", "sh"];
        let mut command = Place::Linux.command(self.app.0.path(), "sh", &script);
        command.arg(inner.get_program()).args(inner.get_args());
        let mut running = Running::start(&mut command);
        let line = std::iter::repeat_with(|| running.line()).find(|it| !it.contains("insecure:"));
        let line = line.unwrap();
        let address = line.strip_prefix("limen run: waiting for `limen attest` at ");
        let address = address.unwrap_or_else(|| panic!("{line}")).trim().into();
        (running, address)
    }

    fn attest(&self, address: &str, args: &str) -> Outcome {
        let args = args.replace("MRENCLAVE", &self.mrenclave);
        let args = args.replace("MRSIGNER", &self.mrsigner);
        attest(&self.app, &format!("{address} {args}"))
    }
}

const RIGHT: &str = "--key owner.key --mrenclave MRENCLAVE --allow test-root --secret TOKEN";

#[test]
fn only_the_owner_delivers_and_only_to_the_expected_enclave() {
    needs_test_root!();
    let owned = Owned::new("product = 3\nsecurity_version = 2");
    owned.app.write("other.key", [8; 32]);
    owned.app.write("token", "\u{feff}open sesame\r\n");
    let (mut running, address) = owned.start(&[]);
    // Neither of these keeps the owner out.
    let [_silent, mut stray] = [(); 2].map(|()| TcpStream::connect(&address).unwrap());
    stray.write_all(b"\0\x05hello").unwrap();
    let by_signer = "--mrsigner MRSIGNER --product 3";
    for (from, to, why) in [
        (" --allow test-root", "", "--allow test-root"),
        ("MRENCLAVE", "MRSIGNER", "another enclave: its measurement"),
        ("--mrenclave", "--mrsigner", "another enclave: its signer"),
        (
            "--mrenclave MRENCLAVE",
            "--mrsigner MRSIGNER",
            "its product is 3",
        ),
        (
            "--mrenclave MRENCLAVE",
            "--product 3",
            "which enclave to trust",
        ),
        (
            "TOKEN",
            "TOKEN --min-security-version 3",
            "security version is 2",
        ),
        (
            "owner.key",
            "other.key",
            "not the one that enclave.owner names",
        ),
        (" --secret TOKEN", "", "give --secret TOKEN"),
        ("TOKEN", "TOKEN --secret PATH=x", "takes no secret PATH"),
        ("TOKEN", "UNSET", "'UNSET' is not set"),
    ] {
        let outcome = owned.attest(&address, &RIGHT.replace(from, to));
        assert_eq!(outcome.exits(1).complains(&[why]).text(), "");
    }
    let args = format!("--key owner.key {by_signer} --allow test-root --secret-file TOKEN=token");
    let outcome = owned.attest(&address, &args).exits(0);
    let text = outcome.complains(&["insecure:", "test root"]).text();
    assert!(
        text.contains(&owned.mrenclave) && text.ends_with("DELIVERED TOKEN\n"),
        "{text}"
    );
    assert_eq!(running.finish().exits(0).text(), "TOKEN=open sesame\n");
    owned
        .attest(&address, RIGHT)
        .exits(1)
        .complains(&["no enclave waits", &address]);
}

#[test]
fn a_debug_enclave_and_an_outdated_platform_need_permission() {
    needs_test_root!();
    let owned = Owned::new("insecure = 'debug'");
    let (mut running, address) = owned.start(&["--inject-fault", "old-microcode"]);
    let attest = |more: &str| owned.attest(&address, &(RIGHT.to_owned() + more));
    attest("").exits(1).complains(&["--allow debug,outdated"]);
    attest(" --allow debug")
        .exits(1)
        .complains(&["lacks a security update"]);
    attest(" --allow outdated")
        .exits(1)
        .complains(&["its host can read it"]);
    assert!(
        attest(" --allow debug,outdated")
            .exits(0)
            .text()
            .contains("OutOfDate")
    );
    assert_eq!(
        running.finish().exits(0).text(),
        "TOKEN=from the environment\n"
    );
}

#[test]
fn a_quote_of_another_connection_gets_no_secret() {
    needs_test_root!();
    let owned = Owned::new("");
    let (mut running, address) = owned.start(&[]);
    let connect = || TcpStream::connect(&address).unwrap();
    let earlier = Claimant::greet(connect(), OWNER).unwrap().quote().to_vec();
    let (listener, inward) = (TcpListener::bind("127.0.0.1:0").unwrap(), connect());
    let relay_address = listener.local_addr().unwrap().to_string();
    let relay = std::thread::spawn(move || {
        let outward = listener.accept().unwrap().0;
        write_message(&inward, &read_message(&outward, PATIENCE).unwrap()).unwrap();
        let answer = read_message(&inward, PATIENCE).unwrap();
        let len = u16::try_from(earlier.len()).unwrap().to_le_bytes();
        let swapped = [&[0][..], &len, &earlier, split_answer(&answer).unwrap().1];
        write_message(&outward, &swapped.concat()).unwrap();
        read_message(&outward, PATIENCE).ok()
    });
    let outcome = owned.attest(&relay_address, RIGHT);
    outcome.exits(1).complains(&["another connection"]);
    assert_eq!(relay.join().unwrap(), None);
    running.signal(Signal::TERM);
    let text = running.finish().exits(128 + 15).text();
    assert!(!text.contains("TOKEN"), "{text}");
}

#[test]
fn secrets_need_an_owner_and_an_address() {
    for (rest, why) in [
        ("secrets = 'TOKEN'", "need enclave.owner"),
        ("secrets = 'A=1'", "a variable's name"),
        ("owner = 'me'", "--print-owner"),
    ] {
        let app = App::new("/usr/bin/env", rest);
        app.sign_with(&KEY).exits(1).complains(&[why]);
    }
    let outcome = Owned::new("").app.run(&["env"]);
    outcome.exits(125).complains(&["--attest ADDR:PORT"]);
    let app = App::new("/usr/bin/env", "").signed();
    let outcome = app.run(&["--attest", "127.0.0.1:0", "env"]);
    outcome.exits(125).complains(&["enclave.owner"]);
}

#[test]
fn the_caller_can_require_a_signer_or_a_measurement() {
    let Owned {
        app,
        mrenclave,
        mrsigner,
    } = Owned::sign(App::new("/usr/bin/true", ""));
    let run = |flag, hash| app.run(&[flag, hash, "true"]);
    run("--mrenclave", &mrenclave).exits(0);
    run("--mrsigner", &mrsigner).exits(0);
    run("--mrenclave", &mrsigner)
        .exits(125)
        .complains(&["MRENCLAVE is", &mrenclave]);

    let other = app.path("other.pem");
    make_key(&other, &["-3", "3072"]);
    app.sign_with(&other).exits(0);
    run("--mrsigner", &mrsigner)
        .exits(125)
        .complains(&["MRSIGNER is", "is required"]);
    // Without its program a manifest needs no signature, and would get a throwaway one.
    app.write("app.toml", "version = 1");
    run("--mrsigner", &mrsigner)
        .exits(125)
        .complains(&["no manifest", "was signed"]);

    let app = App::new("/usr/bin/true", &format!("mrsigner = '{mrsigner}'")).signed();
    app.sign_with(&other)
        .exits(1)
        .complains(&["enclave.mrsigner"]);
    app.run(&["true"]).exits(0);
}

#[test]
fn the_program_gets_a_quote_for_its_own_data() {
    needs_test_root!();
    let owned = Owned::sign(App::new(GLIBC.of("enclave"), "arguments = 'attests'"));
    let outcome = owned.app.run(&["enclave"]).exits(0);
    let quote = outcome.complains(&["would pass for the exchange"]).stdout;
    owned.app.write("quote", quote);
    let verify = |more| owned.attest("--quote quote", &format!("--mrenclave MRENCLAVE {more}"));
    let text = verify("--allow test-root --report-data 6d696e65")
        .exits(0)
        .text();
    assert!(
        text.contains(&owned.mrsigner) && text.contains("DATA      6d696e6500"),
        "{text}"
    );
    verify("--allow debug").exits(1).complains(&["test root"]);
    verify("--allow test-root --report-data 6d69")
        .exits(1)
        .complains(&["other report data"]);
}

#[test]
fn a_published_quote_from_hardware_is_verified() {
    let (app, samples) = (
        App::new("", ""),
        limen_test::package("dcap-qvl").join("sample"),
    );
    let read = |name| std::fs::read(samples.join(name)).unwrap();
    let quote = read("sgx_quote");
    app.write("quote", &quote);
    app.write("cut", &quote[..2000]);
    app.write("changed", [&quote[..368], b"J", &quote[369..]].concat());
    app.write("collateral", read("sgx_quote_collateral.json"));
    let mrenclave = limen_sgx::hex(&quote[112..144]);
    let allow = " --allow configuration-needed,hardening-needed";
    let right = format!(
        "--quote quote --collateral collateral --at 2025-07-01 --mrenclave {mrenclave}{allow}"
    );
    let text = attest(&app, &right).exits(0).text();
    assert!(
        text.contains("ConfigurationAndSWHardeningNeeded INTEL-SA-00289"),
        "{text}"
    );
    for (from, to, why) in [
        (allow, "", "INTEL-SA-00615"),
        (" --at 2025-07-01", "", "has expired"),
        (&mrenclave, &"1".repeat(64), "another enclave"),
        ("quote quote", "quote cut", "cut short"),
        ("quote quote", "quote changed", "signature is invalid"),
        (" --collateral collateral", "", "--pccs"),
        (
            "collateral collateral",
            "collateral quote",
            "'quote' is not collateral",
        ),
    ] {
        attest(&app, &right.replace(from, to))
            .exits(1)
            .complains(&[why]);
    }
}
