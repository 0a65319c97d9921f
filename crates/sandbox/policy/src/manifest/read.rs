//! From text to a [`Manifest`].

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, str};

use anyhow::{Context, anyhow, ensure};

use super::document::{self, Item, Mistake, Result, shown};
use super::{Endpoint, Manifest, NameServer, Seconds, Size, VERSION, is_abstract, quoted};

/// The largest manifest, in MiB.
pub const MAX_MIB: usize = 4;

struct Reader<'a> {
    manifest: Manifest,
    folder: &'a Path,
}

struct Key {
    section: &'static str,
    name: &'static str,
    /// What people write for it, going by flags and by other tools. These are only suggested from.
    guesses: &'static [&'static str],
    read: fn(&mut Reader, &Item) -> Result<()>,
}

macro_rules! keys {
    ($($section:ident.$name:ident $guesses:expr, $read:expr;)+) => {
        const KEYS: &[Key] = &[$(Key {
            section: stringify!($section),
            name: stringify!($name),
            guesses: &$guesses,
            read: $read,
        },)+];
    };
}

keys! {
    paths.ro ["read", "readonly"], |to, item| {
        item.list(|item| to.path(item)).map(|paths| to.manifest.ro = paths)
    };
    paths.rw ["write", "readwrite", "writable"], |to, item| {
        item.list(|item| to.path(item)).map(|paths| to.manifest.rw = paths)
    };
    paths.optional [], |to, item| {
        let patterns = item.list(|item| to.pattern(item))?;
        to.manifest.optional = patterns.into_iter().flatten().collect();
        Ok(())
    };
    paths.examine ["stat"], |to, item| {
        item.list(|item| to.path(item)).map(|paths| to.manifest.examine = paths)
    };
    paths.hide ["hidden", "deny", "mask"], |to, item| {
        item.list(|item| to.path(item)).map(|paths| to.manifest.hide = paths)
    };
    paths.protect [], |to, item| {
        item.list(|item| to.path(item)).map(|paths| to.manifest.protect = paths)
    };
    paths.overlay ["cow"], |to, item| {
        item.list(|item| to.path(item)).map(|paths| to.manifest.overlay = paths)
    };
    paths.changes ["store"], |to, item| to.path(item).map(|path| to.manifest.changes = Some(path));
    network.all ["net"], |to, item| item.boolean().map(|all| to.manifest.net = all);
    network.listen ["bind"], |to, item| item.list(endpoint).map(|list| to.manifest.listen = list);
    network.connect [], |to, item| item.list(endpoint).map(|list| to.manifest.connect = list);
    network.dns ["nameserver", "resolver"], |to, item| {
        let server = item.word()?.parse().map_err(|why| item.invalid(why));
        server.map(|NameServer(address)| to.manifest.dns = Some(address))
    };
    network.unix ["sockets"], |to, item| {
        item.list(|item| to.socket(item)).map(|sockets| to.manifest.unix = sockets)
    };
    environment.pass ["inherit", "keep"], |to, item| {
        let items = item.list(|item| Ok(item.clone()))?;
        items.iter().try_for_each(|item| to.variable(item, item.string()?, None))
    };
    environment.set [], |to, item| {
        let entries = item.entries()?;
        entries.iter().try_for_each(|item| to.variable(item, item.key, Some(item.word()?)))
    };
    environment.git [], |to, item| item.list(Item::word).map(|keys| to.manifest.git = keys);
    environment.fd [], |to, item| item.list(descriptor).map(|list| to.manifest.descriptors = list);
    log.file ["log", "path"], |to, item| to.path(item).map(|path| to.manifest.log = Some(path));
    include.profiles ["profile"], |to, item| {
        let profile = |item: &Item| item.string()?.parse().map_err(|why| item.invalid(why));
        item.list(profile).map(|profiles| to.manifest.profiles = profiles)
    };
    limits.memory ["maxmemory", "mem"], |to, item| {
        let size = item.word()?.parse().map_err(|why| item.invalid(why));
        size.map(|Size(bytes)| to.manifest.limits.memory = Some(bytes))
    };
    limits.disk ["maxdisk", "storage"], |to, item| {
        let size = item.word()?.parse().map_err(|why| item.invalid(why));
        size.map(|Size(bytes)| to.manifest.limits.disk = Some(bytes))
    };
    limits.timeout ["time"], |to, item| time(item).map(|time| to.manifest.limits.timeout = Some(time));
    limits.cpu ["maxcpu"], |to, item| time(item).map(|time| to.manifest.limits.cpu = Some(time));
    limits.processes ["maxprocesses", "nproc", "pids"], |to, item| {
        item.count().map(|count| to.manifest.limits.processes = Some(count))
    };
    limits.descriptors ["maxdescriptors", "nofile", "fds"], |to, item| {
        item.count().map(|count| to.manifest.limits.descriptors = Some(count))
    };
    filter.delegate_all ["narrow"], |to, item| item.boolean().map(|all| to.manifest.delegate_all = all);
    enclave.program ["entrypoint"], |to, item| {
        to.path(item).map(|path| to.manifest.enclave.program = Some(path))
    };
    enclave.arguments ["args", "argv"], |to, item| {
        item.list(Item::word).map(|words| to.manifest.enclave.arguments = words)
    };
    enclave.pin ["trustedfiles"], |to, item| {
        item.list(|item| to.path(item)).map(|paths| to.manifest.enclave.pin = paths)
    };
    enclave.encrypted ["encrypt", "protectedfiles"], |to, item| {
        item.list(|item| to.path(item)).map(|paths| to.manifest.enclave.encrypted = paths)
    };
    enclave.directory ["cwd", "workdir", "startdir"], |to, item| {
        to.path(item).map(|path| to.manifest.enclave.directory = Some(path))
    };
    enclave.size ["enclavesize"], |to, item| {
        let size = item.word()?.parse().map_err(|why| item.invalid(why));
        size.map(|Size(bytes)| to.manifest.enclave.size = Some(bytes))
    };
    enclave.vprocs ["threads", "maxthreads"], |to, item| {
        item.count().map(|count| to.manifest.enclave.vprocs = Some(count))
    };
    enclave.product ["isvprodid", "productid"], |to, item| {
        super::enclave::read_u16(item).map(|number| to.manifest.enclave.product = number)
    };
    enclave.security_version ["isvsvn", "svn"], |to, item| {
        super::enclave::read_u16(item).map(|number| to.manifest.enclave.security_version = number)
    };
    enclave.mrsigner ["signer"], |to, item| {
        super::enclave::read_signer(item).map(|hash| to.manifest.enclave.mrsigner = Some(hash))
    };
    enclave.owner [], |to, item| {
        super::enclave::read_owner(item).map(|key| to.manifest.enclave.owner = Some(key))
    };
    enclave.secrets [], |to, item| {
        item.list(super::enclave::read_secret).map(|names| to.manifest.enclave.secrets = names)
    };
    enclave.attest [], |to, item| endpoint(item).map(|it| to.manifest.enclave.attest = Some(it));
    enclave.signals [], |to, item| {
        let items = item.list(|item| Ok(item.clone()))?;
        items.iter().try_for_each(|item| to.manifest.enclave.read_signal(item))
    };
    enclave.insecure ["debug"], |to, item| {
        let items = item.list(|item| Ok(item.clone()))?;
        items.iter().try_for_each(|item| to.manifest.enclave.read_weakness(item))
    };
}

