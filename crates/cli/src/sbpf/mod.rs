//! `limen sbpf`: the administrator's side of blessing, and of named models.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use limen_sbpf::{Protections, signing};

mod model;

#[derive(clap::Args)]
#[command(after_help = "Example:
  limen sbpf keygen key.pem
  limen sbpf sign liblimen_sbpf_vm.so --key key.pem
  limen vm -- sh -c 'limen sbpf trust key.pem && ./program'")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a key and its certificate, in one new PEM file
    #[command(after_help = "Example:\n  limen sbpf keygen key.pem")]
    Keygen {
        /// The file to create
        key: PathBuf,
    },
    /// Write LIBRARY.sig
    #[command(after_help = "Example:\n  limen sbpf sign liblimen_sbpf_vm.so --key key.pem")]
    Sign {
        /// The VM library, liblimen_sbpf_vm.so
        library: PathBuf,
        /// A PEM file with a private key and its certificate
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
    /// As root, add a certificate to the running kernel's .sbpf keyring
    #[command(after_help = "Example:\n  limen vm -- limen sbpf trust key.pem")]
    Trust {
        /// A PEM or DER file. Of a key file, only the certificate is used
        certificate: PathBuf,
    },
    /// Create, list, save, load and remove the predictor's named models
    #[command(
        subcommand,
        after_help = "Example:\n  limen sbpf model create jit --mode 664"
    )]
    Model(model::Action),
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Keygen { key } => signing::generate_key(&key)?,
        Action::Sign { library, key } => drop(signing::sign(&library, &key)?),
        Action::Trust { certificate } => signing::trust(&certificate)?,
        Action::Model(action) => model::run(action)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// For `limen doctor`: regions, the protection key, execute-only code, and blessing.
pub fn findings() -> [Result<String, String>; 4] {
    let here = Protections::here().map_err(|error| error.to_string());
    let tried = |holds: fn(&Protections) -> bool, yes: &str, no: &str| match &here {
        Ok(protections) if holds(protections) => Ok(yes.into()),
        Ok(_) => Err(no.into()),
        Err(_) => Err("not tried, as there is no region".into()),
    };
    [
        here.clone()
            .map(|_| "the kernel verifies programs; a region has a random address".into()),
        tried(
            |here| here.region_keyed,
            "a region is closed outside the VM",
            "a region is open to the whole process",
        ),
        tried(
            |here| here.execute_only,
            "generated code cannot be read",
            "generated code is readable",
        ),
        limen_sbpf::blessing_support()
            .map(|()| "the kernel checks the VM library's signature".into())
            .map_err(|error| error.to_string()),
    ]
}
