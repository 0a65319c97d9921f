//! `limen run`: run an unmodified program in the library OS's sandbox.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::{OsStringValueParser, RangedU64ValueParser, TypedValueParser};
use limen_host::{MAX_DELEGATES, MAX_VPROCS, OWN_FAILURE, Sandbox, Used};
use limen_policy::{Draft, Endpoint, Learnt, Manifest, NameServer, Profile, Seconds, Size, quoted};

const WRONG_USAGE: u8 = 2;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Backend {
    Process,
    Sgx,
    SgxEmu,
}

#[derive(Clone, Copy, ValueEnum)]
enum Io {
    Auto,
    Uring,
    Epoll,
    Anycall,
}

#[derive(clap::Args)]
#[command(
    after_help = "Without flags, the program can read its own file, /usr and a few files of /etc, \
                        and write to a private /tmp.\n\n\
                        Examples:\n  limen run --rw . --listen 127.0.0.1:6379 -- redis-server --bind 127.0.0.1\n  \
                        limen run --learn ../build.toml -- make\n  \
                        limen run --manifest ../build.toml -- make"
)]
#[expect(missing_docs, reason = "clap would show it as the help")]
pub struct Args {
    /// Let the program read this file or folder. Inside a writable folder, protect it
    #[arg(long, value_name = "PATH")]
    ro: Vec<PathBuf>,
    /// Let it read and change this file or folder
    #[arg(long, value_name = "PATH")]
    rw: Vec<PathBuf>,
    /// Let it examine this file or enter this folder, but not read or list it
    #[arg(long, value_name = "PATH")]
    examine: Vec<PathBuf>,
    /// Make this file or folder seem missing, even inside a granted folder
    #[arg(long, value_name = "PATH")]
    hide: Vec<PathBuf>,
    /// Let it read this folder and change a copy, which `limen changes` reviews and applies
    #[arg(long, value_name = "DIR")]
    overlay: Vec<PathBuf>,
    /// Keep the overlays' changes in this folder, and go on from those that it has [default: a new one]
    #[arg(long, value_name = "STORE")]
    changes: Option<PathBuf>,
    /// Allow all TCP and UDP traffic
    #[arg(long)]
    net: bool,
    /// Let it serve on this address. Port 0 is any port
    #[arg(long, value_name = "ADDR:PORT")]
    listen: Vec<Endpoint>,
    /// Let it connect or send to this host, such as example.org:443, *.example.org:443 or
    /// 10.0.0.0/8:8000-8099. Port 0 is any port
    #[arg(long, value_name = "HOST:PORT")]
    connect: Vec<Endpoint>,
    /// Look those hosts up at this name server [default: as the system does]
    #[arg(long, value_name = "ADDR[:PORT]")]
    dns: Option<NameServer>,
    /// Let it use this Unix socket. @NAME is an abstract one
    #[arg(long, value_name = "PATH")]
    unix: Vec<PathBuf>,
    /// Pass a variable on, or set it
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(parse_variable))]
    env: Vec<(OsString, Option<OsString>)>,
    /// Pass this descriptor on. <(command), make's jobserver and systemd's sockets need no flag
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    fd: Vec<i32>,
    /// Add a line of JSON to this file for each denial
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The most memory that the whole run may use, such as 512M
    #[arg(long, value_name = "SIZE")]
    max_memory: Option<Size>,
    /// The most that its private folders and overlays may hold, such as 2G
    #[arg(long, value_name = "SIZE")]
    max_disk: Option<Size>,
    /// End the run after this time, such as 30 or 10m, with status 124
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<Seconds>,
    /// The most CPU time that all its processes may use together
    #[arg(long, value_name = "SECONDS")]
    max_cpu: Option<Seconds>,
    /// The most processes that it may have at a time
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_processes: Option<u32>,
    /// The most descriptors that each of them may have
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_descriptors: Option<u32>,
    /// Add what a tool needs: git, go, java, node, python or rust. `limen profile` shows it
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    profile: Vec<Profile>,
    /// Take grants, variables and limits from this TOML file. Flags add to it
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    /// Trust the program: allow what would be denied, and write a manifest that grants it
    #[arg(long, value_name = "FILE")]
    learn: Option<PathBuf>,
    /// What encloses the library OS
    #[arg(long, default_value = "process")]
    backend: Backend,
    #[command(flatten)]
    enclave: crate::enclave::Args,
    /// Virtual processors that run the program's threads [default: the CPUs available]
    #[arg(long, value_name = "N", value_parser = count(MAX_VPROCS))]
    vprocs: Option<usize>,
    /// Threads that do the host's work
    #[arg(long, value_name = "N", default_value = "1", value_parser = count(MAX_DELEGATES))]
    delegates: usize,
    /// How they batch buffered sends and receives. uring and anycall imply --buffered, and fail where they are not to be had
    #[arg(long, default_value = "auto")]
    io: Io,
    /// Leave every call on a file or a socket to the delegate, under a narrower filter. This is slower
    #[arg(long)]
    delegate_all: bool,
    /// Delegate all, and write behind and read ahead as an enclave does
    #[arg(long)]
    buffered: bool,
    /// Neither write behind nor read ahead, even in an enclave
    #[arg(long)]
    write_through: bool,
    /// Print each system call on stderr
    #[arg(long)]
    trace: bool,
    /// End stderr with a line of JSON that counts system calls and crossings
    #[arg(long)]
    stats: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn say(message: impl Display) {
    // The status must stand even when stderr is what failed.
    let _ = writeln!(io::stderr(), "limen run: {message:#}");
}

