//! An object that stays loaded in this process, for benchmarks and tests that run its programs.

use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, bail};

use crate::bpf::{self, LOG_STATS, Object};
use crate::kernel::{self, Sysctls};
use crate::{Defences, Verdict, defaults, explain};

/// All of an object's programs and maps, as the object defines them.
pub struct Loaded<'a>(Object<'a>);

impl<'a> Loaded<'a> {
    /// Loads with these defences, or with none. The inner error is the verifier's refusal.
    pub fn new(bytes: &'a [u8], defences: Option<Defences>) -> Result<Result<Self, String>> {
        let (flags, _sysctls) = match defences {
            Some(defences) => (kernel::flag()?, Sysctls::defended(defences, None)?),
            None => kernel::check_undefended().map(|()| (0, Sysctls::default()))?,
        };
        let mut object = Object::open(bytes)?;
        object.maps_mut().try_for_each(defaults::fit_for_running)?;
        object.configure(flags, LOG_STATS);
        let Err(failure) = object.load() else {
            return Ok(Ok(Self(object)));
        };
        let load = explain::classify(&failure);
        let reason = load.reason.unwrap_or_default();
        if load.verdict != Verdict::Rejected {
            bail!("cannot load the object: {reason}");
        }
        Ok(Err(reason))
    }

    /// The program with this name.
    pub fn program(&self, name: &str) -> Result<BorrowedFd<'_>> {
        let program = self.0.programs().find(|program| program.name() == name);
        (program.and_then(|program| bpf::program_fd(&program)))
            .with_context(|| format!("no program {name}"))
    }
}
