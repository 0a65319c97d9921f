//! What `limen run` does for the SGX back ends.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use limen_host::Sandbox;
use limen_policy::{EnclaveRun, Grants, Manifest, Size, quoted};
use limen_sgx::{Cpu, Entry, IMAGE, InjectedFault, Key, Layout, Options, Signed, Terms, View};

/// The longest that Linux has.
const CLOCK_TICK: Duration = Duration::from_millis(10);

const FAULTS: [(&str, InjectedFault); 11] = [
    ("dirty-state", InjectedFault::DirtyState),
    ("storm", InjectedFault::Storm),
    ("forged-fault", InjectedFault::ForgedFault),
    ("late-entry", InjectedFault::LateEntry),
    ("region-inside", InjectedFault::RegionInside),
    ("clock-back", InjectedFault::ClockBack),
    ("stolen-pages", InjectedFault::StolenPages),
    ("false-reply", InjectedFault::FalseReply),
    ("shared-tcs", InjectedFault::SharedTcs),
    ("old-microcode", InjectedFault::OldMicrocode),
    ("two-users", InjectedFault::TwoUsers),
];

#[derive(clap::Args)]
#[group(id = "enclave")]
pub struct Args {
    /// With SGX: all the memory that the program has, a power of two [default: 1G]
    #[arg(long, value_name = "SIZE")]
    enclave_size: Option<Size>,
    /// With SGX: leave the enclave for each call. This is slow, and for comparison only
    #[arg(long)]
    exit_per_call: bool,
    /// With SGX: where an enclave that has an owner waits for `limen attest`
    #[arg(long, value_name = "ADDR:PORT")]
    attest: Option<limen_policy::Endpoint>,
    /// With SGX: run only a signed enclave that has this measurement
    #[arg(long, value_name = "HEX", value_parser = crate::attest::hash)]
    mrenclave: Option<[u8; 32]>,
    /// With SGX: run only an enclave of this signer
    #[arg(long, value_name = "HEX", value_parser = crate::attest::hash)]
    mrsigner: Option<[u8; 32]>,
    /// For tests: have the enclave's host misbehave
    #[arg(long, hide = true, value_parser = fault)]
    inject_fault: Option<InjectedFault>,
}

fn fault(name: &str) -> Result<InjectedFault, &'static str> {
    let found = FAULTS.iter().find(|it| it.0 == name);
    found.map(|it| it.1).ok_or("no such fault")
}

impl Args {
    /// What `--learn` needs to know of a run that is about to start.
    pub fn learning(&self, sandbox: &Sandbox) -> Result<EnclaveRun> {
        let (name, search) = (
            &sandbox.command[0],
            sandbox.environment.get(OsStr::new("PATH")),
        );
        // A file's times come from a clock that lags by up to a tick. After this wait, all that
        // the run changes is newer than `start`, and all else is older.
        let start = SystemTime::now();
        thread::sleep(CLOCK_TICK);
        Ok(EnclaveRun {
            // If there is none, the run says so and nothing is written.
            program: limen_host::find_program(name, search.map(AsRef::as_ref), None)
                .unwrap_or_default(),
            arguments: sandbox.command[1..].into(),
            directory: env::current_dir().context("cannot find the working directory")?,
            size: self.enclave_size.map(|it| it.0),
            start,
        })
    }

    /// Whether any is given.
    pub fn any(&self) -> bool {
        self.enclave_size.is_some()
            || self.attest.is_some()
            || self.mrenclave.or(self.mrsigner).is_some()
            || self.exit_per_call
            || self.inject_fault.is_some()
    }
}

/// The enclave would ignore what was not signed. So say that, instead of running something else.
fn check_agreement(
    args: &Args,
    signed: &Signed,
    given: &Manifest,
    sandbox: &mut Sandbox,
) -> Result<()> {
    let (enclave, variables) = (&signed.manifest.enclave, &signed.manifest.environment);
    let program = enclave.program.as_deref().unwrap_or(Path::new(""));
    let (typed, arguments) = (Path::new(&sandbox.command[0]), &sandbox.command[1..]);
    let is_same = |real| program.canonicalize().is_ok_and(|it| it == real);
    ensure!(
        program.file_name() == Some(typed.as_os_str())
            || typed == program
            || typed.canonicalize().is_ok_and(is_same),
        "the signed program is {}, not {}",
        quoted(program),
        quoted(typed)
    );
    ensure!(
        arguments.is_empty()
            || enclave.takes_any_arguments
            || arguments
                .iter()
                .eq(enclave.arguments.iter().map(OsStr::new)),
        "the arguments are not the signed ones (enclave.arguments); give none, or the same"
    );
    for (name, value) in &given.environment {
        let is_signed = variables
            .get(name)
            .is_some_and(|it| it.is_none() || it == value);
        ensure!(
            is_signed,
            "the signed manifest does not let --env choose {}",
            quoted(name)
        );
    }
    ensure!(
        args.enclave_size.is_none(),
        "a signed enclave's size is its manifest's enclave.size"
    );
    ensure!(
        !sandbox.trace || signed.terms.is_debug(),
        "--trace needs \"debug\" in enclave.insecure"
    );
    sandbox.command[0] = program.into();
    Ok(())
}

