//! Values that are spelt the same in a flag and in a manifest.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use crate::net::DNS_PORT;

/// A name server, spelt as its address with or without a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NameServer(pub SocketAddr);

impl FromStr for NameServer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let bare = |_| text.parse().map(|ip| SocketAddr::new(ip, DNS_PORT));
        let address = text.parse().or_else(bare).map(Self);
        address.map_err(|_| "expected an address, such as 127.0.0.53 or [::1]:5353")
    }
}

/// A length of time, spelt like `30`, `1.5s`, `500ms`, `10m` or `2h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seconds(pub Duration);

impl FromStr for Seconds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a time above zero, such as 30, 1.5s, 10m or 2h";
        let text = text.trim().to_ascii_lowercase();
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit = match &text[number.len()..] {
            "ms" => 0.001,
            "" | "s" => 1.0,
            "m" | "min" => 60.0,
            "h" => 3600.0,
            "d" => 86400.0,
            _ => return Err(EXPECTED),
        };
        let count: f64 = number.trim_end().parse().map_err(|_| EXPECTED)?;
        let time = Duration::try_from_secs_f64(count * unit).ok();
        time.filter(|time| !time.is_zero())
            .map(Self)
            .ok_or(EXPECTED)
    }
}

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}s", self.0.as_secs_f64())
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
    fn times_are_read_as_people_spell_them() {
        for text in ["90", " 90 S", "1.5m", "90000ms", "0.025h"] {
            assert_eq!(text.parse(), Ok(Seconds(Duration::from_secs(90))), "{text}");
        }
        for text in ["", "0", "-1", "1,5", "1w", "inf", "nan", "1e99"] {
            assert!(text.parse::<Seconds>().is_err(), "{text}");
        }
    }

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
}
