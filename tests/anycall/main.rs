//! `limen find`, `limen du` and `limen cc`, from the outside.
//!
//! The tests of `limen cc` compile on the host and boot a guest themselves: the debug
//! kernel if `LIMEN_TEST_DEBUG=1`.

/// Runs each check, a function of a list of engines, on the host and in a guest.
macro_rules! on_every_engine {
    ($($check:ident),+ $(,)?) => {$(
        mod $check {
            #[test]
            fn host() {
                super::$check(&crate::command::host_engines());
            }

            #[test]
            #[ignore = "needs the Limen kernel"]
            fn guest_kernel() {
                super::$check(&["kernel"]);
            }
        }
    )+};
}

mod cc;
mod command;
mod du;
mod examples;
mod find;
mod gnu;
mod process;
mod shapes;
mod tree;
