//! Many system calls for one crossing into the kernel.
//!
//! - [`Batch`] opens, closes, stats or reads many files, with a result for each.
//! - [`Walker`] walks a tree, and can stat or search its files on the way.
//! - [`Routine`] calls a routine of your own, which `limen-cc` has built.
//!
//! All three work on any Linux. They run in the kernel where it has AnyCall and the
//! process may use it; [`Engine`] has the alternatives.
//!
//! ```
//! use limen_anycall::{Event, Step, Walker};
//!
//! let mut bytes = 0;
//! Walker::new().stat(true).walk("src", |event| {
//!     if let Event::Other(entry) = event {
//!         bytes += entry.stat.map_or(0, |stat| stat.st_size);
//!     }
//!     Step::Continue
//! })?;
//! assert!(bytes > 0);
//! # Ok::<(), limen_anycall::Error>(())
//! ```

mod batch;
mod engine;
mod error;
mod routine;
mod walk;

pub use batch::{Batch, Target, uring_support};
pub use engine::{Engine, Stats};
pub use error::Error;
pub use routine::{Routine, Run};
pub use walk::{Action, Entry, Event, FileType, MAX_MAGIC, MAX_OPEN, MIN_OPEN, Step, Walker};

/// The routines behind [`Batch`] and [`Walker`], to load, hand over or ask about.
pub fn built_in_routines() -> [&'static Routine; 2] {
    [batch::routine(), walk::routine()]
}