const SECTION_GUESSES: [(&str, &str); 5] = [
    ("sgx", "enclave"),
    ("files", "paths"),
    ("fs", "paths"),
    ("net", "network"),
    ("env", "environment"),
];

fn endpoint(item: &Item) -> Result<Endpoint> {
    item.word()?.parse().map_err(|why| item.invalid(why))
}

fn time(item: &Item) -> Result<Duration> {
    let Seconds(time) = item.number()?.parse().map_err(|why| item.invalid(why))?;
    Ok(time)
}

fn descriptor(item: &Item) -> Result<RawFd> {
    let number = item.word()?.trim().parse().ok().filter(|&fd| fd >= 0);
    number.ok_or_else(|| item.invalid("expected a descriptor's number"))
}

impl Reader<'_> {
    fn path(&self, item: &Item) -> Result<PathBuf> {
        let path = Path::new(item.string()?);
        if path.as_os_str().is_empty() {
            return Err(item.invalid("a path is empty; the manifest's own folder is \".\""));
        }
        let (base, rest) = match path.strip_prefix("~") {
            Ok(rest) => {
                let home = env::var_os("HOME").filter(|home| Path::new(home).is_absolute());
                let home = home.ok_or_else(|| item.invalid("'~' needs HOME to be set"))?;
                (PathBuf::from(home), rest)
            }
            Err(_) => (self.folder.into(), path),
        };
        Ok(base.join(rest).components().collect())
    }

    /// As a path, but it may start with `$NAME`. `None` if that, or `~`, is not an absolute path.
    fn pattern(&self, item: &Item) -> Result<Option<PathBuf>> {
        let text = item.string()?;
        let (first, rest) = text.split_once('/').unwrap_or((text, ""));
        let Some(name) = first.strip_prefix('$').or((first == "~").then_some("HOME")) else {
            return self.path(item).map(Some);
        };
        let base = env::var_os(name)
            .map(PathBuf::from)
            .filter(|it| it.is_absolute());
        Ok(base.map(|base| {
            base.join(rest.trim_start_matches('/'))
                .components()
                .collect()
        }))
    }

    fn socket(&self, item: &Item) -> Result<PathBuf> {
        match Path::new(item.string()?) {
            name if is_abstract(name) => Ok(name.into()),
            _ => self.path(item),
        }
    }

    fn variable(&mut self, item: &Item, name: &str, value: Option<String>) -> Result<()> {
        let name = name.trim();
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(item.mistake(format_args!(
                "'{}' is not a variable's name; to give a value, write set.NAME = \"VALUE\"",
                shown(name)
            )));
        }
        let (variables, value) = (&mut self.manifest.environment, value.map(OsString::from));
        match variables.insert(name.into(), value.clone()) {
            Some(old) if old != value => Err(item.mistake(format_args!(
                "'{}' has a value from elsewhere in [environment] already",
                shown(name)
            ))),
            _ => Ok(()),
        }
    }
}

