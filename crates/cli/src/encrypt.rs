//! `limen encrypt` and `limen decrypt`: an enclave's encrypted folder, on its owner's machine.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use limen_sgx::read_key;

#[derive(clap::Args)]
#[command(
    after_help = "An enclave whose manifest has TO in enclave.encrypted gets the key from `limen attest`.\n\n\
                  Example:\n  openssl rand -hex 32 >owner.key\n  \
                  limen encrypt --key owner.key plain data"
)]
pub struct Encrypt {
    /// The owner's key: 64 hexadecimal digits, or 32 bytes
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// A folder, or one file
    from: PathBuf,
    /// The encrypted folder to make. It is missing or empty
    to: PathBuf,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  limen decrypt --key owner.key data plain")]
pub struct Decrypt {
    /// The key that it was encrypted with
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// An encrypted folder
    from: PathBuf,
    /// The plain folder to make. It is missing or empty
    to: PathBuf,
}

pub fn encrypt(args: &Encrypt) -> Result<ExitCode> {
    limen_sgx::encrypt(read_key(&args.key)?, &args.from, &args.to)?;
    Ok(ExitCode::SUCCESS)
}

pub fn decrypt(args: &Decrypt) -> Result<ExitCode> {
    if limen_sgx::decrypt(read_key(&args.key)?, &args.from, &args.to)? {
        eprintln!(
            "limen decrypt: the last changes were not synced and are incomplete, so the copy is as of the last sync"
        );
    }
    Ok(ExitCode::SUCCESS)
}
