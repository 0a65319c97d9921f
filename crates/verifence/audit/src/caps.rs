//! The capabilities that a load is made with.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use serde::{Deserialize, Serialize};

/// A set of capabilities, written as `bpf,net_admin`, `CAP_BPF` or `none`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caps(u64);

impl Caps {
    fn set(self) -> CapabilitySet {
        CapabilitySet::from_bits_retain(self.0)
    }

    /// What this thread has.
    pub(crate) fn effective() -> Result<Self> {
        Ok(Self(capabilities(None)?.effective.bits()))
    }

    /// These, and the least that turns the defences off.
    pub(crate) fn undefended(self) -> Self {
        Self(self.0 | (CapabilitySet::BPF | CapabilitySet::PERFMON).bits())
    }

    /// What it takes to load programs of all types, and to look up the kernel's modules.
    pub(crate) fn for_all_programs() -> Self {
        Self((CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN).bits()).undefended()
    }

    /// Whether `kernel.unprivileged_bpf_disabled` applies to them.
    pub(crate) fn are_unprivileged(self) -> bool {
        !(self.set()).intersects(CapabilitySet::BPF | CapabilitySet::SYS_ADMIN)
    }

    pub(crate) fn without(self, other: Self) -> Option<Self> {
        Some(Self(self.0 & !other.0)).filter(|rest| rest.0 != 0)
    }

    /// Runs `work` with only these in effect.
    pub(crate) fn during<T>(self, work: impl FnOnce() -> T) -> Result<T> {
        let before = capabilities(None)?;
        let effective = self.set();
        let chosen = CapabilitySets {
            effective,
            ..before
        };
        set_capabilities(None, chosen).with_context(|| format!("cannot take on {self}"))?;
        let result = work();
        set_capabilities(None, before)?;
        Ok(result)
    }
}

impl FromStr for Caps {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        if list.trim().eq_ignore_ascii_case("none") {
            return Ok(Self(0));
        }
        list.split(',').try_fold(Self(0), |all, given| {
            let name = given.trim().to_ascii_uppercase();
            let cap = CapabilitySet::from_name(name.strip_prefix("CAP_").unwrap_or(&name))
                .with_context(|| {
                    format!("{given:?} is no capability: try bpf,net_admin or none")
                })?;
            Ok(Self(all.0 | cap.bits()))
        })
    }
}

impl fmt::Display for Caps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.set().iter_names().map(|(name, _)| name).collect();
        match names.as_slice() {
            [] => f.write_str("none"),
            names => f.write_str(&names.join(",").to_ascii_lowercase()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_people_write_them() {
        let read = |list: &str| list.parse::<Caps>().map(|caps| caps.to_string()).ok();
        assert_eq!(read("CAP_BPF, net_admin").unwrap(), "net_admin,bpf");
        assert_eq!(read("None").unwrap(), "none");
        assert_eq!(read("bpf,root"), None);
        assert_eq!(read(""), None);
    }
}