/// The choice whose spelling is nearest to `typed`, if any is near. The first wins a tie.
fn nearest<'a, T>(typed: &str, choices: impl Iterator<Item = (&'a str, T)>) -> Option<T> {
    let typed = shown(typed).to_lowercase().replace(['-', '_', ' '], "");
    let scored = choices.filter_map(|(spelling, choice)| {
        let distance = strsim::osa_distance(&typed, spelling);
        (distance <= spelling.len().div_ceil(3)).then_some((distance, choice))
    });
    Some(scored.min_by_key(|&(distance, _)| distance)?.1)
}

fn sections() -> Vec<&'static str> {
    let mut sections: Vec<_> = KEYS.iter().map(|key| key.section).collect();
    sections.dedup();
    sections
}

fn unknown_section(item: &Item) -> Mistake {
    let spellings = sections().into_iter().map(|name| (name, name));
    let advice = match nearest(item.key, spellings.chain(SECTION_GUESSES)) {
        Some(name) => format!("did you mean [{name}]?"),
        None => format!("there are [{}]", sections().join("], [")),
    };
    item.mistake(format_args!(
        "unknown section [{}]; {advice}",
        shown(item.key)
    ))
}

/// `section` is empty above the first one.
fn unknown_key(section: &str, item: &Item) -> Mistake {
    let (own, others): (Vec<_>, Vec<_>) = KEYS.iter().partition(|key| key.section == section);
    let keys = own.iter().chain(&others).flat_map(|key| {
        let spellings = [&key.name].into_iter().chain(key.guesses);
        spellings.map(|&spelling| (spelling, (key.section, key.name)))
    });
    let found = nearest(item.key, keys.chain([("version", ("", "version"))]));
    let advice = match found {
        Some((home, name)) if home == section => format!("did you mean '{name}'?"),
        Some(("", name)) => format!("'{name}' belongs above the first section"),
        Some((home, name)) => format!("did you mean '{name}' under [{home}]?"),
        None if section.is_empty() => "only 'version' stands above the first section".into(),
        None => {
            let names: Vec<_> = own.iter().map(|key| key.name).collect();
            format!("[{section}] has '{}'", names.join("', '"))
        }
    };
    item.mistake(format_args!("unknown key '{}'; {advice}", shown(item.key)))
}

impl Manifest {
    /// Reads a file. Its relative paths start from the folder that it really is in, or from the
    /// working directory if it is a pipe.
    pub fn load(file: &Path) -> anyhow::Result<Self> {
        let (name, most) = (quoted(file), MAX_MIB << 20);
        let mut bytes = Vec::new();
        File::open(file)
            .and_then(|file| file.take(most as u64 + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the manifest {name}"))?;
        ensure!(
            bytes.len() <= most,
            "{name} is larger than a manifest can be, {MAX_MIB} MiB"
        );
        let real = file.canonicalize().ok().filter(|real| real.is_file());
        let folder = match real.as_deref().and_then(Path::parent) {
            Some(folder) => folder.into(),
            None => env::current_dir().context("cannot find the working directory")?,
        };
        Self::parse(&bytes, &folder).map_err(|mistake| anyhow!("{name}, {mistake}"))
    }

    /// Reads a manifest whose relative paths start from `folder`, an absolute path.
    /// It looks at no file and at no name server.
    pub fn parse(bytes: &[u8], folder: &Path) -> Result<Self> {
        let text = str::from_utf8(bytes).map_err(|error| {
            Mistake::at(
                bytes,
                error.valid_up_to(),
                "a manifest must be saved as UTF-8",
            )
        })?;
        let text = text.trim_start_matches('\u{feff}');
        let document = document::parse(text)?;
        let root = Item::root(text, &document);
        let entries = root.entries()?;

        // First, because a later format may have keys that this one would call mistakes.
        let version = entries.iter().find(|item| item.key == "version");
        if let Some(item) = version {
            let version = item.count()?;
            if version > VERSION {
                return Err(item.mistake(format_args!(
                    "version {version} needs a newer limen; this one reads up to {VERSION}"
                )));
            }
        }

        let manifest = Self::default();
        let mut reader = Reader { manifest, folder };
        for section in entries.iter().filter(|item| item.key != "version") {
            match (sections().contains(&section.key), section.is_table()) {
                (true, _) => {}
                (false, true) => return Err(unknown_section(section)),
                (false, false) => return Err(unknown_key("", section)),
            }
            for item in section.entries()? {
                let is_it = |key: &&Key| (key.section, key.name) == (section.key, item.key);
                let key = KEYS.iter().find(is_it);
                let key = key.ok_or_else(|| unknown_key(section.key, &item))?;
                (key.read)(&mut reader, &item)?;
            }
        }
        match version {
            Some(_) => Ok(reader.manifest),
            None => Err(root.mistake(format_args!("a manifest begins with 'version = {VERSION}'"))),
        }
    }
}
