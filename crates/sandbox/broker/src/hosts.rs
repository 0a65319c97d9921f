//! Which addresses the granted names have now.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, io};

use limen_policy::endpoint::{Endpoint, Host};
use limen_policy::{Grants, lock};

use crate::{Latest, dns};

/// For how long an address counts as a name's without being looked up again. Programs keep
/// answers for up to a minute, and large sites give other addresses in each.
const VALID_FOR: Duration = Duration::from_secs(120);
/// For how long an answer is given again. A program asks for both families, and then connects.
const CACHED_FOR: Duration = Duration::from_secs(1);
/// The most names that are kept for one address.
const MAX_ALIASES: usize = 256;

pub struct Hosts {
    /// Every name is granted, and nothing is relayed.
    pub is_learning: bool,
    rules: Vec<Endpoint>,
    /// The name server to ask in place of the C library.
    server: Option<SocketAddr>,
    answers: Mutex<Latest<String, (Instant, Vec<IpAddr>), 1024>>,
    /// The names that had an address, and when. The latest is last.
    names: Mutex<Latest<IpAddr, Vec<(String, Instant)>, 65536>>,
}

/// The names that /etc/hosts has for an address. The program finds those with no query.
fn listed_names(address: IpAddr) -> Vec<String> {
    let bytes = fs::read("/etc/hosts").unwrap_or_default();
    let mut names = Vec::new();
    for line in String::from_utf8_lossy(&bytes).lines() {
        let mut words = line.split('#').next().unwrap_or(line).split_whitespace();
        if words.next().and_then(|word| word.parse().ok()) == Some(address) {
            names.extend(words.map(str::to_ascii_lowercase));
        }
    }
    names
}

/// Whoever controls a name must not lead it to a link-local address, where clouds hand out a
/// machine's credentials. A name that a blocklist has taken away has the unspecified one.
fn may_be_named(address: &IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !is_link_local && !address.is_unspecified()
}

impl Hosts {
    pub fn new(grants: &Grants, is_learning: bool) -> Self {
        let rules = grants.connect.iter().filter(|rule| rule.is_named());
        Self {
            is_learning,
            rules: rules.cloned().collect(),
            server: grants.dns,
            answers: Mutex::default(),
            names: Mutex::default(),
        }
    }

    /// Whether the name is granted for that port, or with no port for any.
    pub fn allows(&self, name: &str, port: Option<u16>) -> bool {
        let covers = |rule: &Endpoint| {
            rule.covers_name(name) && port.is_none_or(|port| rule.covers_port(port))
        };
        self.is_learning || self.rules.iter().any(covers)
    }

    /// Asks for the addresses of a granted name. There are none if it does not exist.
    pub fn look_up(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let cached = lock(&self.answers).get(&name.into()).cloned();
        if let Some((_, addresses)) = cached.filter(|(at, _)| at.elapsed() < CACHED_FOR) {
            return Ok(addresses);
        }
        let found = match self.server {
            Some(server) => dns::ask(server, name)?,
            None => ((name, 0).to_socket_addrs().into_iter().flatten())
                .map(|address| address.ip())
                .collect(),
        };
        let found = found.iter().map(IpAddr::to_canonical);
        let addresses: Vec<_> = found.filter(may_be_named).collect();
        let (now, mut names) = (Instant::now(), lock(&self.names));
        for &address in &addresses {
            let mut aliases = names.get(&address).cloned().unwrap_or_default();
            aliases.retain(|(alias, _)| alias != name);
            aliases.drain(..aliases.len().saturating_sub(MAX_ALIASES - 1));
            aliases.push((name.into(), now));
            names.insert(address, aliases);
        }
        drop(names);
        lock(&self.answers).insert(name.into(), (now, addresses.clone()));
        Ok(addresses)
    }

    /// The names that have had the address, the latest first.
    fn aliases(&self, address: IpAddr) -> impl Iterator<Item = (String, Instant)> {
        let aliases = lock(&self.names).get(&address).cloned();
        aliases.unwrap_or_default().into_iter().rev()
    }

    /// A name that has this address and is granted for this port.
    pub fn granted_at(&self, to: SocketAddr) -> Option<String> {
        let is_granted = |name: &String| self.allows(name, Some(to.port()));
        let known = self.aliases(to.ip()).filter(|(name, _)| is_granted(name));
        let (valid, expired): (Vec<_>, Vec<_>) = known.partition(|it| it.1.elapsed() < VALID_FOR);
        if self.is_learning {
            return valid.into_iter().chain(expired).next().map(|it| it.0);
        }
        let valid = valid.into_iter().map(|(name, _)| name);
        let listed = || listed_names(to.ip()).into_iter().find(is_granted);
        // The program may have kept the address, or have it from elsewhere.
        let exact = self.rules.iter().filter_map(|rule| match &rule.host {
            Host::Name(name) => Some(name.clone()).filter(is_granted),
            _ => None,
        });
        let mut others = expired.into_iter().map(|(name, _)| name).chain(exact);
        let has_it = |name: &String| self.look_up(name).is_ok_and(|all| all.contains(&to.ip()));
        let found = valid.into_iter().next().or_else(listed);
        found.or_else(|| others.find(has_it))
    }

    /// A name that has this address, and is granted for some port.
    pub fn name_of(&self, address: IpAddr) -> Option<String> {
        let listed = listed_names(address)
            .into_iter()
            .filter(|_| !self.is_learning);
        let mut names = self.aliases(address).map(|(name, _)| name).chain(listed);
        names.find(|name| self.allows(name, None))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_leads_to_no_link_local_address() {
        let is_kept = |text: &str| may_be_named(&text.parse().unwrap());
        assert!(
            ["192.0.2.1", "127.0.0.1", "2001:db8::1"]
                .into_iter()
                .all(is_kept)
        );
        assert!(
            !["169.254.0.7", "fe80::7", "0.0.0.0", "::"]
                .into_iter()
                .any(is_kept)
        );
    }
}
