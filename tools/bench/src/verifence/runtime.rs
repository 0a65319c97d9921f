//! The paper's section 8.2: what a request to memcached costs under Debian's tracer, sampling
//! profiler and packet filter. One connection makes one request at a time.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::process::Command;
use std::ptr;

use anyhow::{Context, Result, ensure};
use libbpf_sys::{self as sys, perf_event_attr};
use limen_audit::Loaded;

use super::own::VARIANTS;
use crate::clock::{self, Clock};
use crate::libos::find_server;
use crate::report::{paired, turns};
use crate::{Report, barriers, perf, server};

const REQUESTS: u32 = 2000;
/// The highest rate in the paper.
const SAMPLES_A_SECOND: u64 = 1999;
const LOOPBACK_INDEX: i32 = 1;

#[derive(Clone, Copy)]
enum Hook {
    Tracepoint(&'static str),
    Clock,
    Loopback,
}

struct Tool {
    name: &'static str,
    file: &'static str,
    programs: &'static [(&'static str, Hook)],
}

const TOOLS: [Tool; 3] = [
    Tool {
        name: "memcached-tracer",
        file: "libbpf-tools/syscount-libbpf",
        programs: &[
            ("sys_enter", Hook::Tracepoint("raw_syscalls/sys_enter")),
            ("sys_exit", Hook::Tracepoint("raw_syscalls/sys_exit")),
        ],
    },
    Tool {
        name: "memcached-profiler",
        file: "libbpf-tools/profile-libbpf",
        programs: &[("do_perf_event", Hook::Clock)],
    },
    Tool {
        name: "memcached-filter",
        file: "xdp-tools/xdpfilt_alw_all.o",
        programs: &[("xdpfilt_alw_all", Hook::Loopback)],
    },
];

/// The program stays attached while the result lives.
fn link(program: BorrowedFd, target: i32, kind: sys::bpf_attach_type) -> Result<OwnedFd> {
    // SAFETY: it takes numbers, and options that may be NULL.
    let fd = unsafe { sys::bpf_link_create(program.as_raw_fd(), target, kind, ptr::null()) };
    ensure!(fd >= 0, io::Error::from_raw_os_error(-fd));
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn attach(program: BorrowedFd, hook: Hook) -> Result<Vec<OwnedFd>> {
    let to_event = |event, cpu| {
        let event: File = perf::open(event, cpu)?;
        link(program, event.as_fd().as_raw_fd(), sys::BPF_PERF_EVENT)
    };
    let mut event = perf_event_attr::default();
    match hook {
        Hook::Loopback => Ok(vec![link(program, LOOPBACK_INDEX, sys::BPF_XDP)?]),
        // A tracepoint's programs run on every CPU.
        Hook::Tracepoint(name) => {
            let id = fs::read_to_string(format!("/sys/kernel/tracing/events/{name}/id"))?;
            (event.type_, event.config) = (sys::PERF_TYPE_TRACEPOINT, id.trim().parse()?);
            Ok(vec![to_event(event, 0)?])
        }
        Hook::Clock => {
            event.type_ = sys::PERF_TYPE_SOFTWARE;
            event.config = sys::PERF_COUNT_SW_CPU_CLOCK.into();
            event.__bindgen_anon_1.sample_period = 1_000_000_000 / SAMPLES_A_SECOND;
            let cpus = 0..std::thread::available_parallelism()?.get();
            cpus.map(|cpu| to_event(event, cpu)).collect()
        }
    }
}

struct Client(BufReader<TcpStream>);

impl Client {
    fn exchange(&mut self, request: &str, expected: &str) -> Result<()> {
        let mut reply = [0; 64];
        let reply = &mut reply[..expected.len()];
        self.0.get_mut().write_all(request.as_bytes())?;
        self.0.read_exact(reply)?;
        ensure!(reply == expected.as_bytes(), "memcached gave a wrong reply");
        Ok(())
    }

    /// One write for ten reads, as the paper's load generator makes them.
    fn load(&mut self) -> Result<()> {
        (0..REQUESTS).try_for_each(|request| match request % 11 {
            0 => self.exchange("set key 0 0 3\r\nxxx\r\n", "STORED\r\n"),
            _ => self.exchange("get key\r\n", "VALUE key 0 3\r\nxxx\r\nEND\r\n"),
        })
    }

    fn cost(&mut self) -> Result<f64> {
        Ok(clock::time(|| self.load())? / f64::from(REQUESTS))
    }
}

impl Tool {
    fn attach(&self, object: &Loaded) -> Result<Vec<Vec<OwnedFd>>> {
        let each = self.programs.iter().map(|&(name, hook)| {
            attach(object.program(name)?, hook).with_context(|| format!("cannot attach {name}"))
        });
        each.collect()
    }

    fn barriers(&self, object: &Loaded, client: &mut Client) -> Result<f64> {
        let _links = self.attach(object)?;
        let programs = self.programs.iter().map(|(name, _)| object.program(name));
        let programs = programs.collect::<Result<Vec<_>>>()?;
        barriers::executed(&programs, || client.load().map(|()| REQUESTS.into()))
    }

    fn measure(&self, folder: &Path, client: &mut Client, report: &mut Report) -> Result<()> {
        let clock = Clock::here()?;
        let file = fs::read(folder.join(self.file))?;
        let bytes = limen_audit::embedded(&file)?[0].1;
        let mut variants = vec![("none", None)];
        for (variant, defences) in VARIANTS {
            match Loaded::new(bytes, defences)? {
                Ok(object) => variants.push((variant, Some(object))),
                Err(why) => report.note(&format!("{variant} refuses {}", self.file), why),
            }
        }

        let mut costs = vec![Vec::new(); variants.len()];
        for index in turns(clock.rounds(), variants.len()) {
            let object = variants[index].1.as_ref();
            let _links = object.map(|object| self.attach(object)).transpose()?;
            costs[index].push(client.cost()?);
        }
        let unit = format!("{} a request", clock.unit());
        for ((variant, _), cost) in variants.iter().zip(&costs) {
            report.add(self.name, variant, &unit, cost);
        }
        for ((variant, _), cost) in variants.iter().zip(&costs).skip(2) {
            let added = paired(cost, &costs[1], |defended, plain| defended - plain);
            report.add(self.name, &format!("{variant}-undefended"), &unit, &added);
        }
        // On hardware the time has the barriers already.
        for (variant, object) in &variants {
            if let (Some(object), Clock::Instructions) = (object, clock) {
                let count = self.barriers(object, client)?;
                let name = format!("{}-barriers", self.name);
                report.add(&name, variant, "barriers executed a request", &[count]);
            }
        }
        Ok(())
    }
}

/// Measures this kernel, which must be a guest's. `folder` has the corpus.
pub fn run(folder: &Path) -> Result<Report> {
    let address = server::free_address()?;
    let mut command = Command::new(find_server("memcached")?);
    command.args(["-t", "3", "-u", "root", "-l", "127.0.0.1", "-p"]);
    let (_server, stream) = server::start(command.arg(address.port().to_string()), address)?;
    let mut client = Client(stream);
    client.load()?;
    let mut report = Report::default();
    for tool in &TOOLS {
        (tool.measure(folder, &mut client, &mut report)).context(tool.file)?;
    }
    report.note_machine();
    Ok(report)
}
