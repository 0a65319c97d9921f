//! What `limen run` does for the SGX back ends.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use limen_host::Sandbox;
use limen_policy::{Manifest, Size, quoted};
use limen_sgx::{Cpu, IMAGE, InjectedFault, Key, Layout, Options, Signed, Terms};

const FAULTS: [(&str, InjectedFault); 10] = [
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

/// Lets the program read what is pinned, in as few grants as that takes.
fn grant_pins(signed: &Signed, sandbox: &mut Sandbox) {
    let grants = &mut sandbox.grants;
    for path in signed.pins.keys().filter(|path| path.exists()) {
        if !grants
            .read
            .iter()
            .chain(&grants.write)
            .any(|it| path.starts_with(it))
        {
            grants.read.push(path.clone());
        }
    }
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
            anyhow!("{why}. --backend sgx-emu runs the same enclave under an emulator, and --backend process needs none")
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
            grant_pins(&signed, sandbox);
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
