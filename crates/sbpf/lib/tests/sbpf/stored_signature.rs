//! The kernel takes a key and a signature that release 0.1.0 made.

use std::{env, fs};

use limen_sbpf::signing::{self, signature_path};
use limen_sbpf::{Kind, Layout, Program, Vm};

use crate::support::{case, fails};

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_a_released_signature_holds_for_its_bytes_alone() {
    // Anyone can sign with this key, so no real machine may trust it.
    assert!(env::var_os("LIMEN_VM").is_some(), "this is not a guest");
    let samples = limen_test::root().join("tests/product/released");
    let dir = tempfile::tempdir().unwrap();
    let library = dir.path().join("library");
    fs::copy(samples.join("library"), &library).unwrap();
    fs::copy(samples.join("library.sig"), signature_path(&library)).unwrap();
    signing::trust(&samples.join("throwaway-key.pem")).unwrap();
    let open = || {
        Program::open(
            Vm::Blessed(&library),
            Layout::Bytes(8),
            &case("count_up"),
            0,
        )
    };
    // The sample is only text. It is found to be no library after the kernel has blessed it.
    fails(
        open(),
        Kind::Os(libc::ELIBBAD),
        "not this version's SBPF VM",
    );
    fs::write(&library, "other bytes").unwrap();
    fails(open(), Kind::ChangedLibrary, "has changed");
}
