//! Whether a quote is genuine. The crate `dcap-qvl` checks the signatures, the dates, the
//! revocations and the quoting enclave's identity, and finds the platform's status.

use anyhow::{Context, Result, anyhow, bail, ensure};
use dcap_qvl::TcbStatus;
use dcap_qvl::quote::Quote;
use dcap_qvl::verify::QuoteVerifier;
use sgx_isa::AttributesFlags;

use crate::{Collateral, Weakness, test_root};

/// The largest quote. One with its three certificates has under 5,000 bytes.
pub const MAX_QUOTE: usize = 32 << 10;

/// What a genuine quote says. No [`Policy`](crate::Policy) has looked at it yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evidence {
    /// MRENCLAVE.
    pub measurement: [u8; 32],
    /// MRSIGNER.
    pub signer: [u8; 32],
    /// ISVPRODID.
    pub product: u16,
    /// ISVSVN.
    pub security_version: u16,
    /// What the enclave chose to say.
    pub report_data: [u8; 64],
    /// Intel's name for the platform's state.
    pub status: String,
    /// Intel's advisories that apply to the platform.
    pub advisories: Vec<String>,
    /// All that speaks against trusting it.
    pub weaknesses: Vec<Weakness>,
}

pub(crate) fn parse(quote: &[u8]) -> Result<Quote> {
    ensure!(
        quote.len() <= MAX_QUOTE,
        "the quote is larger than {MAX_QUOTE} bytes"
    );
    let parsed = Quote::parse(quote).map_err(|_| anyhow!("the quote is damaged or cut short"))?;
    ensure!(parsed.report.is_sgx(), "the quote is not an SGX enclave's");
    Ok(parsed)
}

/// Whether a quote claims to come from the emulator.
pub fn is_from_test_root(quote: &[u8]) -> Result<bool> {
    let chain = dcap_qvl::intel::extract_cert_chain(&parse(quote)?);
    let chain = chain.context("the quote has no certificates that can be read")?;
    Ok(chain
        .last()
        .is_some_and(|root| test_root::is_named_in(root)))
}

fn weaknesses_of(status: TcbStatus) -> Result<&'static [Weakness]> {
    use Weakness::{ConfigurationNeeded, HardeningNeeded, Outdated};
    Ok(match status {
        TcbStatus::UpToDate => &[],
        TcbStatus::SWHardeningNeeded => &[HardeningNeeded],
        TcbStatus::ConfigurationNeeded => &[ConfigurationNeeded],
        TcbStatus::ConfigurationAndSWHardeningNeeded => &[ConfigurationNeeded, HardeningNeeded],
        TcbStatus::OutOfDate => &[Outdated],
        TcbStatus::OutOfDateConfigurationNeeded => &[Outdated, ConfigurationNeeded],
        other => bail!("the platform's status is {other}"),
    })
}

/// Checks a quote at a time, in seconds since 1970. Its root is Intel's, or else the test root,
/// which is then among the weaknesses.
pub fn verify(quote: &[u8], collateral: &Collateral, time: u64) -> Result<Evidence> {
    let (verifier, mut weaknesses) = match is_from_test_root(quote)? {
        true => (
            QuoteVerifier::new(test_root::root()),
            vec![Weakness::TestRoot],
        ),
        false => (QuoteVerifier::new_prod(), Vec::new()),
    };
    let verified = verifier.allow_debug(true).verify(quote, collateral, time);
    let verified = verified.map_err(|error| {
        let why = format!("{error:#}");
        if why.to_ascii_lowercase().contains("expired") {
            return anyhow!("the quote's collateral or one of its certificates has expired: {why}");
        }
        anyhow!("the quote does not verify: {why}")
    })?;
    let report = verified.report.as_sgx().context("the quote is not SGX's")?;

    // Whoever signs an enclave chooses these, and the measurement does not cover them.
    let flags = u64::from_le_bytes(std::array::from_fn(|at| report.attributes[at]));
    let (debug, usual) = (
        AttributesFlags::DEBUG,
        AttributesFlags::INIT | AttributesFlags::MODE64BIT,
    );
    ensure!(
        flags & !debug.bits() == usual.bits(),
        "the enclave has attributes that Limen gives none: {flags:#x}"
    );
    weaknesses.extend((flags & debug.bits() != 0).then_some(Weakness::Debug));
    let status = verified.platform_status.merge(&verified.qe_status).status;
    weaknesses.extend(weaknesses_of(status)?);
    Ok(Evidence {
        measurement: report.mr_enclave,
        signer: report.mr_signer,
        product: report.isv_prod_id,
        security_version: report.isv_svn,
        report_data: report.report_data,
        status: verified.status,
        advisories: verified.advisory_ids,
        weaknesses,
    })
}
