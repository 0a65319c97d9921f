//! What the Limen kernel makes of Limen's own programs. One guest translates them all.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Error, Result};
use limen_audit::{Defences, Loaded, Translation};
use serde::{Deserialize, Serialize};

use crate::{anycall, guest};

macro_rules! object {
    ($name:literal) => {
        (
            $name,
            include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".bpf.o")),
        )
    };
}

/// Each has one program, of its own name.
const TIMED: [(&str, &[u8]); 3] = [object!("filter"), object!("balancer"), object!("tracer")];
const FIELDS: (&str, &[u8]) = object!("fields");
const FIELD_READERS: [&str; 8] = [
    "xdp_data",
    "xdp_data_end",
    "xdp_data_meta",
    "tc_data",
    "tc_data_end",
    "tc_data_meta",
    "tc_len",
    "tc_protocol",
];

pub const VARIANTS: [(&str, Option<Defences>); 3] = [
    ("undefended", None),
    ("7.3", Some(Defences::Classic)),
    ("verifence", Some(Defences::VeriFence)),
];

#[derive(Default, Serialize, Deserialize)]
pub struct Own {
    pub routines: BTreeMap<String, Translation>,
    /// The programs that are timed, each in the order of [`VARIANTS`].
    pub timed: BTreeMap<String, Vec<Translation>>,
    /// Where the kernel keeps a field of a context, by a name such as `tc_data_end`.
    pub fields: BTreeMap<String, i16>,
}

fn load<'a>((name, bytes): (&str, &'a [u8]), defences: Option<Defences>) -> Result<Loaded<'a>> {
    let loaded = Loaded::new(bytes, defences)?.map_err(Error::msg);
    loaded.with_context(|| format!("{name}.bpf.c is refused with defences {defences:?}"))
}

impl Own {
    /// Loads them in this kernel, which must be a guest's.
    pub fn here() -> Result<Self> {
        let mut own = Self::default();
        for routine in anycall::routines() {
            let translation = Translation::of(routine.load(None)?)?;
            own.routines.insert(routine.name(), translation);
        }
        for object @ (name, _) in TIMED {
            let translate =
                |&(_, defences)| Translation::of(load(object, defences)?.program(name)?);
            let variants = VARIANTS.iter().map(translate).collect::<Result<_>>()?;
            own.timed.insert(name.into(), variants);
        }
        let readers = load(FIELDS, None)?;
        for name in FIELD_READERS {
            let first = Translation::of(readers.program(name)?)?.code[0];
            own.fields
                .insert(name.into(), limen_bpf::Insn::from_bits(first).off);
        }
        Ok(own)
    }

    pub fn in_guest(limen: &Path) -> Result<Self> {
        eprintln!("bench: booting, to translate Limen's own programs");
        let mut command = Command::new(limen);
        command.args(["vm", "--cpus", "1", "--"]).arg(limen);
        command.args(["bench", "verifence", "--json", "--translate"]);
        Ok(serde_json::from_slice(&guest::results(&mut command, &[])?)?)
    }
}
