//! The owner's side of the exchange with an enclave, on the owner's own machine.

use std::collections::BTreeMap;
use std::net::TcpStream;

use anyhow::{Context, Result, anyhow, bail, ensure};
use limen_attest::exchange::{Greeting, Offer, Secrets};
use limen_dcap::{Evidence, Policy};
use limen_policy::say::escaped;
use limen_protocol::service::{DONE, FAILED};

use crate::service::{PATIENCE, read_message, write_message};

/// The most bytes of an enclave's or its host's words that are shown.
const MAX_SHOWN: usize = 1000;

pub(crate) fn entropy(bytes: &mut [u8]) {
    // SAFETY: it writes at most that many bytes.
    let status = unsafe { libc::getentropy(bytes.as_mut_ptr().cast(), bytes.len()) };
    assert_eq!(status, 0, "Linux has getrandom");
}

fn shown(words: &[u8]) -> String {
    escaped(&words[..words.len().min(MAX_SHOWN)])
}

/// Splits the answer to a greeting into the quote and the offer.
pub fn split_answer(answer: &[u8]) -> Result<(&[u8], &[u8])> {
    let parts = match answer {
        [DONE, low, high, rest @ ..] => {
            rest.split_at_checked(u16::from_le_bytes([*low, *high]).into())
        }
        [FAILED, why @ ..] => bail!("the enclave's host says: {}", shown(why)),
        _ => None,
    };
    parts.context("the answer is not an enclave's")
}

/// A connection to something that claims to be an enclave.
pub struct Claimant {
    stream: TcpStream,
    key: [u8; 32],
    quote: Vec<u8>,
    offer: Offer,
}

fn converse(stream: &TcpStream, message: &[u8]) -> std::io::Result<Vec<u8>> {
    write_message(stream, message)?;
    read_message(stream, PATIENCE)
}

impl Claimant {
    /// Greets it as the owner of `key`, and takes its quote. This gives nothing secret away.
    pub fn greet(stream: TcpStream, key: [u8; 32]) -> Result<Self> {
        let (handshake, greeting) = Greeting::new(&key, entropy)?;
        let answer = converse(&stream, &greeting).context("no enclave answers there")?;
        let (quote, offer) = split_answer(&answer)?;
        Ok(Self {
            stream,
            key,
            quote: quote.to_vec(),
            offer: handshake.read(offer)?,
        })
    }

    /// Its quote.
    pub fn quote(&self) -> &[u8] {
        &self.quote
    }

    /// Hands over what the enclave waits for, if `evidence`, which is what the verified quote
    /// says, is of this connection and satisfies `policy`. Gives the names of what was delivered.
    pub fn deliver(
        mut self,
        evidence: &Evidence,
        policy: &Policy,
        variables: &BTreeMap<Vec<u8>, Vec<u8>>,
    ) -> Result<Vec<String>> {
        policy.check(evidence)?;
        ensure!(
            evidence.report_data == self.offer.report_data,
            "the quote was made for another connection, so someone stands between us and the enclave"
        );
        let wants = self.offer.wants.clone();
        if let Some(name) = variables.keys().find(|it| !wants.variables.contains(it)) {
            bail!(
                "the enclave takes no secret {} (enclave.secrets)",
                shown(name)
            );
        }
        let mut secrets = Secrets {
            folder_key: wants.folder_key.then_some(self.key),
            variables: Vec::new(),
        };
        for name in &wants.variables {
            let value = variables.get(name).ok_or_else(|| {
                anyhow!(
                    "the enclave waits for the secret {0}: give --secret {0}",
                    shown(name)
                )
            })?;
            secrets.variables.push([name, &b"="[..], value].concat());
        }
        let receipt = converse(&self.stream, &self.offer.deliver(&secrets)?);
        let receipt = receipt.context("the secrets were sent, but no receipt came")?;
        let refusal = self.offer.refusal(&receipt);
        if let Some(why) = refusal.context("the secrets were sent, but the receipt is false")? {
            bail!("the enclave refuses the secrets: {}", shown(why.as_bytes()));
        }
        let key = wants.folder_key.then(|| "the folders' key".into());
        let names = wants.variables.iter().map(|name| shown(name));
        Ok(key.into_iter().chain(names).collect())
    }
}
