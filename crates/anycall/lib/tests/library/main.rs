//! `Batch` and `Walker` against plain calls.

/// Runs each check, a function of an engine, on the host and in a guest.
macro_rules! on_every_engine {
    ($($check:ident),+ $(,)?) => {$(
        mod $check {
            use crate::support::{host_engines, run_alone};

            #[test]
            fn host() {
                run_alone(host_engines, super::$check);
            }

            #[test]
            #[ignore = "needs the Limen kernel"]
            fn guest_kernel() {
                run_alone(|| vec![limen_anycall::Engine::Kernel], super::$check);
            }
        }
    )+};
}

mod batch;
mod support;
mod walker;
