//! What the caller requires of the enclave that is about to be signed or started.

use anyhow::{Result, bail};
use sgx_isa::Sigstruct;

use crate::{Hash, hex, mrsigner};

fn check(what: &str, required: Option<Hash>, found: Hash) -> Result<()> {
    match required {
        Some(required) if required != found => {
            bail!(
                "the enclave's {what} is {}, but {} is required",
                hex(&found),
                hex(&required)
            )
        }
        _ => Ok(()),
    }
}

/// Refuses a signature that another key has made. It must have been verified.
pub fn require_signer(signature: &Sigstruct, required: Option<Hash>) -> Result<()> {
    check("MRSIGNER", required, mrsigner(signature))
}

/// Refuses a signature of another enclave. It must have been compared with the enclave's pages.
pub fn require_measurement(signature: &Sigstruct, required: Option<Hash>) -> Result<()> {
    check("MRENCLAVE", required, signature.enclavehash)
}
