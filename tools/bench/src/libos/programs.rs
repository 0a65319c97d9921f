//! Finding Debian's servers, which `scripts/setup.sh` does not install: that would start them.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, io};

/// Where `scripts/setup.sh` unpacks the servers' packages.
pub fn unpacked() -> PathBuf {
    let home = || Path::new(&env::var_os("HOME").unwrap_or_default()).join(".cache");
    let cache = env::var_os("XDG_CACHE_HOME").filter(|cache| !cache.is_empty());
    cache.map_or_else(home, Into::into).join("limen/servers")
}

/// Another sandbox: the one that `scripts/setup.sh bench` has put in the cache, or else the name
/// to look for on the path.
pub fn peer(name: &str) -> PathBuf {
    let cached = unpacked().with_file_name("peers/bin").join(name);
    if cached.exists() { cached } else { name.into() }
}

/// A server that is installed, or else unpacked.
pub fn find_server(name: &str) -> io::Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let others = [
        "/usr/sbin".into(),
        unpacked().join("usr/sbin"),
        unpacked().join("usr/bin"),
    ];
    let mut files = env::split_paths(&path)
        .chain(others)
        .map(|dir| dir.join(name));
    let missing = || io::Error::other(format!("{name} is missing: run scripts/setup.sh"));
    files.find(|file| file.is_file()).ok_or_else(missing)
}

/// Finds redis-server, or makes a link of that name in `dir`.
///
/// Debian's redis-tools has the same binary as redis-check-rdb, which goes by the name that
/// it is called by.
pub fn server_program(dir: &Path) -> io::Result<PathBuf> {
    let link = dir.join("redis-server");
    if link.exists() {
        return Ok(link);
    }
    find_server("redis-server").or_else(|_| {
        let missing = |_| io::Error::other("Redis is missing: apt install redis-tools");
        symlink(find_server("redis-check-rdb").map_err(missing)?, &link)?;
        Ok(link)
    })
}
