//! SIGSTRUCT: RSA with 3,072 bits and exponent 3, over the measurement and the attributes.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use limen_policy::quoted;
use limen_protocol::enclave::XFRM;
use num_bigint::BigUint;
use sgx_isa::{AttributesFlags, Miscselect, SIGSTRUCT_HEADER1, SIGSTRUCT_HEADER2, Sigstruct};
use sgxs::sigstruct::{EnclaveHash, Signer};
use sha2::{Digest, Sha256};

use crate::{Hash, Layout};

const BITS: u64 = 3072;
const BYTES: usize = 384;
/// What PKCS #1 puts before a SHA-256 hash.
const DIGEST_INFO: &[u8] =
    b"\x00\x30\x31\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x01\x05\x00\x04\x20";

/// Who signs.
pub enum Key<'a> {
    /// A private key in a file. Only `openssl` reads it.
    File(&'a Path),
    /// Nobody: a modulus whose factors anyone can find.
    Throwaway,
}

pub fn flags(is_debug: bool) -> AttributesFlags {
    let mut flags = AttributesFlags::MODE64BIT;
    flags.set(AttributesFlags::DEBUG, is_debug);
    flags
}

/// MRSIGNER.
pub fn mrsigner(signature: &Sigstruct) -> Hash {
    Sha256::digest(signature.modulus).into()
}

fn signed_bytes(signature: &Sigstruct) -> Vec<u8> {
    let (header, body) = signature.signature_data();
    [header, body].concat()
}

/// The number whose cube root the signature is.
fn message(signature: &Sigstruct) -> BigUint {
    let hash = Sha256::digest(signed_bytes(signature));
    let padding = vec![0xff; BYTES - 2 - DIGEST_INFO.len() - hash.len()];
    BigUint::from_bytes_be(&[&[0, 1], &padding[..], DIGEST_INFO, &hash].concat())
}

/// Q1 and Q2, with which the CPU checks a signature without dividing.
fn quotients(root: &BigUint, modulus: &BigUint) -> [BigUint; 2] {
    let square = root * root;
    [&square / modulus, square % modulus * root / modulus]
}

/// A modulus and a cube root. Making a real key takes a second; this takes 48 small primes.
fn throwaway(message: &BigUint) -> (BigUint, BigUint) {
    let (mut modulus, mut root) = (BigUint::from(1u8), BigUint::ZERO);
    let has_small_factor = |number: u64| (5..200).any(|factor| number % factor == 0);
    // Modulo a prime that is 2 modulo 3, every number has a cube root.
    for number in (0..=u64::MAX - 4)
        .rev()
        .step_by(6)
        .filter(|&it| !has_small_factor(it))
    {
        let factor = BigUint::from(number);
        let part = (message % number).modpow(&(number / 3 * 2 + 1).into(), &factor);
        if part.pow(3) % number != message % number {
            continue;
        }
        if let Some(inverse) = (&modulus % number).modinv(&factor) {
            root += (part + number - &root % number) * inverse % number * &modulus;
            modulus *= number;
        }
        if modulus.bits() >= BITS {
            break;
        }
    }
    (modulus, root)
}

fn openssl(arguments: &[&str], key: &Path, input: &[u8]) -> Result<Vec<u8>> {
    let mut file = tempfile::tempfile()?;
    file.write_all(input)?;
    file.rewind()?;
    let output = Command::new("openssl")
        .args(arguments)
        .arg(key)
        .stdin(file)
        .output();
    let output = output.context("cannot run openssl; on Debian: apt install openssl")?;
    ensure!(
        output.status.success(),
        "openssl finds no private RSA key in it"
    );
    Ok(output.stdout)
}

fn with_key(key: &Path, unsigned: &Sigstruct) -> Result<(BigUint, BigUint)> {
    File::open(key)?;
    let text = openssl(&["rsa", "-noout", "-modulus", "-in"], key, &[])?;
    let digits = text
        .trim_ascii()
        .strip_prefix(b"Modulus=")
        .unwrap_or_default();
    let modulus = BigUint::parse_bytes(digits, 16).context("openssl gave no modulus")?;
    ensure!(
        modulus.bits() == BITS,
        "it has {} bits, and SGX takes {BITS}",
        modulus.bits()
    );
    let root = openssl(&["dgst", "-sha256", "-sign"], key, &signed_bytes(unsigned))?;
    let root = BigUint::from_bytes_be(&root);
    ensure!(
        root.pow(3) % &modulus == message(unsigned),
        "its public exponent is not 3"
    );
    Ok((modulus, root))
}

/// Measures an enclave and signs it. The host may choose AVX, AVX-512 and EXINFO, and nothing else.
pub fn sign(layout: &Layout, key: &Key) -> Result<Sigstruct> {
    let mut signature = Signer::new(EnclaveHash::new(layout.measure()?))
        .attributes_flags(flags(layout.is_debug), u64::MAX)
        .attributes_xfrm(3, !u64::from(XFRM) | 3)
        .miscselect(Miscselect::empty(), !Miscselect::EXINFO.bits())
        .isvprodid(layout.product)
        .isvsvn(layout.security_version)
        .unsigned_sig();
    let (modulus, root) = match key {
        Key::Throwaway => throwaway(&message(&signature)),
        Key::File(key) => with_key(key, &signature).map_err(|error| {
            let name = quoted(key);
            anyhow::anyhow!("cannot sign with {name}: {error:#}. To make a key: openssl genrsa -3 -out KEY {BITS}")
        })?,
    };
    let [q1, q2] = quotients(&root, &modulus);
    for (field, number) in [
        (&mut signature.modulus, modulus),
        (&mut signature.signature, root),
        (&mut signature.q1, q1),
        (&mut signature.q2, q2),
    ] {
        (&mut field[..]).write_all(&number.to_bytes_le())?;
    }
    Ok(signature)
}

/// What EINIT checks of the structure by itself.
pub fn verify(it: &Sigstruct) -> Result<()> {
    let reserved = it
        ._reserved1
        .iter()
        .chain(&it._reserved3)
        .chain(&it._reserved4);
    let is_well_formed = (it.header, it.header2) == (SIGSTRUCT_HEADER1, SIGSTRUCT_HEADER2)
        && matches!(it.vendor, 0 | 0x8086)
        && it.exponent == 3
        && reserved.into_iter().all(|&byte| byte == 0);
    ensure!(is_well_formed, "the SIGSTRUCT is malformed");
    let [modulus, root, q1, q2] =
        [it.modulus, it.signature, it.q1, it.q2].map(|it| BigUint::from_bytes_le(&it));
    let is_valid = modulus.bits() == BITS
        && root.pow(3) % &modulus == message(it)
        && quotients(&root, &modulus) == [q1, q2];
    ensure!(is_valid, "the signature is invalid");
    Ok(())
}
