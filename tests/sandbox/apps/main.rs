//! The software that people deploy, unmodified, on Linux and then in `limen run`; and the
//! manifests and units that they deploy it with.
//!
//! Servers listen on loopback only. The `full_` tests need `scripts/setup.sh full`.
//! `LIMEN_TEST_TIMEOUT` sets the seconds that a step may take.

mod calls;
mod cpython;
mod learning;
mod load;
mod manifest;
mod memcached;
mod nginx;
mod postgres;
mod prompt;
mod redis;
mod runtimes;
mod services;
mod site;
mod sqlite;
mod toolchains;
mod tools;
mod wire;

const LIMEN: &str = env!("CARGO_BIN_EXE_limen");
