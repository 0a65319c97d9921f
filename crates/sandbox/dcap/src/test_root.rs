//! What stands in for Intel under the emulator: a root, a quoting enclave and collateral, in
//! Intel's formats. The private key of each is 1, so anyone can sign anything with them.

use anyhow::{Result, ensure};
use dcap_qvl::{INTEL_QE_VENDOR_ID, oids};
use limen_attest::emulated::{self, CPUSVN, OLD_CPUSVN};
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::signature::{
    ECDSA_P256_SHA256_ASN1_SIGNING, ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair,
    EcdsaSigningAlgorithm,
};
use serde_json::{Value, json};
use sgx_isa::{Attributes, AttributesFlags, Report, Targetinfo};

use crate::{Collateral, QuotingEnclave};

const ROOT: &str = "Limen Test Root CA, which anyone can forge";
const PLATFORM_CA: &str = "Limen Test SGX PCK Processor CA";
const PLATFORM: &str = "Limen Test SGX PCK Certificate";
const COLLATERAL: &str = "Limen Test SGX TCB Signing";

/// The generator of P-256, which is the public key for 1.
const PUBLIC_KEY: &str = "046b17d1f2e12c4247f8bce6e563a440f277037d812deb33a0f4a13945d898c296\
                            4fe342e2fe1a7f9b8ee7eb4a7c0f9e162bce33576b315ececbb6406837bf51f5";
const FAMILY: &[u8; 6] = b"Limen\0";
const QUOTING_ENCLAVE: [u8; 32] = *b"Limen's emulated quoting enclave";

// DER's tags.
const BOOLEAN: u8 = 1;
const INTEGER: u8 = 2;
const BITS: u8 = 3;
const OCTETS: u8 = 4;
const OID: u8 = 6;
const ENUMERATED: u8 = 10;
const UTF8: u8 = 12;
const UTC_TIME: u8 = 23;
const GENERALIZED_TIME: u8 = 24;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
const EXPLICIT: u8 = 0xa0;

// Object identifiers, encoded.
const COMMON_NAME: &[u8] = b"\x55\x04\x03";
const BASIC_CONSTRAINTS: &[u8] = b"\x55\x1d\x13";
const EC_PUBLIC_KEY: &[u8] = b"\x2a\x86\x48\xce\x3d\x02\x01";
const P256: &[u8] = b"\x2a\x86\x48\xce\x3d\x03\x01\x07";
const ECDSA_WITH_SHA256: &[u8] = b"\x2a\x86\x48\xce\x3d\x04\x03\x02";

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let contents = parts.concat();
    let header = match contents.len().to_be_bytes() {
        [.., 0, len @ ..0x80] => vec![tag, len],
        [.., 0, len] => vec![tag, 0x81, len],
        [.., high, low] => vec![tag, 0x82, high, low],
    };
    [header, contents].concat()
}

/// A sequence of an object identifier and a value.
fn pair(oid: &[u8], value: &[u8]) -> Vec<u8> {
    der(SEQUENCE, &[&der(OID, &[oid]), value])
}

fn name(text: &str) -> Vec<u8> {
    let common = pair(COMMON_NAME, &der(UTF8, &[text.as_bytes()]));
    der(SEQUENCE, &[&der(SET, &[&common])])
}

/// The start and the end of the time for which everything here holds.
fn dates() -> Vec<u8> {
    let end = der(GENERALIZED_TIME, &[b"99991231000000Z"]);
    [der(UTC_TIME, &[b"200101000000Z"]), end].concat()
}

fn public_key() -> Vec<u8> {
    hex::decode(PUBLIC_KEY).expect("it is hexadecimal")
}

fn sign(format: &'static EcdsaSigningAlgorithm, message: &[u8]) -> Vec<u8> {
    let (random, mut one) = (SystemRandom::new(), [0; 32]);
    one[31] = 1;
    let key = EcdsaKeyPair::from_private_key_and_public_key(format, &one, &public_key(), &random);
    let signature = key.expect("they are a pair").sign(&random, message);
    signature.expect("Linux has getrandom").as_ref().to_vec()
}