pub(crate) fn run(args: Args) -> ExitCode {
    let status = prepare(&args).and_then(|(mut sandbox, manifest)| {
        let _store = crate::changes::NewStore::if_needed(&mut sandbox.grants)?;
        match &args.learn {
            _ if !enclose(&args, &manifest, &mut sandbox)? => Ok(OWN_FAILURE),
            Some(file) => learn(&args, &sandbox, &manifest, file),
            // SAFETY: nothing on the way here starts a thread.
            None => Ok(unsafe { sandbox.run() }),
        }
    });
    ExitCode::from(status.unwrap_or_else(|error| {
        say(error);
        WRONG_USAGE
    }))
}

/// Builds the enclave, if the back end has one. False if that has failed, and was reported.
fn enclose(args: &Args, manifest: &Manifest, sandbox: &mut Sandbox) -> Result<bool> {
    let is_enclave = args.backend != Backend::Process;
    crate::enclave::check_encryption(manifest, is_enclave, args.learn.is_some())?;
    let cpu = match args.backend {
        Backend::Process if args.enclave.any() => {
            anyhow::bail!(
                "--enclave-size, --exit-per-call, --attest, --mrenclave and --mrsigner need --backend sgx or sgx-emu"
            )
        }
        Backend::Process => return Ok(true),
        Backend::Sgx => limen_sgx::Cpu::Real,
        Backend::SgxEmu => limen_sgx::Cpu::Emulated,
    };
    // What is signed is all that a signed enclave can use, so there would be nothing to learn.
    let file = args.manifest.as_deref().filter(|_| args.learn.is_none());
    let built = crate::enclave::enclose(&args.enclave, cpu, manifest, file, sandbox);
    match &built {
        Ok(weaknesses) => weaknesses
            .iter()
            .for_each(|it| say(format_args!("insecure: {it}"))),
        Err(error) => say(error),
    }
    Ok(built.is_ok())
}

/// An error means that the program has not been started.
fn learn(args: &Args, sandbox: &Sandbox, given: &Manifest, file: &Path) -> Result<u8> {
    let (draft, name) = (Draft::new(file)?, quoted(file));
    say(format_args!(
        "learning: the program is not confined, and what it uses goes into {name}"
    ));
    let enclave = (args.backend != Backend::Process).then(|| args.enclave.learning(sandbox));
    let enclave = enclave.transpose()?;
    // SAFETY: nothing on the way here starts a thread.
    let (status, mut used) = unsafe { sandbox.learn() };
    let named = std::mem::take(&mut used.named);
    if (OWN_FAILURE..=127).contains(&status) && used == Used::default() {
        say(format_args!("nothing was learnt, so {name} is not written"));
        return Ok(status);
    }
    let learnt = match enclave {
        Some(run) => Learnt::of_enclave(given, &Used { named, ..used }, draft.folder(), &run),
        None => Learnt::new(given, &used, draft.folder()),
    };
    learnt.withheld.iter().for_each(say);
    for name in &learnt.left_out {
        say(format_args!(
            "{name} is not UTF-8, so only a flag can give it"
        ));
    }
    Ok(draft.save(&learnt.text).map_or_else(
        |error| {
            say(error);
            OWN_FAILURE
        },
        |()| status,
    ))
}

