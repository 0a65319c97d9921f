//! How an owner hands secrets to an enclave, through a host that neither trusts.
//!
//! It is the Noise protocol `KN`: the enclave knows the owner's public key from its signed terms,
//! and has no lasting key itself. In place of one, its quote holds the handshake's hash, which
//! covers both sides' fresh keys. So the owner knows which enclave is at the other end, and
//! the enclave knows that the secrets are the owner's and not the host's.
//!
//! | Message | From | Holds |
//! |---|---|---|
//! | Greeting | Owner | [`NAME`], the owner's public key, and Noise's `e` |
//! | Offer | Enclave | Noise's `e, ee, se` with the [`Wants`]; beside it, the quote |
//! | Delivery | Owner | The [`Secrets`], encrypted |
//! | Receipt | Enclave | Nothing, or why it refuses them, encrypted |

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use sha2::{Digest, Sha256};
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, HandshakeState, TransportState};

/// This protocol and its version.
pub const NAME: &[u8; 32] = b"Limen's secret exchange, v. 1\0\0\0";
/// The largest message.
pub const MAX_MESSAGE: usize = u16::MAX as usize;
/// The most bytes of all variables together, with their names.
pub const MAX_VARIABLES: usize = 60_000;

const NOISE: &str = "Noise_KN_25519_ChaChaPoly_SHA256";
/// What Noise adds to a payload at most: a public key and a tag.
const OVERHEAD: usize = 32 + 16;

/// The first byte of both payloads is this, or 0.
const FOLDER_KEY: u8 = 1;

/// Fills a buffer with secret random bytes.
pub type Entropy = fn(&mut [u8]);

/// Why an exchange has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The greeting is not of this protocol and version.
    OtherProtocol,
    /// The greeting names a key that is not the owner's.
    OtherOwner,
    /// A message was changed, or made by someone else.
    Forged,
    /// A message is authentic, but its contents make no sense.
    Malformed,
    /// The variables take more than [`MAX_VARIABLES`].
    TooLarge,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OtherProtocol => f.write_str("the two sides speak different protocols"),
            Self::OtherOwner => f.write_str("the key is not the one that enclave.owner names"),
            Self::Forged => f.write_str("a message was changed on its way"),
            Self::Malformed => f.write_str("a message is malformed"),
            Self::TooLarge => write!(f, "the secrets take more than {MAX_VARIABLES} bytes"),
        }
    }
}

impl core::error::Error for Error {}

impl From<snow::Error> for Error {
    fn from(_: snow::Error) -> Self {
        Self::Forged
    }
}

/// What an enclave waits for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wants {
    /// The key of its encrypted folders.
    pub folder_key: bool,
    /// The names of variables.
    pub variables: Vec<Vec<u8>>,
}

/// What an owner hands over.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secrets {
    /// The key of the encrypted folders.
    pub folder_key: Option<[u8; 32]>,
    /// `NAME=VALUE` for each variable, in the order of the [`Wants`].
    pub variables: Vec<Vec<u8>>,
}

/// `start`, and then each string with a NUL.
fn encode(start: &[&[u8]], strings: &[Vec<u8>]) -> Result<Vec<u8>, Error> {
    if strings.iter().map(|it| it.len() + 1).sum::<usize>() > MAX_VARIABLES {
        return Err(Error::TooLarge);
    }
    if strings.iter().any(|it| it.contains(&0)) {
        return Err(Error::Malformed);
    }
    let mut bytes = start.concat();
    bytes.extend(strings.iter().flat_map(|it| it.iter().chain(&[0])));
    Ok(bytes)
}

fn strings(bytes: &[u8]) -> Option<Vec<Vec<u8>>> {
    let each = bytes.split_inclusive(|&byte| byte == 0);
    each.map(|it| Some(it.strip_suffix(&[0])?.to_vec()))
        .collect()
}

impl Wants {
    /// As an offer's payload.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        encode(&[&[self.folder_key.into()]], &self.variables)
    }

    /// From an offer's payload.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&first, rest) = bytes.split_first()?;
        (first <= FOLDER_KEY).then_some(Self {
            folder_key: first == FOLDER_KEY,
            variables: strings(rest)?,
        })
    }

    /// Whether `secrets` are all of these, and nothing else.
    pub fn are_met_by(&self, secrets: &Secrets) -> bool {
        let sets = |(name, variable): (&Vec<u8>, &Vec<u8>)| {
            (variable.strip_prefix(&name[..])).is_some_and(|rest| rest.starts_with(b"="))
        };
        self.folder_key == secrets.folder_key.is_some()
            && self.variables.len() == secrets.variables.len()
            && self.variables.iter().zip(&secrets.variables).all(sets)
    }
}

impl Secrets {
    /// As a delivery's payload.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        match &self.folder_key {
            Some(key) => encode(&[&[FOLDER_KEY], key], &self.variables),
            None => encode(&[&[0]], &self.variables),
        }
    }

    /// From a delivery's payload.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (folder_key, rest) = match bytes.split_first()? {
            (0, rest) => (None, rest),
            (&FOLDER_KEY, rest) => rest.split_first_chunk().map(|it| (Some(*it.0), it.1))?,
            _ => return None,
        };
        Some(Self {
            folder_key,
            variables: strings(rest)?,
        })
    }
}

/// Noise's primitives, with randomness that the caller chooses.
struct Primitives(Entropy);

impl Random for Primitives {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), snow::Error> {
        self.0(bytes);
        Ok(())
    }
}

