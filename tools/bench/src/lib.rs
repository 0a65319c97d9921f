//! Limen's benchmarks. They measure and report; no figure is asserted anywhere.

/// Stands in for the standard macro in all modules below. That one panics if stderr is full or
/// closed, and a note on progress is not worth the measurements.
macro_rules! eprintln {
    ($($text:tt)+) => {{
        use std::io::Write as _;
        _ = writeln!(std::io::stderr(), $($text)+);
    }};
}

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
pub mod uses;
pub mod verifence;

pub use report::Report;
