//! Sets global variables before a load, as a tool's own loader would.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use libbpf_rs::Btf;
use libbpf_rs::btf::BtfType;
use libbpf_rs::btf::types::{
    Array, Composite, DataSec, Enum, Enum64, Int, IntEncoding, MemberAttr,
};
use serde::{Deserialize, Serialize};

use crate::bpf::Object;
use crate::btf;

/// How many anonymous structs and unions are searched for a field. BTF may have cycles.
const MAX_ANONYMOUS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Step {
    Field(String),
    Index(String),
}

/// A value for a global variable or a part of one, written as `name[2].field=VALUE`.
/// Values and indices are numbers, `true`, `false`, or names from the object's enums.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Setting {
    variable: String,
    steps: Vec<Step>,
    value: String,
}

fn number(text: &str) -> Option<i128> {
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let magnitude = match digits.to_ascii_lowercase().as_str() {
        "true" => Ok(1),
        "false" => Ok(0),
        digits => match digits.split_at_checked(2) {
            Some(("0x", hex)) => u64::from_str_radix(hex, 16),
            Some(("0b", binary)) => u64::from_str_radix(binary, 2),
            _ => digits.parse(),
        },
    };
    Some(sign * i128::from(magnitude.ok()?))
}

fn name(text: &str) -> Result<String> {
    let text = text.trim();
    ensure!(
        text.starts_with(|c: char| !c.is_ascii_digit())
            && text.chars().all(|c| c.is_alphanumeric() || c == '_'),
        "{text:?} is not a name"
    );
    Ok(text.into())
}

fn operand(text: &str) -> Result<String> {
    let text = text.trim();
    ensure!(
        number(text).is_some() || name(text).is_ok(),
        "{text:?} is neither a number of 64 bits nor a name"
    );
    Ok(text.into())
}

impl FromStr for Setting {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (place, value) = text.split_once('=').context("write it as NAME=VALUE")?;
        let (mut variable, mut steps) = (None, Vec::new());
        for part in place.split('.') {
            let mut pieces = part.split('[');
            let first = name(pieces.next().unwrap_or_default())?;
            match variable {
                None => variable = Some(first),
                Some(_) => steps.push(Step::Field(first)),
            }
            for index in pieces {
                let index = index.trim_end().strip_suffix(']');
                steps.push(Step::Index(operand(index.context("a ] is missing")?)?));
            }
        }
        Ok(Self {
            variable: variable.unwrap_or_default(),
            steps,
            value: operand(value)?,
        })
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.variable)?;
        for step in &self.steps {
            match step {
                Step::Field(field) => write!(f, ".{field}")?,
                Step::Index(index) => write!(f, "[{index}]")?,
            }
        }
        write!(f, "={}", self.value)
    }
}

/// A part of a data section.
#[derive(Clone, Copy)]
struct Place<'a> {
    of: BtfType<'a>,
    bit: u128,
    /// That of a bit field, or else 0.
    width: u32,
}

fn evaluate(btf: &Btf, of: Option<BtfType>, text: &str) -> Result<i128> {
    let mut enums = of.into_iter().chain(btf.type_by_kind::<BtfType>());
    (number(text).or_else(|| enums.find_map(|of| btf::enumerator(of, text))))
        .with_context(|| format!("no enum in the object's BTF has {text}"))
}

fn field<'a>(btf: &'a Btf, within: Place<'a>, name: &str) -> Option<Place<'a>> {
    let mut pending = vec![within];
    for _ in 0..MAX_ANONYMOUS {
        let Place { of, bit, .. } = pending.pop()?;
        let Ok(composite) = Composite::try_from(of) else {
            continue;
        };
        for member in composite.iter() {
            let (offset, width) = match member.attr {
                MemberAttr::Normal { offset } => (offset, 0),
                MemberAttr::BitField { offset, size } => (offset, size.into()),
            };
            let place = Place {
                of: btf::resolve(btf, member.ty)?,
                bit: bit + u128::from(offset),
                width,
            };
            match member.name {
                None => pending.push(place),
                Some(found) if found == name => return Some(place),
                Some(_) => {}
            }
        }
    }
    None
}

