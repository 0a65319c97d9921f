//! Attestation: quotes, their collateral, and the messages between an owner and an enclave.

use std::sync::LazyLock;

use limen_attest::emulated::{CPUSVN, ereport};
use limen_attest::exchange::{Greeting, Secrets, Session, Wants, public_key};
use limen_dcap::test_root::{self, Emulated};
use limen_dcap::{Collateral, QuotingEnclave, parse_collateral, verify};
use sgx_isa::{AttributesFlags, Secs};

const KEY: [u8; 32] = [7; 32];
const TIME: u64 = 1_800_000_000;

static COLLATERAL: LazyLock<Collateral> = LazyLock::new(test_root::collateral);
static QUOTE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut secs = Secs::default();
    secs.attributes.flags = AttributesFlags::INIT | AttributesFlags::MODE64BIT;
    let report = ereport(&secs, &CPUSVN, &Emulated.target().unwrap(), &[5; 64]);
    Emulated.quote(&report).unwrap()
});

/// Whatever verifies must say what the one genuine quote says.
fn verifies(quote: &[u8], collateral: &Collateral) -> bool {
    static GENUINE: LazyLock<limen_dcap::Evidence> =
        LazyLock::new(|| verify(&QUOTE, &COLLATERAL, TIME).unwrap());
    let verified = verify(quote, collateral, TIME);
    verified.inspect(|it| assert_eq!(*it, *GENUINE)).is_ok()
}

pub fn quote(bytes: &[u8]) -> bool {
    verifies(bytes, &COLLATERAL)
}

pub fn quote_seeds() -> Vec<Vec<u8>> {
    vec![QUOTE.clone()]
}

pub fn collateral(bytes: &[u8]) -> bool {
    parse_collateral(bytes).is_ok_and(|it| verifies(&QUOTE, &it))
}

pub fn collateral_seeds() -> Vec<Vec<u8>> {
    vec![serde_json::to_vec(&*COLLATERAL).unwrap()]
}

/// The same at each run, so that recorded messages stay valid.
fn entropy(bytes: &mut [u8]) {
    bytes.fill(9);
}

fn wants() -> Wants {
    Wants {
        folder_key: true,
        variables: vec![b"TOKEN".to_vec()],
    }
}

fn secrets() -> Secrets {
    Secrets {
        folder_key: Some(KEY),
        variables: vec![b"TOKEN=x".to_vec()],
    }
}

/// The owner's side, and the enclave's with its offer.
fn start() -> (Greeting, Session, [Vec<u8>; 2]) {
    let (owner, greeting) = Greeting::new(&KEY, entropy).unwrap();
    let (enclave, offer) = Session::new(&public_key(&KEY), &wants(), &greeting, entropy).unwrap();
    (owner, enclave, [greeting, offer])
}

/// The first byte says which message or payload the rest is.
pub fn exchange(bytes: &[u8]) -> bool {
    let same = |again: Result<Vec<u8>, _>| again.map_or((), |it| assert_eq!(it, bytes[1..]));
    match bytes {
        [0, rest @ ..] => Wants::decode(rest).map(|it| same(it.encode())).is_some(),
        [1, rest @ ..] => Secrets::decode(rest).map(|it| same(it.encode())).is_some(),
        [2, rest @ ..] => Session::new(&public_key(&KEY), &wants(), rest, entropy).is_ok(),
        [3, rest @ ..] => (start().0.read(rest).map(|it| assert_eq!(it.wants, wants()))).is_ok(),
        [4, rest @ ..] => (start().1.read(rest).map(|it| assert!(it == secrets()))).is_ok(),
        _ => false,
    }
}

pub fn exchange_seeds() -> Vec<Vec<u8>> {
    let (owner, _, [greeting, offer]) = start();
    let delivery = owner.read(&offer).unwrap().deliver(&secrets()).unwrap();
    let [wants, secrets] = [wants().encode(), secrets().encode()].map(Result::unwrap);
    let all = [wants, secrets, greeting, offer, delivery]
        .into_iter()
        .zip(0..);
    all.map(|(bytes, kind)| [vec![kind], bytes].concat())
        .collect()
}

/// A message from `aesmd`.
pub fn aesm(bytes: &[u8]) -> bool {
    let quote = limen_dcap::quote_in_response(bytes);
    quote.inspect(|it| assert!(it.len() < bytes.len())).is_ok()
}

pub fn aesm_seeds() -> Vec<Vec<u8>> {
    vec![b"\x8a\x01\x09\x08\x00\x12\x05quote".to_vec()]
}