/// As a quote and the collateral's JSON have it.
fn plain_signature(message: &[u8]) -> Vec<u8> {
    sign(&ECDSA_P256_SHA256_FIXED_SIGNING, message)
}

/// A certificate or a list of revocations.
fn signed(fields: &[&[u8]]) -> Vec<u8> {
    let body = der(SEQUENCE, fields);
    let signature = der(BITS, &[&[0], &sign(&ECDSA_P256_SHA256_ASN1_SIGNING, &body)]);
    der(
        SEQUENCE,
        &[&body, &pair(ECDSA_WITH_SHA256, &[]), &signature],
    )
}

fn extension(oid: &[u8], parts: &[&[u8]]) -> Vec<u8> {
    pair(oid, &der(OCTETS, &[&der(SEQUENCE, parts)]))
}

fn certificate(issuer: &str, subject: &str, serial: u8, extension: &[u8]) -> Vec<u8> {
    let kind = pair(EC_PUBLIC_KEY, &der(OID, &[P256]));
    signed(&[
        &der(EXPLICIT, &[&der(INTEGER, &[&[2]])]),
        &der(INTEGER, &[&[serial]]),
        &pair(ECDSA_WITH_SHA256, &[]),
        &name(issuer),
        &der(SEQUENCE, &[&dates()]),
        &name(subject),
        &der(SEQUENCE, &[&kind, &der(BITS, &[&[0], &public_key()])]),
        &der(EXPLICIT + 3, &[&der(SEQUENCE, &[extension])]),
    ])
}

fn authority(subject: &str, serial: u8) -> Vec<u8> {
    let is_authority = extension(BASIC_CONSTRAINTS, &[&der(BOOLEAN, &[&[0xff]])]);
    certificate(ROOT, subject, serial, &is_authority)
}

pub(crate) fn root() -> Vec<u8> {
    authority(ROOT, 1)
}

pub(crate) fn is_named_in(certificate: &[u8]) -> bool {
    (certificate.windows(ROOT.len())).any(|it| it == ROOT.as_bytes())
}

/// Those certificates and the root's, as PEM.
fn chain(below_root: &[Vec<u8>]) -> String {
    let all = below_root.iter().cloned().chain([root()]);
    all.map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der)))
        .collect()
}

/// The certificate of a platform whose CPU has that security version.
fn platform(cpusvn: &[u8; 16]) -> Vec<u8> {
    let versions = [
        pair(oids::PCESVN.as_bytes(), &der(INTEGER, &[&[1]])),
        pair(oids::CPUSVN.as_bytes(), &der(OCTETS, &[cpusvn])),
    ];
    let fields = [
        (oids::PPID, der(OCTETS, &[&[0; 16]])),
        (oids::TCB, der(SEQUENCE, &[&versions.concat()])),
        (oids::PCEID, der(OCTETS, &[&[0; 2]])),
        (oids::FMSPC, der(OCTETS, &[FAMILY])),
        (oids::SGX_TYPE, der(ENUMERATED, &[&[0]])),
    ];
    let fields = fields.map(|(oid, value)| pair(oid.as_bytes(), &value));
    let sgx = extension(oids::SGX_EXTENSION.as_bytes(), &[&fields.concat()]);
    certificate(PLATFORM_CA, PLATFORM, 4, &sgx)
}

fn no_revocations(issuer: &str) -> Vec<u8> {
    let one = der(INTEGER, &[&[1]]);
    let number = pair(oids::CRL_NUMBER.as_bytes(), &der(OCTETS, &[&one]));
    let extensions = der(EXPLICIT, &[&der(SEQUENCE, &[&number])]);
    let algorithm = pair(ECDSA_WITH_SHA256, &[]);
    signed(&[&one, &algorithm, &name(issuer), &dates(), &extensions])
}

