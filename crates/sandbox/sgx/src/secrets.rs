//! The signed terms that name an enclave's owner, and the secrets that it waits for.

use anyhow::{Result, bail};
use limen_attest::exchange::Wants;
use limen_policy::{Manifest, quoted};
use limen_protocol::enclave::Term;

use crate::Terms;

pub fn add_terms(manifest: &Manifest, terms: &mut Terms) -> Result<()> {
    let enclave = &manifest.enclave;
    match &enclave.owner {
        Some(owner) => terms.add(Term::Owner, &[owner]),
        None if enclave.secrets.is_empty() && enclave.attest.is_none() => {}
        None => bail!(
            "enclave.secrets and enclave.attest need enclave.owner, or the host could pass for the owner; \
             `limen attest --key FILE --print-owner` prints that line"
        ),
    }
    let mut wants = Wants::default();
    for name in &enclave.secrets {
        if manifest
            .environment
            .contains_key(std::ffi::OsStr::new(name))
        {
            bail!(
                "{} is in enclave.secrets, and in [environment] too",
                quoted(name)
            );
        }
        if !wants.variables.contains(&name.clone().into_bytes()) {
            wants.variables.push(name.clone().into());
            terms.add(Term::Secret, &[name.as_bytes()]);
        }
        wants.encode()?;
    }
    Ok(())
}
