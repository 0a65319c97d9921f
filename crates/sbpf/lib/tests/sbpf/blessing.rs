//! One call loads the library, and each thing that can be wrong has its own error.

use std::fs;
use std::path::Path;

use limen_sbpf::signing::{self, signature_path};
use limen_sbpf::{Kind, Layout, Predictor, Program, Protections, Result, Vm, blessing_support};

use crate::support::{case, fails, key, library, with_only};

fn open(library: &Path, name: &str) -> Result<Program> {
    Program::open(Vm::Blessed(library), Layout::Bytes(8), &case(name), 0)
}

#[test]
fn a_stock_kernel_says_what_is_missing() {
    need_cap_bpf!();
    match blessing_support() {
        Err(why) if why.kind() == Kind::NoBlessing => {
            fails(
                open(Path::new("library"), "count_up"),
                Kind::NoBlessing,
                "CONFIG_SBPF",
            );
        }
        _ => limen_test::skip!("this kernel can bless"),
    }
}

#[test]
fn keys_and_signatures_have_clear_errors() {
    let dir = tempfile::tempdir().unwrap();
    let (key, library) = (dir.path().join("key"), dir.path().join("-library"));
    signing::generate_key(&key).unwrap();
    fails(signing::generate_key(&key), Kind::Os(libc::EEXIST), "key");
    fails(
        signing::sign(&library, &key),
        Kind::Os(libc::ENOENT),
        "-library",
    );
    fs::write(&library, "code").unwrap();
    let signature = fs::read(signing::sign(&library, &key).unwrap()).unwrap();
    assert!(signature.starts_with(b"SBPFSIG\0\x01\0\0\0\x30"));
    fails(
        signing::sign(&library, &library),
        Kind::Invalid,
        "a key and its certificate",
    );
    assert_eq!(fs::read(signature_path(&library)).unwrap(), signature);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_the_blessed_library_is_what_runs() {
    let library = library();
    let program = with_only(true, || open(&library, "count_up")).unwrap();
    assert!(program.region().is_blessed());
    assert_eq!(program.run(&mut []), Ok(1));
    assert_eq!(program.run_in_kernel(&mut []), Ok(2));
    assert_eq!(Protections::of(&program), Protections::here());
    assert!(
        fs::read_to_string("/proc/self/maps")
            .unwrap()
            .contains("memfd:limen-sbpf-vm")
    );

    crate::ring::follows_a_queue(Vm::Blessed(&library), 2000);
    crate::predictor::follows_a_perceptron(&Predictor::new(Vm::Blessed(&library)).unwrap(), 100);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_each_refusal_has_its_own_error() {
    let (dir, library) = (tempfile::tempdir().unwrap(), library());
    let (copy, stranger) = (dir.path().join("copy.so"), dir.path().join("stranger.pem"));
    let mut bytes = fs::read(&library).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&copy, bytes).unwrap();
    fails(
        open(&copy, "count_up"),
        Kind::Os(libc::ENOENT),
        "copy.so.sig",
    );

    fs::copy(signature_path(&library), signature_path(&copy)).unwrap();
    fails(open(&copy, "count_up"), Kind::ChangedLibrary, "has changed");
    signing::generate_key(&stranger).unwrap();
    signing::sign(&copy, &stranger).unwrap();
    fails(open(&copy, "count_up"), Kind::UnknownKey, "keyring");
    fs::write(signature_path(&copy), "not a signature at all").unwrap();
    fails(open(&copy, "count_up"), Kind::Damaged, "signature");

    fails(
        open(&library, "past_the_region"),
        Kind::BadProgram,
        "invalid access to map value",
    );
    fails(
        open(&library, "asks_the_time"),
        Kind::Unsupported,
        "helper 5",
    );
    fails(
        with_only(false, || open(&library, "count_up")),
        Kind::MissingCapability,
        "CAP_BPF",
    );

    fs::write(&copy, "signed, but no library").unwrap();
    signing::sign(&copy, &key()).unwrap();
    fails(
        open(&copy, "count_up"),
        Kind::Os(libc::ELIBBAD),
        "not this version's SBPF VM",
    );
}
