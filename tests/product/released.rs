//! The files in `released/` were written by release 0.1.0, and must keep opening.

use limen_test::scratch;

/// Runs a script in a copy of that folder.
fn among_samples(script: &str) -> String {
    let copy = r#"cp -r "$ROOT"/tests/product/released/. ."#;
    crate::sh(scratch().path(), &format!("{copy}\n{script}"))
}

#[test]
fn a_learnt_manifest_grants_what_it_did() {
    let output = among_samples(
        "limen run --manifest learnt.toml -- head -1 filter.bpf.c
        limen run --manifest learnt.toml -- cat audit.json || true",
    );
    assert!(output.starts_with("// SPDX"), "{output}");
    assert!(output.contains("audit.json: Permission denied"), "{output}");
}

/// The measurement covers the library OS, so no signature outlasts an upgrade. That must be
/// what the user is told, and not that the files are damaged.
#[test]
fn a_signed_enclave_asks_to_be_signed_again_and_then_runs() {
    let output = among_samples(
        "run() { limen run --backend sgx-emu --manifest enclave.toml -- echo; }
        run || echo status $?
        openssl genrsa -3 -out key.pem 3072
        limen sign --manifest enclave.toml --key key.pem
        run",
    );
    let refusal = "the enclave's image, which is part of limen, has changed since it was signed";
    assert!(output.contains(refusal), "{output}");
    assert!(output.contains("status 125\n"), "{output}");
    assert!(output.ends_with("\nhello\n"), "{output}");
}

/// The kernel's verdict on the stored signature is among SBPF's own tests.
#[test]
fn an_sbpf_key_signs() {
    let output = among_samples(
        "rm library.sig
        limen sbpf sign library --key throwaway-key.pem
        head -c 7 library.sig",
    );
    assert_eq!(output, "SBPFSIG");
}

#[test]
fn an_audit_is_compared_with_a_stored_report() {
    let output = among_samples(
        "clang-19 --target=bpfel -O2 -g -I/usr/include/x86_64-linux-gnu -DUNCHECKED -c filter.bpf.c
        limen audit filter.bpf.o --compare audit.json --json || true",
    );
    let report: serde_json::Value = serde_json::from_str(&output).expect(&output);
    let change = &report["changes"][0];
    let found = ["program", "what", "before", "after"].map(|key| change[key].as_str());
    assert_eq!(found, ["filter", "undefended", "ok", "rejected"].map(Some));
}
