//! `limen sign`: measure and sign the enclave that a manifest describes.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use limen_sgx::{Key, hex, mrsigner, sign_manifest};

#[derive(clap::Args)]
#[command(
    after_help = "It writes FILE.sig and FILE.pins, which `limen run --backend sgx --manifest FILE` reads.\n\n\
                  Example:\n  openssl genrsa -3 -out key.pem 3072\n  \
                  limen sign --manifest redis.toml --key key.pem"
)]
pub struct Args {
    /// A manifest whose [enclave] names the program
    #[arg(long, value_name = "FILE")]
    manifest: PathBuf,
    /// A private RSA key in PEM, with 3072 bits and exponent 3
    #[arg(long)]
    key: PathBuf,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (signed, weaknesses) = sign_manifest(&args.manifest, &Key::File(&args.key))?;
    let count = signed.view.count_pinned();
    eprintln!("limen sign: files pinned: {count}");
    for weakness in weaknesses {
        eprintln!("limen sign: insecure: {weakness}");
    }
    let [enclave, signer] =
        [signed.signature.enclavehash, mrsigner(&signed.signature)].map(|it| hex(&it));
    writeln!(io::stdout(), "MRENCLAVE {enclave}\nMRSIGNER  {signer}")
        .context("cannot print the measurement")?;
    Ok(ExitCode::SUCCESS)
}