fn element<'a>(btf: &'a Btf, within: Place<'a>, index: &str) -> Result<Place<'a>> {
    let Ok(array) = Array::try_from(within.of) else {
        bail!("[{index}] follows what is not an array");
    };
    let count = array.capacity();
    let position = usize::try_from(evaluate(btf, None, index)?).ok();
    let position = (position.filter(|&position| position < count))
        .with_context(|| format!("[{index}] is outside an array of {count}"))?;
    let of = btf::resolve(btf, array.ty()).context("its type is damaged")?;
    let size = btf::size(btf, array.ty()).context("its type is damaged")?;
    Ok(Place {
        of,
        bit: within.bit + position as u128 * u128::from(size) * 8,
        width: 0,
    })
}

/// The variable's section and place.
fn variable<'a>(btf: &'a Btf, name: &str) -> Option<(String, Place<'a>)> {
    btf.type_by_kind::<DataSec>().find_map(|section| {
        let kinds = [".rodata", ".data", ".bss"];
        let holds_data = |title: &&str| kinds.iter().any(|kind| title.starts_with(kind));
        let title = section.name()?.to_str().filter(holds_data)?;
        let is_it = |id| btf.type_by_id(id).is_some_and(|v| btf::is_named(&v, name));
        let entry = section.iter().find(|entry| is_it(entry.ty))?;
        let place = Place {
            of: btf::resolve(btf, entry.ty)?,
            bit: u128::from(entry.offset) * 8,
            width: 0,
        };
        Some((title.into(), place))
    })
}

/// How an integer, a bool or an enum holds its value.
fn encoding(of: BtfType) -> Option<IntEncoding> {
    if let Ok(int) = Int::try_from(of) {
        return Some(int.encoding);
    }
    let narrow = Enum::try_from(of).map(|of| of.is_signed());
    let signed = narrow.or_else(|of| Enum64::try_from(of).map(|of| of.is_signed()));
    Some(match signed.ok()? {
        true => IntEncoding::Signed,
        false => IntEncoding::None,
    })
}

impl Setting {
    pub(crate) fn variable(&self) -> &str {
        &self.variable
    }

    /// The first bit to write, how many, and their value.
    fn bits<'a>(&self, btf: &'a Btf, mut place: Place<'a>) -> Result<(u128, u32, i128)> {
        for step in &self.steps {
            place = match step {
                Step::Index(index) => element(btf, place, index)?,
                Step::Field(name) => {
                    field(btf, place, name).with_context(|| format!("it has no field {name}"))?
                }
            };
        }
        let Place { of, bit, width } = place;
        let encoding = encoding(of)
            .context("it is not an integer, a bool or an enum: name a field or an element")?;
        let width = match (width, btf::size(btf, of.type_id())) {
            _ if matches!(encoding, IntEncoding::Bool) => 1,
            (0, Some(size @ 1..=8)) => u32::try_from(size)? * 8,
            (1..=64, _) => width,
            _ => bail!("it is wider than 64 bits"),
        };
        let least = -i128::from(matches!(encoding, IntEncoding::Signed)) << (width - 1);
        let most = least + (1 << width) - 1;
        let value = evaluate(btf, Some(of), &self.value)?;
        ensure!(
            (least..=most).contains(&value),
            "it holds {least} to {most}"
        );
        Ok((bit, width, value))
    }

    /// Returns false if the object has no such variable.
    pub(crate) fn apply(&self, object: &mut Object) -> Result<bool> {
        let Some(btf) = object.btf() else {
            return Ok(false);
        };
        let Some((section, place)) = variable(&btf, &self.variable) else {
            return Ok(false);
        };
        let (first, width, value) = self.bits(&btf, place)?;
        drop(btf);
        let data = object
            .data(section.as_bytes())
            .context("its section has no data")?;
        for (index, bit) in (0..width).zip(usize::try_from(first)?..) {
            let byte = data.get_mut(bit / 8).context("it is outside its section")?;
            *byte = *byte & !(1 << (bit % 8)) | (u8::from((value >> index) & 1 != 0) << (bit % 8));
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_people_write_them() {
        let read = |text: &str| text.parse::<Setting>().map(|s| s.to_string()).ok();
        assert_eq!(read(" a [ 1 ][B] . c = -0x10 ").unwrap(), "a[1][B].c=-0x10");
        for bad in ["a", "=1", "a=", "a[1=2", "a.=1", "1a=2", "a=1.5", "a[]=1"] {
            assert_eq!(read(bad), None, "{bad}");
        }
        assert_eq!(number("0xffffffffffffffff"), Some(u64::MAX.into()));
        assert_eq!(read("a=18446744073709551616"), None);
    }
}
