//! `limen doctor`: what this machine offers, and how to get the rest.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use limen_anycall::Engine;
use serde_json::json;

use crate::report::escaped;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  limen vm -- limen doctor")]
pub struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

struct Check {
    part: &'static str,
    name: &'static str,
    /// What was found, or what is missing.
    finding: Result<String, String>,
    /// What it means to go without, and how to get it.
    advice: &'static str,
}

fn found(path: Result<PathBuf>) -> Result<String, String> {
    path.map(|path| path.display().to_string())
        .map_err(|error| format!("{error:#}"))
}

/// The sandbox's direct calls need a table at 64 KiB.
fn lowest_address() -> Result<String, String> {
    let text = std::fs::read_to_string("/proc/sys/vm/mmap_min_addr")
        .map_err(|error| format!("cannot read vm.mmap_min_addr: {error}"))?;
    let detail = format!("vm.mmap_min_addr is {}", text.trim());
    match text.trim().parse::<u64>() {
        Ok(..=0x1_0000) => Ok(detail),
        _ => Err(detail),
    }
}

fn checks() -> Vec<Check> {
    let [routine, _] = limen_anycall::built_in_routines();
    let (engine, why) = routine.engine();
    let kvm = limen_vm::kvm_usable();
    let [region, key, execute_only, blessing] = crate::sbpf::findings();
    let check = |part, name, finding, advice| Check {
        part,
        name,
        finding,
        advice,
    };
    vec![
        check(
            "anycall",
            "kernel-engine",
            if engine == Engine::Kernel {
                Ok(why)
            } else {
                Err(why)
            },
            "Routines run as their native twins. To try the kernel engine: limen vm -- COMMAND",
        ),
        check(
            "anycall",
            "preloaded",
            crate::load::finding().map_err(|error| format!("{error:#}")),
            "Only a long job with CAP_BPF gets the kernel engine. On the Limen kernel, ask an administrator to \
             run `limen load`, or `systemctl enable --now limen-load` to have that done at each boot.",
        ),
        check(
            "anycall",
            "uring-engine",
            limen_anycall::uring_support()
                .map(|()| "io_uring is allowed".into())
                .map_err(|error| error.to_string()),
            "Without the kernel engine, find and the vector calls use plain calls. io_uring takes Linux 6.1, \
             no seccomp filter, and the sysctl kernel.io_uring_disabled at 0.",
        ),
        check(
            "anycall",
            "compiler",
            found(limen_cc::find_clang()),
            "`limen cc` cannot build routines. On Debian: apt install clang-19",
        ),
        check(
            "libos",
            "landlock",
            limen_host::landlock_abi()
                .map(|abi| format!("version {abi}"))
                .map_err(|error| error.to_string()),
            "`limen run` refuses to start, as it could not enforce its policy.",
        ),
        check(
            "libos",
            "memory-files",
            limen_host::executable_file()
                .map(|_| "they can be executed".into())
                .map_err(|error| error.to_string()),
            "`limen run` cannot start. As root, set vm.memfd_noexec to 0 or 1.",
        ),
        check(
            "libos",
            "low-memory",
            lowest_address(),
            "Only `limen run --delegate-all` can start. As root, set vm.mmap_min_addr to 65536.",
        ),
        check(
            "libos",
            "sgx",
            limen_sgx::open_device()
                .map(|_| {
                    format!(
                        "{}; but --backend sgx has never run on hardware",
                        limen_sgx::DEVICE
                    )
                })
                .map_err(|error| error.to_string()),
            "--backend sgx, which has never run on hardware, cannot start. --backend sgx-emu runs the same \
             enclave, but the emulator keeps no secret from the host.",
        ),
        check(
            "libos",
            "sgx-emu",
            Ok("built in; the emulator keeps no secret from the host".into()),
            "",
        ),
        check(
            "sbpf",
            "region",
            region,
            "There is no ring and no predictor. They take CAP_BPF and Linux 5.19.",
        ),
        check(
            "sbpf",
            "protection-key",
            key,
            "Only its random address keeps stray accesses from a region. Keys take a CPU with pku.",
        ),
        check(
            "sbpf",
            "execute-only",
            execute_only,
            "Generated code can be read, though not written. This too takes a CPU with pku.",
        ),
        check(
            "sbpf",
            "blessing",
            blessing,
            "The VM's signature goes unchecked, and there are no slots. To try them: limen vm -- COMMAND",
        ),
        check(
            "audit",
            "verifence",
            limen_audit::support().map_err(|error| format!("{error:#}")),
            "Privileged programs get no Spectre defences here, and others may be refused for them. \
             `limen audit` starts a guest where the kernel lacks VeriFence.",
        ),
        check(
            "fetches",
            "safefetch",
            match limen_safefetch::mode() {
                Ok(mode) if mode == "off" => Err("booted with safefetch=off".into()),
                mode => mode.map_err(|error| format!("{error:#}")),
            },
            "Double fetches are neither stopped nor shown. To try it: limen vm -- limen fetches -- COMMAND",
        ),
        check(
            "vm",
            "qemu",
            found(limen_vm::find_qemu()),
            "`limen vm` cannot start. On Debian: apt install qemu-system-x86",
        ),
        check(
            "vm",
            "kernel",
            found(limen_vm::find_kernel(false)),
            "`limen vm` needs --kernel. To build one: limen kernel build",
        ),
        check(
            "vm",
            "debug-kernel",
            found(limen_vm::find_kernel(true)),
            "Only `limen vm --debug` needs it. To build it: limen kernel build --debug",
        ),
        check(
            "vm",
            "kvm",
            if kvm {
                Ok("/dev/kvm".into())
            } else {
                Err("the CPU shows no vmx or svm, or /dev/kvm cannot be opened".into())
            },
            "Guests are emulated, so they are slow and their time says nothing about hardware. \
             Turn on virtualization, and join the group kvm.",
        ),
    ]
}

