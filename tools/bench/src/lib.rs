//! Limen's benchmarks. They measure and report; no figure is asserted anywhere.

pub mod anycall;
mod barriers;
mod clock;
pub mod delegates;
mod guest;
pub mod libos;
mod perf;
mod report;
pub mod safefetch;
pub mod sbpf;
mod server;
pub mod summary;
pub mod verifence;

pub use report::Report;
