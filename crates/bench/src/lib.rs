//! Limen's benchmarks. They measure and report; no figure is asserted anywhere.

pub mod anycall;
mod clock;
mod guest;
pub mod libos;
mod report;
pub mod safefetch;
pub mod sbpf;

pub use report::Report;
