//! Requests to the host's attestation service. Nothing secret goes in, and nothing that comes out is believed.

use alloc::string::String;
use alloc::vec::Vec;

use limen_protocol::bytes::Bytes;
use limen_protocol::enclave::Exit;
use limen_protocol::service::{Ask, DONE, MAILBOX};
use sgx_isa::Targetinfo;

use super::entry::leave;
use super::{host, keys};
use crate::lock::Held;

/// Where a quote repeats its report.
const QUOTE_HEADER: usize = 48;

/// Gives the answer, or the host's reason for having none.
pub fn ask(what: Ask, bytes: &[u8]) -> Result<Vec<u8>, String> {
    // There is one mailbox.
    let _held = Held::prove();
    let (mailbox, request) = (Bytes::new(&host().mailbox), [&[what as u8], bytes].concat());
    if request.len() > MAILBOX {
        return Err("a message is too large".into());
    }
    mailbox.write(0, &request);
    let [len, _] = leave(Exit::Ask, [request.len() as u64]);
    let mut answer = alloc::vec![0; (len as usize).min(MAILBOX)];
    mailbox.read(0, &mut answer);
    match answer.split_first() {
        Some((&DONE, bytes)) => Ok(bytes.into()),
        Some((_, why)) => Err(String::from_utf8_lossy(why).into()),
        None => Err("the attestation service has ended".into()),
    }
}

/// A quote of this enclave that holds `data`. Only a verifier can tell whether it is genuine.
pub fn quote(data: &[u8; 64]) -> Result<Vec<u8>, String> {
    let target = Targetinfo::try_copy_from(&ask(Ask::Target, &[])?);
    let report = keys::report(
        &target.ok_or("the quoting enclave's name is malformed")?,
        data,
    );
    let quote = ask(Ask::Quote, report.as_ref())?;
    let is_ours = (quote.get(QUOTE_HEADER..)).is_some_and(|it| it.starts_with(report.mac_data()));
    is_ours
        .then_some(quote)
        .ok_or("the host has given a quote of another report".into())
}
