//! The two superblocks, each of which describes a whole state, and the keys that open them.

use alloc::vec::Vec;

use aes_gcm_siv::{AeadInPlace, Aes256GcmSiv, KeyInit};
use hkdf::Hkdf;
use sha2::Sha256;

use crate::bytes::Reader;
use crate::store::Pointer;
use crate::{Error, Result, VERSION};

/// One sector, which a disk writes whole or not at all.
pub const SIZE: usize = 512;

const MAGIC: [u8; 8] = *b"LIMENVOL";
const HEADER: usize = 64;
const NONCE: usize = 12;
const TAG: usize = 16;
const HKDF_INFO: &[u8] = b"limen volume 1 superblock";

/// Where a volume's key comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeySource {
    /// Its owner has it.
    Owner,
    /// The CPU derives it for a signer and a product, at these security versions.
    Sealed {
        /// CPUSVN.
        cpu: [u8; 16],
        /// ISVSVN.
        enclave: u16,
    },
}

/// What supplies keys.
pub trait Keys {
    /// The source for all that is written from now on.
    fn current(&self) -> KeySource;
    /// The secret for a superblock. The arguments are not yet authenticated.
    fn secret(&self, source: KeySource, salt: &[u8; 32]) -> Result<Vec<u8>>;
}

/// The key of a volume's owner.
pub struct OwnerKey(pub [u8; 32]);

impl Keys for OwnerKey {
    fn current(&self) -> KeySource {
        KeySource::Owner
    }

    fn secret(&self, source: KeySource, _salt: &[u8; 32]) -> Result<Vec<u8>> {
        match source {
            KeySource::Owner => Ok(self.0.into()),
            KeySource::Sealed { .. } => Err(Error::Key(
                "it is sealed to an enclave's signer, so no owner's key opens it",
            )),
        }
    }
}

/// A superblock's public part, and the cipher that follows from it.
pub struct Header {
    pub source: KeySource,
    salt: [u8; 32],
    cipher: Aes256GcmSiv,
}

/// A superblock's secret part.
#[derive(Clone, Copy, Default)]
pub struct State {
    /// The count of commits.
    pub generation: u64,
    /// The newest generation that is known to be on the disk.
    pub synced: u64,
    /// The key of new blocks, and the first generation that had it.
    pub key: (u64, [u8; 32]),
    /// What the volume's user knows it by.
    pub label: [u8; 32],
    /// The catalog's size and top block.
    pub catalog: (u64, Pointer),
}

impl Header {
    pub fn new(keys: &dyn Keys, source: KeySource, salt: [u8; 32]) -> Result<Self> {
        let mut key = [0; 32];
        Hkdf::<Sha256>::new(Some(&salt), &keys.secret(source, &salt)?)
            .expand(HKDF_INFO, &mut key)
            .expect("HKDF gives 32 bytes");
        Ok(Self {
            source,
            salt,
            cipher: Aes256GcmSiv::new(&key.into()),
        })
    }

    pub fn seal(&self, state: &State, nonce: [u8; NONCE]) -> Vec<u8> {
        let (kind, enclave, cpu) = match self.source {
            KeySource::Owner => (1u16, 0, [0; 16]),
            KeySource::Sealed { cpu, enclave } => (2, enclave, cpu),
        };
        let mut bytes = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &kind.to_le_bytes(),
            &enclave.to_le_bytes(),
            &cpu,
            &self.salt,
            &nonce,
            &state.generation.to_le_bytes(),
            &state.synced.to_le_bytes(),
            &state.key.0.to_le_bytes(),
            &state.key.1,
            &state.label,
            &state.catalog.0.to_le_bytes(),
            &state.catalog.1.bytes(),
        ]
        .concat();
        bytes.resize(SIZE - TAG, 0);
        let (public, secret) = bytes.split_at_mut(HEADER + NONCE);
        let tag = (self.cipher)
            .encrypt_in_place_detached(&nonce.into(), &public[..HEADER], secret)
            .expect("a sector is within the cipher's limit");
        bytes.extend(tag);
        bytes
    }
}

/// Checks and decrypts the block that holds a superblock.
pub fn open(block: &[u8], keys: &dyn Keys) -> Result<(Header, State)> {
    let mut from = Reader(block);
    if from.array()? != MAGIC {
        return Err(Error::Damaged("a superblock is missing"));
    }
    match from.u32()? {
        VERSION => {}
        0 => return Err(Error::Damaged("a superblock has no version")),
        newer => return Err(Error::Version(newer)),
    }
    let [kind, enclave] = [from.array()?, from.array()?].map(u16::from_le_bytes);
    let (cpu, salt, nonce) = (from.array()?, from.array()?, from.array::<NONCE>()?);
    let mut secret = from.array::<{ SIZE - HEADER - NONCE - TAG }>()?;
    let tag = from.array::<TAG>()?;
    let source = match kind {
        1 => KeySource::Owner,
        2 => KeySource::Sealed { cpu, enclave },
        _ => return Err(Error::Damaged("a superblock names no kind of key")),
    };
    if from.0.iter().any(|&byte| byte != 0) {
        return Err(Error::Damaged("a superblock has changed"));
    }
    let header = Header::new(keys, source, salt)?;
    (header.cipher)
        .decrypt_in_place_detached(&nonce.into(), &block[..HEADER], &mut secret, &tag.into())
        .map_err(|_| Error::WrongKey)?;
    let mut from = Reader(&secret);
    let state = State {
        generation: from.u64()?,
        synced: from.u64()?,
        key: (from.u64()?, from.array()?),
        label: from.array()?,
        catalog: (from.u64()?, Pointer::read(&mut from)?),
    };
    Ok((header, state))
}
