//! `limen audit`: what the Spectre defences do to BPF programs.

mod text;

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use limen_audit::{Caps, Defences, Input, Options, Report, SectionType, Setting, Verdict};

use crate::report::escaped;

/// For a file of settings or an earlier report.
const MAX_TEXT: u64 = 256 << 20;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  limen audit filter.bpf.o --caps bpf,net_admin\n  \
    limen audit /usr/sbin/biolatency-libbpf --set targ_per_disk=true\n  \
    limen audit *.bpf.o --compare before.json"
)]
pub struct Args {
    /// BPF objects, or executables that embed some
    #[arg(value_name = "OBJECT", required_unless_present = "serve")]
    objects: Vec<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Do not list each barrier
    #[arg(long, conflicts_with = "json")]
    brief: bool,
    /// Print each program's translated instructions, with its barriers and lines of source
    #[arg(long, conflicts_with_all = ["json", "brief"])]
    listing: bool,
    /// Give the programs in a section a type, as in `from-netdev=xdp` or `.text=cgroup/connect4`
    #[arg(long = "type", value_name = "SECTION=TYPE")]
    types: Vec<SectionType>,
    /// Set a global variable, as in `debug=true` or `rules[2].action=DROP`. @FILE has one a line
    #[arg(long, short = 'G', value_name = "NAME=VALUE", value_parser = settings)]
    set: Vec<Settings>,
    /// Show what changed since this earlier `--json` report. Regressions and errors fail
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// Load defended with only these capabilities, as in `bpf,net_admin` or `none`.
    /// Undefended loads get bpf and perfmon too
    #[arg(long, value_name = "LIST")]
    caps: Option<Caps>,
    /// Defend as plain Linux 7.3 does, refusals included. This always takes a guest
    #[arg(long)]
    classic: bool,
    /// Leave out the program with this name
    #[arg(long, value_name = "PROGRAM")]
    skip: Vec<String>,
    /// The time that one load may take
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    timeout: Duration,
    /// How many files to audit at once
    #[arg(long, short, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=64))]
    jobs: u16,
    /// Be the worker of another `limen audit`
    #[arg(long, hide = true, exclusive = true)]
    serve: bool,
}

#[derive(Clone)]
struct Settings(Vec<Setting>);

fn seconds(text: &str) -> Result<Duration> {
    let time = Duration::try_from_secs_f64(text.trim().parse()?)?;
    ensure!(!time.is_zero(), "it must be more than 0");
    Ok(time)
}

fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    File::open(path)?
        .take(MAX_TEXT + 1)
        .read_to_string(&mut text)?;
    ensure!(
        text.len() as u64 <= MAX_TEXT,
        "it is larger than {} MiB",
        MAX_TEXT >> 20
    );
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn settings(argument: &str) -> Result<Settings, String> {
    let read = || {
        let Some(path) = argument.strip_prefix('@') else {
            return Ok(vec![argument.parse()?]);
        };
        let text = read_text(path.as_ref())?;
        let lines = (1..).zip(
            text.lines()
                .map(|line| line.split('#').next().unwrap_or("")),
        );
        (lines.filter(|(_, line)| !line.trim().is_empty()))
            .map(|(number, line)| line.parse().with_context(|| format!("line {number}")))
            .collect::<Result<_>>()
    };
    read().map(Settings).map_err(|error| format!("{error:#}"))
}

fn earlier_report(path: &Path) -> Result<Report> {
    serde_json::from_str(&read_text(path)?).context("it is not a report of `limen audit --json`")
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.serve {
        // SAFETY: no other thread has been started.
        return unsafe { limen_audit::serve() }.map(|()| ExitCode::SUCCESS);
    }
    let earlier = match args.compare.as_deref().map(earlier_report).transpose() {
        Ok(earlier) => earlier,
        Err(error) => {
            let cause = escaped(format!("{error:#}").as_bytes());
            eprintln!("limen audit: cannot use the file of --compare: {cause}");
            return Ok(ExitCode::from(2));
        }
    };
    let set: Vec<_> = args.set.into_iter().flat_map(|set| set.0).collect();
    let input = |file| Input {
        file,
        set: set.clone(),
    };
    let inputs: Vec<_> = args.objects.into_iter().map(input).collect();
    let options = Options {
        caps: args.caps,
        timeout: args.timeout,
        jobs: args.jobs.into(),
        code: args.listing,
        skip: args.skip,
        types: args.types,
    };
    let defences = if args.classic {
        Defences::Classic
    } else {
        Defences::VeriFence
    };
    let progress = |file: &Path| {
        if io::stderr().is_terminal() {
            eprintln!("auditing {}", escaped(file.as_os_str().as_bytes()));
        }
    };
    let limen = std::env::current_exe()?;
    let report = limen_audit::audit(&limen, &inputs, &options, &[defences], &progress)?.remove(0);
    let changes = earlier.map(|earlier| limen_audit::compare(&earlier, &report));

    let text = if args.json {
        let mut json = serde_json::to_value(&report)?;
        if let Some(changes) = &changes {
            json["changes"] = serde_json::to_value(changes)?;
        }
        format!("{json}\n")
    } else {
        text::render(&report, changes.as_deref(), args.brief)
    };
    io::stdout()
        .write_all(text.as_bytes())
        .context("cannot write the report")?;

    if let Some(fault) = report.fault {
        bail!(fault);
    }
    let worst = report.objects.iter().map(|object| object.verdict()).max();
    let failed = match changes {
        // A refusal that the earlier report has too is known. What was not checked never passes.
        Some(changes) => worst == Some(Verdict::Error) || changes.iter().any(|c| c.regression),
        None => worst != Some(Verdict::Ok),
    };
    Ok(u8::from(failed).into())
}
