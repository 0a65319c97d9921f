//! Programs must not be able to tell `limen run` from Linux.
//!
//! Each test runs natively first, which shows that it expects the right thing, and then
//! inside. The C programs stay in `target/tmp/libos`. `LIMEN_TEST_CASE` keeps the cases
//! whose names contain it, and `LIMEN_TEST_TIMEOUT` sets the seconds that a run may take.

mod bench;
mod cases;
mod compile;
mod coverage;
mod debian;
mod loading;
mod place;
mod process;
mod reports;
mod role;
mod running;
mod streams;
