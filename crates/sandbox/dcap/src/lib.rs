//! DCAP quotes, which tell a remote party what runs in an enclave. `docs/manual/attestation.md` describes them.
//!
//! On the enclave's host a [`QuotingEnclave`] turns the CPU's report into a quote. The remote party
//! checks that with [`verify`], against [`Collateral`] from Intel, and then applies its [`Policy`].

mod aesm;
mod collateral;
mod policy;
pub mod test_root;
mod verify;

use anyhow::Result;
use sgx_isa::{Report, Targetinfo};

pub use aesm::{Aesm, quote_in_response};
pub use collateral::{Collateral, fetch_collateral, parse_collateral};
pub use policy::{Policy, Weakness};
pub use verify::{Evidence, MAX_QUOTE, is_from_test_root, verify};

/// The enclave that signs other enclaves' reports.
pub trait QuotingEnclave: Send {
    /// What a report for it must be addressed to.
    fn target(&mut self) -> Result<Targetinfo>;
    /// Checks a report, and signs it.
    fn quote(&mut self, report: &Report) -> Result<Vec<u8>>;
}
