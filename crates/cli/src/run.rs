//! `limen run`: run an unmodified program in the library OS's sandbox.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ValueEnum;
use clap::builder::{OsStringValueParser, RangedU64ValueParser, TypedValueParser};
use limen_host::{Grants, MAX_DELEGATES, MAX_VPROCS, OWN_FAILURE, Sandbox};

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
}

/// All that one `ADDR:PORT` stands for.
#[derive(Clone)]
struct Endpoints(Vec<SocketAddr>);

#[derive(clap::Args)]
#[command(
    after_help = "Without flags, the program can read its own file, /usr and a few files of /etc, \
                        and write to a private /tmp.\n\n\
                        Example:\n  limen run --net -- redis-server --bind 127.0.0.1 --save \"\""
)]
pub struct Args {
    /// Let the program read this file or folder
    #[arg(long, value_name = "PATH")]
    ro: Vec<PathBuf>,
    /// Let it read and change this file or folder
    #[arg(long, value_name = "PATH")]
    rw: Vec<PathBuf>,
    /// Allow all TCP and UDP traffic
    #[arg(long)]
    net: bool,
    /// Let it serve on this address. Port 0 is any port
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_endpoints)]
    listen: Vec<Endpoints>,
    /// Let it connect or send to this address. Port 0 is any port
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_endpoints)]
    connect: Vec<Endpoints>,
    /// Let it use this Unix socket. @NAME is an abstract one
    #[arg(long, value_name = "PATH")]
    unix: Vec<PathBuf>,
    /// Pass a variable on, or set it
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(parse_variable))]
    env: Vec<(OsString, Option<OsString>)>,
    /// What encloses the trusted half
    #[arg(long, default_value = "process")]
    backend: Backend,
    /// Virtual processors that run the program's threads [default: the CPUs available]
    #[arg(long, value_name = "N", value_parser = count(MAX_VPROCS))]
    vprocs: Option<usize>,
    /// Threads that do the host's work
    #[arg(long, value_name = "N", default_value = "1", value_parser = count(MAX_DELEGATES))]
    delegates: usize,
    /// How they batch sends and receives. uring fails where it is not to be had
    #[arg(long, default_value = "auto")]
    io: Io,
    /// Neither write behind nor read ahead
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

pub fn run(args: Args) -> ExitCode {
    if args.backend != Backend::Process {
        // The status must stand even when stderr is what failed.
        let _ = writeln!(
            io::stderr(),
            "limen run: this build has no SGX back end; use --backend process"
        );
        return ExitCode::from(OWN_FAILURE);
    }
    // SAFETY: nothing on the way here starts a thread.
    ExitCode::from(unsafe { sandbox(args).run() })
}

pub fn sandbox(args: Args) -> Sandbox {
    let addresses = |lists: Vec<Endpoints>| lists.into_iter().flat_map(|list| list.0).collect();
    let mut sandbox = Sandbox::new(args.command);
    sandbox.grants = Grants {
        read: args.ro,
        write: args.rw,
        net: args.net,
        listen: addresses(args.listen),
        connect: addresses(args.connect),
        unix: args.unix,
    };
    for (name, value) in args.env {
        if let Some(value) = value.or_else(|| env::var_os(&name)) {
            sandbox.environment.insert(name, value);
        }
    }
    sandbox.vprocs = args.vprocs.unwrap_or(sandbox.vprocs);
    sandbox.delegates = args.delegates;
    sandbox.io = match args.io {
        Io::Auto => limen_host::Io::Auto,
        Io::Uring => limen_host::Io::Uring,
        Io::Epoll => limen_host::Io::Epoll,
    };
    sandbox.write_through = args.write_through;
    sandbox.trace = args.trace;
    sandbox.stats = args.stats;
    sandbox
}

fn count(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

fn parse_endpoints(text: &str) -> Result<Endpoints, String> {
    match text.to_socket_addrs() {
        Ok(addresses) => Ok(Endpoints(addresses.collect())),
        Err(error) if error.kind() == io::ErrorKind::InvalidInput || text.starts_with(':') => {
            Err("expected an address and a port, such as 127.0.0.1:6379 or [::1]:6379".into())
        }
        Err(error) => Err(error.to_string()),
    }
}

fn parse_variable(text: OsString) -> Result<(OsString, Option<OsString>), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let mut next = || parts.next().map(|part| OsStr::from_bytes(part).to_owned());
    let name = next().filter(|name| !name.is_empty());
    Ok((name.ok_or("expected a variable's name")?, next()))
}
