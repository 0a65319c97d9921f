//! Programs must not be able to tell `limen run` from Linux.
//!
//! Each test runs natively first, which shows that it expects the right thing, and then
//! inside. The C programs stay in `target/tmp/libos`. `LIMEN_TEST_CASE` keeps the cases
//! whose names contain it, and `LIMEN_TEST_TIMEOUT` sets the seconds that a run may take.

// The suite `sgx` runs these three in an enclave.
mod cases;
mod data;
mod debian;

mod libos {
    mod bench;
    mod coverage;
    mod killing;
    mod loading;
    mod private;
    mod process;
    mod reports;
    mod streams;
}

const LIMEN: &str = env!("CARGO_BIN_EXE_limen");