/// Heads each part with the administrator's switch for it, where the kernel has one.
fn with_switches(mut checks: Vec<Check>) -> Vec<Check> {
    for (part, sysctl) in [
        ("anycall", "bpf_anycall_disabled"),
        ("sbpf", "sbpf_disabled"),
    ] {
        let Ok(value) = std::fs::read_to_string(format!("/proc/sys/kernel/{sysctl}")) else {
            continue;
        };
        let detail = format!("kernel.{sysctl} is {}", value.trim());
        let switch = Check {
            part,
            name: "switched-on",
            finding: match value.trim() {
                "0" => Ok(detail),
                _ => Err(detail),
            },
            advice: "The Limen kernel's part of this is off. As root, set that sysctl to 0.",
        };
        let first = checks.iter().position(|check| check.part == part);
        checks.insert(first.unwrap_or(0), switch);
    }
    checks
}

/// Whatever is missing, the examination itself succeeds.
pub fn run(args: Args) -> Result<ExitCode> {
    let release =
        std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_else(|_| "unknown".into());
    let (release, checks) = (release.trim(), with_switches(checks()));
    let mut text = String::new();
    if args.json {
        let checks = checks.iter().map(|Check { part, name, finding, advice }| {
            let (Ok(detail) | Err(detail)) = finding;
            json!({ "part": part, "name": name, "ok": finding.is_ok(), "detail": detail, "advice": finding.is_err().then_some(advice) })
        });
        writeln!(
            text,
            "{}",
            json!({ "kernel": release, "checks": checks.collect::<Vec<_>>() })
        )?;
    } else {
        writeln!(text, "Linux {}", escaped(release.as_bytes()))?;
        for Check {
            part,
            name,
            finding,
            advice,
        } in &checks
        {
            let (Ok(detail) | Err(detail)) = finding;
            let mark = if finding.is_ok() { "yes" } else { "no" };
            writeln!(
                text,
                "{part:<8} {name:<14} {mark:<4} {}",
                escaped(detail.as_bytes())
            )?;
            if finding.is_err() {
                writeln!(text, "{:29}{advice}", "")?;
            }
        }
    }
    io::stdout()
        .write_all(text.as_bytes())
        .context("cannot write the findings")?;
    Ok(ExitCode::SUCCESS)
}