impl CryptoResolver for Primitives {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Self(self.0)))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        DefaultResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        DefaultResolver.resolve_cipher(choice)
    }
}

fn noise<'a>(entropy: Entropy) -> Result<Builder<'a>, snow::Error> {
    Builder::with_resolver(NOISE.parse()?, Box::new(Primitives(entropy))).prologue(NAME)
}

/// Gives what one of Noise's calls makes of `input`.
fn apply(
    input: &[u8],
    call: impl FnOnce(&[u8], &mut [u8]) -> Result<usize, snow::Error>,
) -> Result<Vec<u8>, Error> {
    let mut output = alloc::vec![0; input.len() + OVERHEAD];
    let len = call(input, &mut output)?;
    output.truncate(len);
    Ok(output)
}

/// What the enclave's quote must hold. It starts with [`NAME`].
fn report_data(handshake: &HandshakeState) -> [u8; 64] {
    let mut data = [0; 64];
    data[..32].copy_from_slice(NAME);
    data[32..].copy_from_slice(handshake.get_handshake_hash());
    data
}

/// Whether a report with this data would pass for an exchange's. The program gets no such
/// report, or whoever can choose its data could take the enclave's place before the owner.
pub fn is_reserved(data: &[u8; 64]) -> bool {
    data.starts_with(b"Limen's secret exchange")
}

/// The owner's X25519 key. It does not lead back to the key that it is derived from.
fn private_key(key: &[u8; 32]) -> [u8; 32] {
    let hash = Sha256::new_with_prefix(b"Limen's owner, X25519").chain_update(key);
    hash.finalize().into()
}

/// What `enclave.owner` says for the owner of `key`.
pub fn public_key(key: &[u8; 32]) -> [u8; 32] {
    let pair = DefaultResolver.resolve_dh(&DHChoice::Curve25519);
    let mut pair = pair.expect("the feature is on");
    pair.set(&private_key(key));
    core::array::from_fn(|at| pair.pubkey()[at])
}

/// The owner's side, until the offer has come.
pub struct Greeting(HandshakeState);

/// The owner's side, once an offer has come. Nothing in it is believed before the quote is verified.
pub struct Offer {
    /// What the quote must hold.
    pub report_data: [u8; 64],
    /// What the enclave waits for.
    pub wants: Wants,
    channel: TransportState,
}

impl Greeting {
    /// Also gives the greeting to send.
    pub fn new(key: &[u8; 32], entropy: Entropy) -> Result<(Self, Vec<u8>), Error> {
        let private = private_key(key);
        let builder = noise(entropy)?.local_private_key(&private)?;
        let mut handshake = builder.build_initiator()?;
        let first = apply(&[], |from, to| handshake.write_message(from, to))?;
        let greeting = [&NAME[..], &public_key(key), &first].concat();
        Ok((Self(handshake), greeting))
    }

    /// Reads the enclave's answer.
    pub fn read(mut self, offer: &[u8]) -> Result<Offer, Error> {
        let wants = apply(offer, |from, to| self.0.read_message(from, to))?;
        Ok(Offer {
            report_data: report_data(&self.0),
            wants: Wants::decode(&wants).ok_or(Error::Malformed)?,
            channel: self.0.into_transport_mode()?,
        })
    }
}

impl Offer {
    /// The delivery to send.
    pub fn deliver(&mut self, secrets: &Secrets) -> Result<Vec<u8>, Error> {
        let payload = secrets.encode()?;
        apply(&payload, |from, to| self.channel.write_message(from, to))
    }

    /// Reads the receipt, and gives the enclave's reason if it has refused the secrets.
    pub fn refusal(mut self, receipt: &[u8]) -> Result<Option<String>, Error> {
        let text = apply(receipt, |from, to| self.channel.read_message(from, to))?;
        Ok((!text.is_empty()).then(|| String::from_utf8_lossy(&text).into()))
    }
}

/// The enclave's side, once it has answered a greeting.
pub struct Session {
    /// What its quote must hold.
    pub report_data: [u8; 64],
    channel: TransportState,
}

impl Session {
    /// Also gives the offer to send.
    pub fn new(
        owner: &[u8],
        wants: &Wants,
        greeting: &[u8],
        entropy: Entropy,
    ) -> Result<(Self, Vec<u8>), Error> {
        let rest = greeting.strip_prefix(NAME).ok_or(Error::OtherProtocol)?;
        let first = rest.strip_prefix(owner).ok_or(Error::OtherOwner)?;
        let builder = noise(entropy)?.remote_public_key(owner)?;
        let mut handshake = builder.build_responder()?;
        apply(first, |from, to| handshake.read_message(from, to))?;
        let wants = wants.encode()?;
        let offer = apply(&wants, |from, to| handshake.write_message(from, to))?;
        let session = Self {
            report_data: report_data(&handshake),
            channel: handshake.into_transport_mode()?,
        };
        Ok((session, offer))
    }

    /// Reads a delivery. Only the holder of the owner's key can make one.
    pub fn read(&mut self, delivery: &[u8]) -> Result<Secrets, Error> {
        let payload = apply(delivery, |from, to| self.channel.read_message(from, to))?;
        Secrets::decode(&payload).ok_or(Error::Malformed)
    }

    /// The receipt to send. With an empty `refusal` it says that the secrets were taken.
    pub fn receipt(mut self, refusal: &str) -> Result<Vec<u8>, Error> {
        let text = refusal.as_bytes();
        apply(text, |from, to| self.channel.write_message(from, to))
    }
}
