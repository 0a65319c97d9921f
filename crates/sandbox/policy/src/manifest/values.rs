//! Values that are spelt the same in a flag and in a manifest.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use anyhow::{Context, Result};

use super::quoted;

/// `ADDR:PORT`, where the address may be a host's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint(String);

impl Endpoint {
    /// All that it stands for now.
    pub fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let found = self.0.to_socket_addrs().map(Iterator::collect);
        found.with_context(|| format!("cannot find {}", quoted(&self.0)))
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str =
            "expected an address and a port, such as 127.0.0.1:6379 or [::1]:6379";
        let (host, port) = text.rsplit_once(':').ok_or(EXPECTED)?;
        let (host, port) = (host.trim(), port.trim());
        let text = format!("{host}:{port}");
        let is_of_a_name = |c: char| c.is_alphanumeric() || "-._:%".contains(c);
        let is_name = !host.is_empty() && host.chars().all(is_of_a_name);
        if text.parse::<SocketAddr>().is_ok() || (is_name && port.parse::<u16>().is_ok()) {
            Ok(Self(text))
        } else {
            Err(EXPECTED)
        }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self(address.to_string())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An amount of memory in bytes, spelt like `512M` or `1.5 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

/// Each is 1,024 times the one before.
const UNITS: [&str; 5] = ["", "K", "M", "G", "T"];

impl Size {
    /// No program starts in less, so a smaller number has lost its unit.
    const LEAST: u64 = 1 << 20;

    fn bytes(text: &str) -> Option<u64> {
        let text = text.trim().to_ascii_uppercase();
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let power = UNITS.iter().position(|unit| {
            let rest = text[number.len()..].strip_prefix(unit);
            matches!(rest, Some("" | "B")) || (!unit.is_empty() && matches!(rest, Some("I" | "IB")))
        })?;
        let number = number.trim_end();
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        (digits.checked_mul(1 << (10 * power))? / scale)
            .try_into()
            .ok()
    }
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match Self::bytes(text) {
            Some(bytes @ Self::LEAST..) => Ok(Self(bytes)),
            Some(_) => Err("expected 1M or more; a number without a unit counts bytes"),
            None => Err("expected a size, such as 512M or 2G"),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.trailing_zeros() as usize / 10).min(UNITS.len() - 1);
        write!(f, "{}{}", self.0 >> (10 * power), UNITS[power])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_spell_them() {
        for text in [
            "1536M",
            " 1536 mb ",
            "1.5G",
            "1.50 GiB",
            "1536Mi",
            "1610612736",
        ] {
            assert_eq!(text.parse(), Ok(Size(1536 << 20)), "{text}");
        }
        for text in ["", "G", "512", "-1G", "1,5G", "1.2.3G", "1X", "99999999T"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
        assert_eq!(Size(1536 << 20).to_string(), "1536M");
    }

    #[test]
    fn an_endpoint_has_both_parts() {
        for text in ["127.0.0.1:0", "[::1]:80", "db.example:5432"] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), text);
        }
        for text in ["80", ":80", "*:80", "host", "host:65536", "http://host:80"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
