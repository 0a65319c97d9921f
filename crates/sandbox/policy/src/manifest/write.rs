//! From a [`Manifest`] to text that a person goes on to edit.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use toml_writer::{ToTomlKey, ToTomlValue, TomlKeyBuilder, TomlStringBuilder};

use super::{Endpoint, Manifest, Seconds, Size, VERSION, quoted};

/// A comment for the line of a path.
pub type Remarks = BTreeMap<PathBuf, String>;

struct Writer<'a> {
    folder: &'a Path,
    remarks: &'a Remarks,
    text: String,
    /// What TOML has no way to say.
    left_out: Vec<String>,
}

fn string(text: &str) -> String {
    TomlStringBuilder::new(text).as_basic().to_toml_value()
}

impl Writer<'_> {
    fn utf8<'t>(&mut self, text: &'t OsStr) -> Option<&'t str> {
        let valid = text.to_str();
        self.left_out.extend(valid.is_none().then(|| quoted(text)));
        valid
    }

    fn spelling(&mut self, path: &Path) -> Option<String> {
        let inside = path.strip_prefix(self.folder).ok();
        let inside = inside.filter(|_| self.folder.parent().is_some());
        let text = self.utf8(inside.unwrap_or(path).as_os_str())?;
        let text = match text {
            "" => ".".into(),
            _ if inside.is_some() && text.starts_with(['~', '@', '$']) => format!("./{text}"),
            _ => text.into(),
        };
        Some(string(&text))
    }

    fn path(&mut self, path: &Path) -> Option<String> {
        let remark = self.remarks.get(path).map(|remark| format!(" # {remark}"));
        Some(format!(
            "{},{}",
            self.spelling(path)?,
            remark.unwrap_or_default()
        ))
    }

    fn one_path(&mut self, key: &str, path: Option<&Path>) -> Option<String> {
        Some(format!("{key} = {}", self.spelling(path?)?))
    }

    fn paths(&mut self, key: &str, paths: &[PathBuf]) -> Option<String> {
        let lines = paths.iter().filter_map(|path| self.path(path));
        list(key, lines.collect())
    }

    fn section(&mut self, name: &str, lines: impl IntoIterator<Item = Option<String>>) {
        let lines: Vec<_> = lines.into_iter().flatten().collect();
        if !lines.is_empty() {
            self.text += &format!("\n[{name}]\n{}\n", lines.join("\n"));
        }
    }
}

/// Each line is a value with its comma, and maybe a comment.
fn list(key: &str, lines: Vec<String>) -> Option<String> {
    match &lines[..] {
        [] => None,
        [only] if only.ends_with("\",") => Some(format!("{key} = [{}]", &only[..only.len() - 1])),
        _ => Some(format!("{key} = [\n    {}\n]", lines.join("\n    "))),
    }
}

fn endpoints(key: &str, endpoints: &[Endpoint]) -> Option<String> {
    let line = |endpoint: &Endpoint| string(&endpoint.to_string()) + ",";
    list(key, endpoints.iter().map(line).collect())
}

