//! Waiting for the owner's secrets, before the program starts. [`limen_attest::exchange`] has the protocol.

use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use alloc::{format, vec};

use limen_attest::exchange::{Secrets, Session, Wants};
use limen_protocol::enclave::Term;
use limen_protocol::service::{Ask, CONNECTIONS, DONE, FAILED, Stage};

use super::service::{ask, quote};
use super::terms;
use super::view::encrypted;
use crate::cpu;
use crate::runtime::{OWN_FAILURE, fatal};
use crate::task::{time, wait};

/// The nanoseconds between two requests for a message, in which signals are taken.
const BREAK: u64 = 1_000_000;

fn entropy(bytes: &mut [u8]) {
    for part in bytes.chunks_mut(8) {
        part.copy_from_slice(&cpu::random().to_ne_bytes()[..part.len()]);
    }
}

/// Gives the answer to a greeting too.
fn greet(owner: &[u8], wants: &Wants, greeting: &[u8]) -> Result<(Session, Vec<u8>), String> {
    let (session, offer) =
        Session::new(owner, wants, greeting, entropy).map_err(|it| it.to_string())?;
    let quote = quote(&session.report_data).map_err(|why| format!("it can get no quote: {why}"))?;
    let len = u16::try_from(quote.len()).map_err(|_| "its quote is too large")?;
    Ok((
        session,
        [&[DONE][..], &len.to_le_bytes(), &quote, &offer].concat(),
    ))
}

fn take(wants: &Wants, secrets: &Secrets) -> Result<(), String> {
    if !wants.are_met_by(secrets) {
        return Err("they are not the ones that it waits for".into());
    }
    encrypted::unlock(secrets.folder_key.as_ref())
}

/// Waits until the owner has delivered all that the signed terms name, if they name an owner.
/// Opens the encrypted folders, and gives the secret variables.
/// Anyone else can only make it wait longer.
pub fn await_secrets() -> Vec<Vec<u8>> {
    let Some(owner) = terms::find(Term::Owner).next() else {
        if let Err(why) = encrypted::unlock(None) {
            fatal(OWN_FAILURE, format_args!("{why}"));
        }
        return vec![];
    };
    let wants = Wants {
        folder_key: encrypted::are_any(),
        variables: terms::find(Term::Secret).map(Vec::from).collect(),
    };
    // An answer that cannot be sent concerns that connection alone.
    let answer = |bytes: &[u8]| _ = ask(Ask::Answer, bytes);
    let mut sessions = BTreeMap::new();
    loop {
        let _ = wait::pause(time::after(BREAK));
        let message = ask(Ask::Receive, &[]).unwrap_or_else(|why| {
            fatal(
                OWN_FAILURE,
                format_args!("cannot wait for the owner: {why}"),
            )
        });
        let [connection @ ..CONNECTIONS, stage, ref bytes @ ..] = message[..] else {
            continue;
        };
        let session = sessions.remove(&connection);
        if stage == Stage::Greeting as u8 {
            match greet(owner, &wants, bytes) {
                Ok((session, offer)) => {
                    sessions.insert(connection, session);
                    answer(&offer);
                }
                Err(why) => answer(&[&[FAILED], why.as_bytes()].concat()),
            }
        } else if let Some(mut session) = session {
            let Ok(secrets) = session.read(bytes) else {
                continue;
            };
            let refusal = take(&wants, &secrets).err();
            answer(&(session.receipt(refusal.as_deref().unwrap_or(""))).unwrap_or_default());
            if refusal.is_none() {
                let _ = ask(Ask::Close, &[]);
                return secrets.variables;
            }
        }
    }
}