/// The file's policy, if there is one, with the flags on top.
fn manifest(args: &Args) -> Result<Manifest> {
    let file = args.manifest.as_deref();
    let mut manifest = file.map_or(Ok(Manifest::default()), Manifest::load)?;
    manifest.ro.extend_from_slice(&args.ro);
    manifest.rw.extend_from_slice(&args.rw);
    manifest.profiles.extend_from_slice(&args.profile);
    manifest.examine.extend_from_slice(&args.examine);
    manifest.hide.extend_from_slice(&args.hide);
    manifest.overlay.extend_from_slice(&args.overlay);
    manifest.changes = args.changes.clone().or(manifest.changes);
    anyhow::ensure!(
        manifest.changes.is_none() || !manifest.overlay.is_empty(),
        "--changes needs --overlay, to say which folder's changes it keeps"
    );
    manifest.net |= args.net;
    manifest.delegate_all |= args.delegate_all;
    manifest.listen.extend_from_slice(&args.listen);
    manifest.connect.extend_from_slice(&args.connect);
    manifest.dns = args.dns.map(|server| server.0).or(manifest.dns);
    manifest.descriptors.extend_from_slice(&args.fd);
    manifest.log = args.log.clone().or(manifest.log);
    manifest.unix.extend_from_slice(&args.unix);
    manifest.environment.extend(args.env.iter().cloned());
    let limits = &mut manifest.limits;
    limits.memory = args.max_memory.map(|size| size.0).or(limits.memory);
    limits.disk = args.max_disk.map(|size| size.0).or(limits.disk);
    limits.timeout = args.timeout.map(|time| time.0).or(limits.timeout);
    limits.cpu = args.max_cpu.map(|time| time.0).or(limits.cpu);
    limits.processes = args.max_processes.or(limits.processes);
    limits.descriptors = args.max_descriptors.or(limits.descriptors);
    Ok(manifest)
}

/// The run, and the policy that it was given.
pub fn prepare(args: &Args) -> Result<(Sandbox, Manifest)> {
    let manifest = manifest(args)?;
    let mut sandbox = Sandbox::new(args.command.clone());
    sandbox.apply(&manifest)?;
    // Or the program could grant its next run more.
    let own = args.manifest.iter().filter(|file| file.is_file());
    sandbox.grants.protect.extend(own.cloned());
    sandbox.pass_named_descriptors();
    // An enclave's variables are for its manifest to choose.
    if args.backend == Backend::Process {
        sandbox.pass_announced_descriptors();
    }
    sandbox.vprocs = args.vprocs.unwrap_or(sandbox.vprocs);
    sandbox.delegates = args.delegates;
    sandbox.io = match args.io {
        Io::Auto => limen_host::Io::Auto,
        Io::Uring => limen_host::Io::Uring,
        Io::Epoll => limen_host::Io::Epoll,
        Io::Anycall => limen_host::Io::AnyCall,
    };
    sandbox.buffered = args.buffered;
    sandbox.write_through = args.write_through;
    sandbox.trace = args.trace;
    sandbox.stats = args.stats;
    Ok((sandbox, manifest))
}

fn count(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

fn parse_variable(text: OsString) -> Result<(OsString, Option<OsString>), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let mut next = || parts.next().map(|part| OsStr::from_bytes(part).to_owned());
    let name = next().filter(|name| !name.is_empty());
    Ok((name.ok_or("expected a variable's name")?, next()))
}
