//! Loads BPF objects with the Spectre defences off and on, and reports what the verifier did.
//! Nothing is attached and nothing is pinned.
//!
//! [`audit`] reads the files and hands each object to a worker, `limen audit --serve`, in this
//! kernel or in a guest. The worker converts what was made for another loader, has libbpf
//! relocate the object and make its maps once, and
//! then forks for each load, so a load that hangs or crashes costs one verdict.

mod barriers;
mod bpf;
mod btf;
mod caps;
mod compare;
mod convert;
mod defaults;
mod driver;
mod elf;
mod explain;
mod isolate;
mod kernel;
mod listing;
mod loaded;
mod report;
mod sections;
mod session;
mod setting;
mod translation;
mod unverified;
mod wire;
mod worker;

pub use caps::Caps;
pub use compare::{Change, compare};
pub use driver::{Input, Options, audit};
pub use elf::embedded;
pub use kernel::support;
pub use listing::Line;
pub use loaded::Loaded;
pub use report::{Barrier, Defences, Kind, Load, Object, Program, Report, Source, Verdict};
pub use sections::SectionType;
pub use setting::Setting;
pub use translation::{Function, Map, Translation};
pub use worker::serve;
