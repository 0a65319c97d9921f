//! `HOST:PORT`, as `--connect` and `--listen` take it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use crate::quoted;

/// The limits of DNS (RFC 1035, 2.3.4).
const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

const ANY_PORT: RangeInclusive<u16> = 0..=u16::MAX;

/// The part before the port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    /// One address or a range, all of one family.
    Addresses(RangeInclusive<IpAddr>),
    Name(String),
    /// All names below this domain, at any depth. The domain itself is not one of them.
    Below(String),
}

/// Hosts and their ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: Host,
    pub ports: RangeInclusive<u16>,
    /// As the user spelt it.
    text: String,
}

/// A host's name in the form in which names are compared, if `text` is one.
pub fn host_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        (1..=MAX_LABEL).contains(&label.len()) && label.bytes().all(is_allowed)
    };
    // The C library reads such a name as an address.
    let is_number = |label: &str| label.bytes().all(|byte| byte.is_ascii_digit());
    let is_name = name.len() <= MAX_NAME
        && name.split('.').all(is_label)
        && !name.rsplit('.').next().is_some_and(is_number);
    is_name.then(|| name.to_ascii_lowercase())
}

/// An IPv6 address may have brackets, and a zone, which no rule looks at.
fn address(text: &str) -> Option<IpAddr> {
    let text = text.trim().trim_matches(['[', ']']);
    text.split('%').next()?.parse().ok()
}

/// The first and the last address of a network.
fn network(base: IpAddr, prefix: &str) -> Option<[IpAddr; 2]> {
    let prefix: u32 = prefix.trim().trim_end_matches(']').parse().ok()?;
    match base {
        IpAddr::V4(base) if prefix <= u32::BITS => {
            let (base, rest) = (base.to_bits(), u32::MAX.checked_shr(prefix).unwrap_or(0));
            Some([base & !rest, base | rest].map(|bits| Ipv4Addr::from_bits(bits).into()))
        }
        IpAddr::V6(base) if prefix <= u128::BITS => {
            let (base, rest) = (base.to_bits(), u128::MAX.checked_shr(prefix).unwrap_or(0));
            Some([base & !rest, base | rest].map(|bits| Ipv6Addr::from_bits(bits).into()))
        }
        _ => None,
    }
}

impl Host {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let start = text.split(['/', '-']).next().and_then(address);
        let end = text.split_once('-').and_then(|(_, end)| address(end));
        let ends = match (start, text.split_once('/'), end) {
            (Some(base), Some((_, prefix)), _) => network(base, prefix)
                .ok_or("expected a prefix of 0 to 32 bits, or to 128 for IPv6, as in 10.0.0.0/8")?,
            (Some(first), None, Some(last)) => [first, last],
            _ => match address(text) {
                Some(only) => [only, only],
                None => return Self::parse_name(text),
            },
        };
        match ends.map(|end| end.to_canonical()) {
            [first, last] if first.is_ipv4() == last.is_ipv4() && first <= last => {
                Ok(Self::Addresses(first..=last))
            }
            _ => Err("a range goes from the lower address to the higher, within one family"),
        }
    }

    fn parse_name(text: &str) -> Result<Self, &'static str> {
        let host = match text.strip_prefix("*.") {
            Some(domain) => host_name(domain).map(Self::Below),
            None => host_name(text).map(Self::Name),
        };
        host.ok_or(match text {
            "*" => "for every address, write 0.0.0.0/0 and [::]/0",
            _ if text.contains('*') => "a wildcard is a whole first label, as in *.example.org",
            _ if !text.is_ascii() => "write an international name in its xn-- form",
            _ => "expected a host's name, an address or a range before the port",
        })
    }
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(0), Ok(0)) => Ok(ANY_PORT),
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a port up to 65535, a range such as 8000-8099, or 0 for any port"),
    }
}

impl Endpoint {
    /// Whether it names its hosts, so that their addresses can change.
    pub fn is_named(&self) -> bool {
        !matches!(self.host, Host::Addresses(_))
    }

    pub fn covers_port(&self, port: u16) -> bool {
        self.ports.contains(&port)
    }

    pub fn covers_address(&self, address: IpAddr) -> bool {
        matches!(&self.host, Host::Addresses(range) if range.contains(&address.to_canonical()))
    }

