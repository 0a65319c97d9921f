//! What system calls fetch from user memory, and what they fetch twice, read from
//! SafeFetch's tracepoints.

mod event;
mod profile;
mod render;
mod tracer;

pub use event::{Call, Site};
pub use profile::{DoubleFetch, Histogram, Profile, Totals};
pub use tracer::{Tracer, mode, remove_abandoned_tracers};
