//! Which of the tools' configuration in /etc is public on this machine.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::defaults::{CONFIGURATION, SCREENED};

/// A larger file is not looked through, and so not public.
const MAX_SCREENED: u64 = 64 << 10;
/// Parts of the names of settings that hold credentials.
const SECRET_NAMES: [&str; 9] = [
    "auth", "cookie", "cred", "key", "_pass", "passw", "pwd", "secret", "token",
];
/// A word of this many letters and digits, with some of each, may be a token.
const TOKEN_LEN: usize = 12;
/// Where Java keeps passwords, among its public settings.
const JAVA_PASSWORDS: &str = "management/jmxremote.password";

fn may_be_token(word: &str) -> bool {
    let has = |kind: fn(&u8) -> bool| word.as_bytes().iter().any(kind);
    word.len() >= 2 * TOKEN_LEN
        || (word.len() >= TOKEN_LEN && has(u8::is_ascii_digit) && has(u8::is_ascii_alphabetic))
}

/// It errs towards yes. A setting that is commented out counts, but prose does not.
fn may_hold_secret(line: &str) -> bool {
    let line = line.trim_start().to_ascii_lowercase();
    let is_prose = line.starts_with(['#', ';']) && !line.contains('=');
    let mut urls = line.split_whitespace().filter(|word| word.contains("://"));
    let is_login = |word: &str| word.split_once(':').is_some_and(|it| it.1.contains('@'));
    let has_login = line.split_whitespace().any(is_login);
    line.split(|it: char| !it.is_ascii_alphanumeric())
        .any(may_be_token)
        || urls.any(|url| url.contains(['@', '?']))
        || (!is_prose && (has_login || SECRET_NAMES.iter().any(|name| line.contains(name))))
}

/// Whether everyone may read a file, and it has no sign of a credential.
fn is_public_file(path: &Path) -> bool {
    let is_fit = |it: fs::Metadata| {
        it.is_file() && it.len() <= MAX_SCREENED && it.permissions().mode() & libc::S_IROTH != 0
    };
    let mut text = String::new();
    let mut read = || {
        File::open(path)?
            .take(MAX_SCREENED)
            .read_to_string(&mut text)
    };
    fs::metadata(path).is_ok_and(is_fit) && read().is_ok() && !text.lines().any(may_hold_secret)
}

/// The same for a file, or for each entry of a folder.
fn is_public(path: &Path) -> bool {
    match fs::read_dir(path) {
        Ok(mut entries) => entries.all(|entry| entry.is_ok_and(|it| is_public_file(&it.path()))),
        Err(_) => is_public_file(path),
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    pattern
        .strip_suffix('*')
        .map_or(pattern == name, |start| name.starts_with(start))
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// The files and folders in `etc` that any program may read.
pub fn public(etc: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in entries(etc) {
        let name = entry.file_name();
        let name = name.to_str().unwrap_or_default();
        if name.starts_with("java-") && entry.path().join(JAVA_PASSWORDS).exists() {
            let others = entries(&entry.path()).filter(|it| it.file_name() != "management");
            found.extend(others.map(|it| it.path()));
        } else if CONFIGURATION.iter().any(|pattern| matches(pattern, name))
            || (SCREENED.contains(&name) && is_public(&entry.path()))
        {
            found.push(entry.path());
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn granted(files: &[(&str, &str)]) -> Vec<String> {
        let etc = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = etc.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, text).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
        }
        let name = |path: PathBuf| path.strip_prefix(etc.path()).unwrap().display().to_string();
        let mut names: Vec<_> = public(etc.path()).into_iter().map(name).collect();
        names.sort();
        names
    }

    #[test]
    fn a_plain_mirror_is_public() {
        let text =
            "# No password here.\r\n[global]\r\nindex-url = https://mirror.example:8443/simple\r\n";
        assert_eq!(granted(&[("pip.conf", text), ("shadow", "")]), ["pip.conf"]);
    }

    #[test]
    fn a_file_with_a_credential_is_not() {
        for line in [
            "index-url = https://me:pw@mirror.example/simple",
            "# index-url = https://me:pw@mirror.example/simple",
            "index-url = https://mirror.example/a1B2c3D4e5F6g7/simple",
            "index-url = https://mirror.example/simple?sig=x",
            "proxy = me:pw@proxy.example:3128",
            "//mirror.example/:_authToken=x",
            "export DB_PASSWORD=x",
        ] {
            let files = ["pip.conf", "npmrc", "wgetrc", "profile.d/a.sh"].map(|name| (name, line));
            assert_eq!(granted(&files), [""; 0], "{line}");
        }
    }

    #[test]
    fn javas_passwords_are_left_out() {
        let files = [
            ("java-17-openjdk/net.properties", ""),
            ("java-21-openjdk/net.properties", ""),
            ("java-21-openjdk/management/jmxremote.password", ""),
        ];
        assert_eq!(
            granted(&files),
            ["java-17-openjdk", "java-21-openjdk/net.properties"]
        );
    }
}