/// The text for a file in `folder`, and the names that it lacks because they are not UTF-8.
/// The manifest's paths must be absolute.
pub fn write(manifest: &Manifest, folder: &Path, remarks: &Remarks) -> (String, Vec<String>) {
    let mut to = Writer {
        folder,
        remarks,
        text: format!("version = {VERSION}\n"),
        left_out: Vec::new(),
    };
    let words = |key, words: &[&str]| list(key, words.iter().map(|it| string(it) + ",").collect());
    let profiles: Vec<_> = manifest.profiles.iter().map(|it| it.name).collect();
    to.section("include", [words("profiles", &profiles)]);

    let paths = [
        to.paths("ro", &manifest.ro),
        to.paths("rw", &manifest.rw),
        to.paths("optional", &manifest.optional),
        to.paths("examine", &manifest.examine),
        to.paths("hide", &manifest.hide),
        to.paths("protect", &manifest.protect),
        to.paths("overlay", &manifest.overlay),
        (manifest.changes.as_ref())
            .and_then(|path| Some(format!("changes = {}", string(to.utf8(path.as_os_str())?)))),
    ];
    to.section("paths", paths);

    let network = [
        manifest.net.then(|| "all = true".into()),
        endpoints("listen", &manifest.listen),
        endpoints("connect", &manifest.connect),
        (manifest.dns).map(|server| format!("dns = \"{server}\"")),
        to.paths("unix", &manifest.unix),
    ];
    to.section("network", network);

    let (mut pass, mut set) = (Vec::new(), Vec::new());
    for (name, value) in &manifest.environment {
        let Some(name) = to.utf8(name) else { continue };
        match value {
            None => pass.push(string(name) + ","),
            Some(value) => set.push(to.utf8(value).map(|value| {
                let key = TomlKeyBuilder::new(name).as_default().to_toml_key();
                format!("set.{key} = {}", string(value))
            })),
        }
    }
    let git: Vec<_> = manifest.git.iter().map(String::as_str).collect();
    let fds = &manifest.descriptors;
    let fds = (!fds.is_empty()).then(|| format!("fd = {fds:?}"));
    to.section(
        "environment",
        [list("pass", pass), words("git", &git), fds]
            .into_iter()
            .chain(set),
    );

    let log = (manifest.log.as_ref()).and_then(|path| to.utf8(path.as_os_str()));
    to.section("log", [log.map(|path| format!("file = {}", string(path)))]);

    let limits = manifest.limits;
    let limits = [
        (limits.memory).map(|bytes| format!("memory = \"{}\"", Size(bytes))),
        (limits.disk).map(|bytes| format!("disk = \"{}\"", Size(bytes))),
        (limits.timeout).map(|time| format!("timeout = \"{}\"", Seconds(time))),
        (limits.cpu).map(|time| format!("cpu = \"{}\"", Seconds(time))),
        (limits.processes).map(|count| format!("processes = {count}")),
        (limits.descriptors).map(|count| format!("descriptors = {count}")),
    ];
    to.section("limits", limits);
    to.section(
        "filter",
        [manifest.delegate_all.then(|| "delegate_all = true".into())],
    );

    let enclave = &manifest.enclave;
    let arguments: Vec<_> = enclave.arguments.iter().map(String::as_str).collect();
    let enclave = [
        to.one_path("program", enclave.program.as_deref()),
        words("arguments", &arguments),
        to.paths("pin", &enclave.pin),
        to.paths("encrypted", &enclave.encrypted),
        to.one_path("directory", enclave.directory.as_deref()),
        (enclave.size).map(|bytes| format!("size = \"{}\"", Size(bytes))),
        (enclave.vprocs).map(|count| format!("vprocs = {count}")),
        (enclave.product > 0).then(|| format!("product = {}", enclave.product)),
        (enclave.security_version > 0)
            .then(|| format!("security_version = {}", enclave.security_version)),
        (enclave.mrsigner).map(|hash| format!("mrsigner = \"{}\"", hex::encode(hash))),
        (enclave.owner).map(|key| format!("owner = \"{}\"", hex::encode(key))),
        words(
            "secrets",
            &Vec::from_iter(enclave.secrets.iter().map(String::as_str)),
        ),
        (enclave.attest.as_ref()).map(|address| format!("attest = \"{address}\"")),
        words("signals", &super::signal_names(enclave.signals)),
        words("insecure", &enclave.weaknesses()),
    ];
    to.section("enclave", enclave);
    (to.text, to.left_out)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn name(rng: &mut Rng) -> String {
        let letters = "ab~@\"'\\#,[] \t\n\r\u{1b}\u{7f}é\u{feff}".chars();
        let letters: Vec<_> = letters.collect();
        let letter = |_| letters[rng.usize(..letters.len())];
        (0..3).map(letter).collect()
    }

    fn paths(rng: &mut Rng) -> Vec<PathBuf> {
        let count = rng.usize(..4);
        let path = |_| Path::new(["/", "/srv", "/srv/a"][rng.usize(..3)]).join(name(rng));
        (0..count).map(path).collect()
    }

    #[test]
    fn what_is_written_reads_back_the_same() {
        let mut rng = Rng::with_seed(7);
        for _ in 0..500 {
            let mut manifest = Manifest {
                ro: paths(&mut rng),
                rw: paths(&mut rng),
                profiles: crate::Profile::ALL[..rng.usize(..3)].into(),
                optional: paths(&mut rng),
                examine: paths(&mut rng),
                git: (0..rng.usize(..3)).map(|_| name(&mut rng)).collect(),
                hide: paths(&mut rng),
                protect: paths(&mut rng),
                overlay: paths(&mut rng),
                changes: paths(&mut rng).pop(),
                net: rng.bool(),
                delegate_all: rng.bool(),
                listen: vec!["[::1]:80".parse().unwrap(); rng.usize(..3)],
                connect: vec!["db:5432".parse().unwrap(); rng.usize(..3)],
                dns: rng.bool().then(|| "[::1]:53".parse().unwrap()),
                unix: paths(&mut rng),
                descriptors: (0..rng.i32(0..3)).collect(),
                log: paths(&mut rng).pop(),
                ..Manifest::default()
            };
            manifest.unix.push(format!("@{}", name(&mut rng)).into());
            for _ in 0..rng.usize(..4) {
                let value = rng.bool().then(|| name(&mut rng).into());
                let variable = format!("A{}Z", name(&mut rng));
                manifest.environment.insert(variable.into(), value);
            }
            manifest.limits.memory = rng
                .bool()
                .then(|| rng.u64(1 << 20..1 << 24) << rng.u8(..30));
            let mut time = || {
                rng.bool()
                    .then(|| std::time::Duration::from_millis(rng.u64(1..1 << 30)))
            };
            (manifest.limits.timeout, manifest.limits.cpu) = (time(), time());
            manifest.limits.disk = rng.bool().then(|| rng.u64(1..1 << 20) << 20);
            manifest.limits.processes = rng.bool().then(|| rng.u32(1..));
            manifest.limits.descriptors = rng.bool().then(|| rng.u32(1..));
            manifest.enclave = crate::Enclave {
                program: paths(&mut rng).pop(),
                arguments: (0..rng.usize(..3)).map(|_| name(&mut rng)).collect(),
                pin: paths(&mut rng),
                encrypted: paths(&mut rng),
                directory: paths(&mut rng).pop(),
                size: rng.bool().then(|| 1 << rng.u8(25..36)),
                vprocs: rng.bool().then(|| rng.u32(1..)),
                product: rng.u16(..3),
                security_version: rng.u16(..),
                mrsigner: rng.bool().then(|| [rng.u8(..); 32]),
                owner: rng.bool().then(|| [rng.u8(1..); 32]),
                secrets: (0..rng.usize(..3)).map(|n| format!("S{n}")).collect(),
                attest: rng.bool().then(|| "[::1]:4433".parse().unwrap()),
                signals: rng.u64(..8),
                is_debug: rng.bool(),
                takes_any_arguments: rng.bool(),
            };
            let remarks = manifest.ro.iter().map(|path| (path.clone(), "why".into()));
            let (text, left_out) = write(&manifest, "/srv".as_ref(), &remarks.collect());
            assert!(left_out.is_empty());
            let read = Manifest::parse(text.as_bytes(), "/srv".as_ref());
            assert_eq!(read, Ok(manifest), "{text}");
        }
    }
}