    /// `name` comes from [`host_name`].
    pub fn covers_name(&self, name: &str) -> bool {
        match &self.host {
            Host::Addresses(_) => false,
            Host::Name(own) => own == name,
            Host::Below(domain) => name
                .strip_suffix(domain)
                .is_some_and(|rest| rest.ends_with('.')),
        }
    }

    /// The same ports at each address that it stands for now.
    pub fn resolve(&self) -> Result<Vec<Self>> {
        let found = match &self.host {
            Host::Addresses(_) => return Ok(vec![self.clone()]),
            Host::Below(_) => bail!("cannot listen on a wildcard, {}", quoted(&self.text)),
            Host::Name(name) => (name.as_str(), 0).to_socket_addrs(),
        };
        let found = found.with_context(|| format!("cannot find {}", quoted(&self.text)))?;
        let at = |address| Self {
            host: Self::from(address).host,
            ..self.clone()
        };
        Ok(found.map(at).collect())
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains("://") {
            return Err("expected a host and a port, such as example.org:443, and no URL");
        }
        let parts = text
            .trim()
            .rsplit_once(':')
            .filter(|it| !it.1.contains(']'));
        let (host, port) = parts.ok_or(
            "expected an address and a port, such as 127.0.0.1:6379, [::1]:6379 or example.org:443",
        )?;
        let (host, port) = (host.trim(), port.trim());
        Ok(Self {
            host: Host::parse(host)?,
            ports: ports(port)?,
            text: format!("{host}:{port}"),
        })
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        let ip = address.ip().to_canonical();
        Self {
            host: Host::Addresses(ip..=ip),
            ports: match address.port() {
                0 => ANY_PORT,
                port => port..=port,
            },
            text: address.to_string(),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(text: &str) -> Endpoint {
        text.parse().expect(text)
    }

    #[test]
    fn it_keeps_its_spelling() {
        for text in [
            "127.0.0.1:0",
            "[::1]:80",
            "[fe80::1%eth0]:80",
            "db-1.example:5432",
            "10.0.0.1-a.example:80",
            "*.example.org:443",
            "[fd00::]/8:1-9",
            "[fd00::/8]:1",
            "[::1]-[::9]:80",
        ] {
            assert_eq!(endpoint(text).to_string(), text);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("example.org", "and a port"),
            ("[::1]", "and a port"),
            (":80", "before the port"),
            ("10.0.0.256:80", "before the port"),
            ("https://example.org:443", "no URL"),
            ("*:80", "0.0.0.0/0"),
            ("a*.example.org:80", "wildcard"),
            ("bücher.example:80", "xn--"),
            ("host:65536", "a port up to"),
            ("host:9-8", "a port up to"),
            ("10.0.0.0/33:80", "prefix"),
            ("10.0.0.2-10.0.0.1:80", "lower address"),
            ("10.0.0.1-[::1]:80", "one family"),
        ] {
            let error = text.parse::<Endpoint>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn a_wildcard_covers_whole_labels_below_its_domain() {
        let rule = endpoint("*.Example.ORG.:443");
        assert!(rule.covers_name("a.example.org") && rule.covers_name("a.b.example.org"));
        for name in ["example.org", "badexample.org", "a.example.org.test"] {
            assert!(!rule.covers_name(name), "{name}");
        }
    }

    #[test]
    fn a_network_covers_the_addresses_that_share_its_prefix() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let (base, prefix, bit) = (random.u32(..), random.u32(..=32), random.u32(..32));
            let rule = endpoint(&format!("{}/{prefix}:0", Ipv4Addr::from_bits(base)));
            let other = Ipv4Addr::from_bits(base ^ (1 << (31 - bit)));
            assert_eq!(rule.covers_address(other.into()), bit >= prefix);
            let mapped = other.to_ipv6_mapped().into();
            assert_eq!(rule.covers_address(mapped), bit >= prefix);
        }
        assert!(!endpoint("[::]/0:0").covers_address(Ipv4Addr::LOCALHOST.into()));
        assert!(!endpoint("0.0.0.0/0:0").covers_address(Ipv6Addr::LOCALHOST.into()));
    }
}