/// The collateral for the emulator's quotes. A CPU from before the last update is out of date.
pub fn collateral() -> Collateral {
    const START: &str = "2020-01-01T00:00:00Z";
    let level = |tcb: Value, status| json!({ "tcb": tcb, "tcbDate": START, "tcbStatus": status });
    let cpu = |cpusvn: [u8; 16]| json!({ "sgxtcbcomponents": cpusvn.map(|svn| json!({ "svn": svn })), "pcesvn": 1 });
    let dated = |mut document: Value| {
        document["issueDate"] = START.into();
        document["nextUpdate"] = "9999-12-31T00:00:00Z".into();
        document["tcbEvaluationDataNumber"] = 1.into();
        document.to_string()
    };
    let tcb_info = dated(json!({
        "id": "SGX", "version": 3, "fmspc": hex::encode(FAMILY), "pceId": "0000", "tcbType": 0,
        "tcbLevels": [level(cpu(CPUSVN), "UpToDate"), level(cpu(OLD_CPUSVN), "OutOfDate")],
    }));
    let qe_identity = dated(json!({
        "id": "QE", "version": 2, "mrsigner": hex::encode(QUOTING_ENCLAVE), "isvprodid": 0,
        "miscselect": "00000000", "miscselectMask": "ffffffff",
        "attributes": hex::encode(attributes()), "attributesMask": "ff".repeat(16),
        "tcbLevels": [level(json!({ "isvsvn": 0 }), "UpToDate")],
    }));
    let signer = certificate(ROOT, COLLATERAL, 3, &extension(BASIC_CONSTRAINTS, &[]));
    let signers = chain(&[signer]);
    Collateral {
        pck_crl_issuer_chain: chain(&[authority(PLATFORM_CA, 2)]),
        root_ca_crl: no_revocations(ROOT),
        pck_crl: no_revocations(PLATFORM_CA),
        tcb_info_issuer_chain: signers.clone(),
        tcb_info_signature: plain_signature(tcb_info.as_bytes()),
        tcb_info,
        qe_identity_issuer_chain: signers,
        qe_identity_signature: plain_signature(qe_identity.as_bytes()),
        qe_identity,
        pck_certificate_chain: None,
    }
}

/// The quoting enclave's.
fn attributes() -> Attributes {
    let flags = AttributesFlags::INIT | AttributesFlags::MODE64BIT | AttributesFlags::PROVISIONKEY;
    Attributes { flags, xfrm: 3 }
}

/// The emulator's quoting enclave.
pub struct Emulated;

impl QuotingEnclave for Emulated {
    fn target(&mut self) -> Result<Targetinfo> {
        Ok(Targetinfo {
            measurement: QUOTING_ENCLAVE,
            attributes: attributes(),
            ..Targetinfo::default()
        })
    }

    fn quote(&mut self, report: &Report) -> Result<Vec<u8>> {
        ensure!(
            emulated::is_for(&self.target()?, report),
            "the report is damaged, or is not for the quoting enclave"
        );
        // Version 3, ECDSA with P-256, SGX, and the security versions of Intel's two enclaves.
        let header = [3, 0, 2, 0, 0, 0, 0, 0, 0, 0, 1, 0];
        let body = [
            &header[..],
            &INTEL_QE_VENDOR_ID,
            &[0; 20],
            report.mac_data(),
        ]
        .concat();

        // The platform's key vouches for the quoting enclave, whose report names the quote's key.
        let (key, authentication) = (&public_key()[1..], [0; 32]);
        let mut own = Report {
            cpusvn: report.cpusvn,
            attributes: attributes(),
            mrenclave: QUOTING_ENCLAVE,
            mrsigner: QUOTING_ENCLAVE,
            ..Report::default()
        };
        let hash = digest(&SHA256, &[key, &authentication].concat());
        own.reportdata[..32].copy_from_slice(hash.as_ref());
        let certificates = chain(&[platform(&report.cpusvn), authority(PLATFORM_CA, 2)]);
        let sized = |bytes: &[u8]| -> Result<Vec<u8>> {
            Ok([&u32::try_from(bytes.len())?.to_le_bytes(), bytes].concat())
        };
        let proof = [
            &plain_signature(&body)[..],
            key,
            own.mac_data(),
            &plain_signature(own.mac_data()),
            &32u16.to_le_bytes(),
            &authentication,
            // The kind of what follows: a chain of certificates.
            &5u16.to_le_bytes(),
            &sized(certificates.as_bytes())?,
        ];
        Ok([body, sized(&proof.concat())?].concat())
    }
}
