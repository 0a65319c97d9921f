//! What a quote is checked against: Intel's lists of revoked certificates, of platforms' security
//! levels and of quoting enclaves. Intel signs each, so it does not matter who passes them on.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use dcap_qvl::intel::{quote_ca, quote_fmspc};
use serde_json::value::RawValue;

use crate::verify::parse;

/// All that [`verify`](crate::verify) needs beside the quote.
pub type Collateral = dcap_qvl::QuoteCollateralV3;

/// Intel's own service has no `rootcacrl`. Its root's certificate names this address instead.
const INTEL_SERVICE: &str = "https://api.trustedservices.intel.com";
const INTEL_ROOT_CRL: &str = "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der";
const API: &str = "/sgx/certification/v4";

/// Reads collateral that was saved as JSON.
pub fn parse_collateral(json: &[u8]) -> Result<Collateral> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    Ok(serde_json::from_slice(json)?)
}

struct Response {
    /// By their names in lower case.
    headers: BTreeMap<String, Vec<String>>,
    body: Vec<u8>,
}

fn get(url: &str) -> Result<Response> {
    let output = Command::new("curl")
        .args(["--silent", "--show-error", "--fail", "--globoff"])
        .args([
            "--proto",
            "=http,https",
            "--max-time",
            "20",
            "--max-filesize",
            "4M",
        ])
        .args(["--write-out", "%{stderr}%{header_json}", "--url", url])
        .stdin(Stdio::null())
        .output()
        .context("cannot run curl; on Debian: apt install curl")?;
    let said = String::from_utf8_lossy(&output.stderr);
    let why = said.lines().next().unwrap_or_default();
    ensure!(output.status.success(), "cannot fetch {url}: {why}");
    Ok(Response {
        headers: serde_json::from_str(&said).context("this takes curl 7.83 or later")?,
        body: output.stdout,
    })
}

impl Response {
    /// The certificates of whoever signed the body.
    fn issuers(&self, header: &str) -> Result<String> {
        let value = self.headers.get(header).and_then(|values| values.first());
        let value = value.with_context(|| format!("an answer lacks the header {header}"))?;
        Ok(percent_encoding::percent_decode_str(value)
            .decode_utf8()?
            .into())
    }

    /// A field's text exactly as it was signed, and the signature.
    fn signed(&self, name: &str) -> Result<(String, Vec<u8>)> {
        let read = || {
            let fields: BTreeMap<&str, &RawValue> = serde_json::from_slice(&self.body).ok()?;
            let signature: &str = serde_json::from_str(fields.get("signature")?.get()).ok()?;
            Some((fields.get(name)?.get().into(), hex::decode(signature).ok()?))
        };
        read().with_context(|| format!("an answer holds no signed {name}"))
    }
}

/// Fetches a quote's collateral from Intel's certification service, or from a cache of it (PCCS).
pub fn fetch_collateral(service: &str, quote: &[u8]) -> Result<Collateral> {
    let service = service.trim().trim_end_matches('/').trim_end_matches(API);
    let quote = parse(quote)?;
    let (issuer, family) = (
        quote_ca(&quote)?.as_id_str(),
        hex::encode_upper(quote_fmspc(&quote)?),
    );
    let revoked = get(&format!("{service}{API}/pckcrl?ca={issuer}&encoding=der"))?;
    let levels = get(&format!("{service}{API}/tcb?fmspc={family}"))?;
    let identity = get(&format!("{service}{API}/qe/identity"))?;
    let root_ca_crl = if service == INTEL_SERVICE {
        get(INTEL_ROOT_CRL)?.body
    } else {
        let digits = get(&format!("{service}{API}/rootcacrl"))?.body;
        let list = hex::decode(digits.trim_ascii()).ok();
        list.context("the root's list of revocations is not hexadecimal")?
    };
    let (tcb_info, tcb_info_signature) = levels.signed("tcbInfo")?;
    let (qe_identity, qe_identity_signature) = identity.signed("enclaveIdentity")?;
    Ok(Collateral {
        pck_crl_issuer_chain: revoked.issuers("sgx-pck-crl-issuer-chain")?,
        root_ca_crl,
        pck_crl: revoked.body,
        tcb_info_issuer_chain: levels.issuers("tcb-info-issuer-chain")?,
        tcb_info,
        tcb_info_signature,
        qe_identity_issuer_chain: identity.issuers("sgx-enclave-identity-issuer-chain")?,
        qe_identity,
        qe_identity_signature,
        pck_certificate_chain: None,
    })
}
