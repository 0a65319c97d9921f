//! The software that people deploy, unmodified, on Linux and then in `limen run`; and the
//! manifests and units that they deploy it with.
//!
//! Servers listen on loopback only. The `full_` tests need `scripts/setup.sh full`.
//! `LIMEN_TEST_TIMEOUT` sets the seconds that a step may take.

#[allow(dead_code, reason = "shared with the library OS's tests")]
#[path = "../libos/place.rs"]
mod place;
#[allow(dead_code, reason = "shared with the library OS's tests")]
#[path = "../libos/running.rs"]
mod running;

mod calls;
mod cpython;
mod learning;
mod load;
mod manifest;
mod memcached;
mod nginx;
mod prompt;
mod redis;
mod runtimes;
mod services;
mod site;
mod sqlite;
mod tools;
mod wire;