/// A flag's grant would give a signed enclave nothing.
fn check_grants(signed: &Manifest, given: &Manifest) -> Result<()> {
    let real = |path: &PathBuf| path.canonicalize().unwrap_or_else(|_| path.clone());
    let writable = [&signed.rw[..], &signed.overlay].concat();
    let readable = [&writable[..], &signed.ro, &signed.enclave.pin].concat();
    for (key, paths, allowed) in [
        ("ro", &given.ro, &readable),
        ("rw", &given.rw, &writable),
        ("overlay", &given.overlay, &signed.overlay),
    ] {
        for path in paths {
            ensure!(
                allowed.iter().any(|it| real(path).starts_with(real(it))),
                "a signed enclave has only its manifest's files, so --{key} cannot give it {}; add that to paths.{key} and sign again",
                quoted(path)
            );
        }
    }
    Ok(())
}

/// Lets the library OS reach what is pinned or encrypted, in as few grants as that takes.
fn grant_view(view: &View, grants: &mut Grants) -> Result<()> {
    // A path sorts after the folders above it.
    let mut last_granted = None;
    for (path, entry) in &view.entries {
        let is_covered = last_granted.is_some_and(|it| path.starts_with(it));
        match entry {
            Entry::Encrypted => {
                limen_sgx::prepare_folder(path)?;
                grants.write.push(path.clone());
            }
            _ if is_covered => {}
            Entry::ReadOnly | Entry::ReadWrite => last_granted = Some(path),
            Entry::Folder | Entry::File(_) if path.exists() => {
                grants.read.push(path.clone());
                last_granted = Some(path);
            }
            _ => {}
        }
    }
    Ok(())
}

/// Anything but a signed enclave would store an encrypted folder's files in the clear.
pub fn check_encryption(manifest: &Manifest, is_enclave: bool, is_learning: bool) -> Result<()> {
    let why = match manifest.enclave.program {
        _ if manifest.enclave.encrypted.is_empty() => return Ok(()),
        _ if is_learning => {
            "--learn runs none; learn with test data under paths.rw, and then move the folder there"
        }
        _ if !is_enclave => "that needs --backend sgx or sgx-emu",
        None => "that needs enclave.program and `limen sign`",
        Some(_) => return Ok(()),
    };
    Err(anyhow!(
        "only a signed enclave can use enclave.encrypted, and {why}"
    ))
}

/// Makes the run an enclave's, and gives a line for each thing that weakens it.
pub fn enclose(
    args: &Args,
    cpu: Cpu,
    manifest: &Manifest,
    file: Option<&Path>,
    sandbox: &mut Sandbox,
) -> Result<Vec<String>> {
    if cpu == Cpu::Real {
        limen_sgx::open_device().map_err(|why| {
            let process = match manifest.enclave.encrypted[..] {
                [] => ", and --backend process needs none",
                _ => "",
            };
            anyhow!("{why}. --backend sgx-emu runs the same enclave under an emulator{process}")
        })?;
    }
    let (terms, layout, signature) = match file.filter(|_| manifest.enclave.program.is_some()) {
        Some(file) => {
            let signed = Signed::load(file)?;
            limen_sgx::require_measurement(&signed.signature, args.mrenclave)?;
            for signer in [args.mrsigner, manifest.enclave.mrsigner] {
                limen_sgx::require_signer(&signed.signature, signer)?;
            }
            check_agreement(args, &signed, manifest, sandbox)?;
            check_grants(&signed.manifest, manifest)?;
            grant_view(&signed.view, &mut sandbox.grants)?;
            (signed.terms, signed.layout, signed.signature)
        }
        None => {
            ensure!(
                (args
                    .mrenclave
                    .or(args.mrsigner)
                    .or(manifest.enclave.mrsigner))
                .is_none(),
                "a signer or a measurement is required, but no manifest with an enclave.program was signed"
            );
            let size = args.enclave_size.map(|it| it.0).or(manifest.enclave.size);
            let most = manifest.enclave.vprocs.map_or(usize::MAX, |it| it as usize);
            let terms = Terms::debug(size, sandbox.vprocs.min(most))?;
            let layout = Layout::new(IMAGE, &terms)?;
            let signature = limen_sgx::sign(&layout, &Key::Throwaway)?;
            (terms, layout, signature)
        }
    };
    sandbox.vprocs = sandbox.vprocs.min(terms.threads());
    let options = Options {
        cpu,
        exit_per_call: args.exit_per_call,
        inject_fault: args.inject_fault.unwrap_or_default(),
    };
    let listener = crate::attest::listen(args.attest.as_ref(), &manifest.enclave)?;
    limen_sgx::load(&layout, &signature, options, listener, sandbox)?;
    let emulator =
        (cpu == Cpu::Emulated).then(|| "the emulator keeps no secret from the host".into());
    Ok(emulator.into_iter().chain(terms.weaknesses()).collect())
}
