//! The verifier, with a published quote from real hardware and with the emulator's quotes.
//!
//! The published one and its collateral are samples in the package of `dcap-qvl`.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use limen_attest::emulated::{CPUSVN, OLD_CPUSVN, ereport};
use limen_dcap::test_root::{self, Emulated};
use limen_dcap::{
    Collateral, Evidence, Policy, QuotingEnclave, Weakness, fetch_collateral, parse_collateral,
    verify,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sgx_isa::{AttributesFlags, Secs, Targetinfo};

/// 1 July 2025. The published collateral holds from 19 June to 19 July.
const THEN: u64 = 1_751_328_000;
const MONTH: u64 = 31 * 86_400;

fn published() -> (Vec<u8>, Collateral) {
    let samples = limen_test::package("dcap-qvl").join("sample");
    let read = |name| std::fs::read(samples.join(name)).unwrap();
    let collateral = parse_collateral(&read("sgx_quote_collateral.json"));
    (read("sgx_quote"), collateral.unwrap())
}

fn refusal<T: std::fmt::Debug>(result: anyhow::Result<T>) -> String {
    format!("{:#}", result.unwrap_err())
}

fn emulated(flags: u64, cpusvn: &[u8; 16]) -> anyhow::Result<Evidence> {
    let mut secs = Secs {
        mrenclave: [1; 32],
        mrsigner: [2; 32],
        isvprodid: 3,
        isvsvn: 4,
        ..Secs::default()
    };
    secs.attributes.flags = AttributesFlags::from_bits_truncate(flags);
    let report = ereport(&secs, cpusvn, &Emulated.target()?, &[5; 64]);
    verify(&Emulated.quote(&report)?, &test_root::collateral(), THEN)
}

#[test]
fn a_published_quote_is_accepted_for_its_own_enclave_only() {
    let (quote, collateral) = published();
    let evidence = verify(&quote, &collateral, THEN).unwrap();
    // The offsets are those of Intel's description of the format.
    assert_eq!(evidence.measurement, quote[112..144]);
    assert_eq!(evidence.signer, quote[176..208]);
    assert!(evidence.report_data.starts_with(b"Hello, world!"));
    assert_eq!(evidence.advisories, ["INTEL-SA-00289", "INTEL-SA-00615"]);
    let mut policy = Policy {
        measurement: Some(evidence.measurement),
        ..Policy::default()
    };
    let why = refusal(policy.check(&evidence));
    assert!(why.ends_with("--allow configuration-needed,hardening-needed"));
    policy.allowed = vec![Weakness::ConfigurationNeeded, Weakness::HardeningNeeded];
    policy.check(&evidence).unwrap();
    policy.measurement = Some([0; 32]);
    assert!(refusal(policy.check(&evidence)).contains("another enclave"));
}

#[test]
fn it_is_refused_outside_its_dates() {
    let (quote, collateral) = published();
    assert!(refusal(verify(&quote, &collateral, THEN + MONTH)).contains("has expired"));
    assert!(refusal(verify(&quote, &collateral, THEN - MONTH)).contains("in the future"));
}

#[test]
fn it_is_refused_when_damaged() {
    let (quote, collateral) = published();
    let pem = |text: &[u8]| text.starts_with(b"-----BEGIN");
    let starts: Vec<_> = (0..quote.len()).filter(|&at| pem(&quote[at..])).collect();
    // The last certificate is a copy of the root's, which no verifier believes.
    for at in (0..starts[0])
        .step_by(7)
        .chain((starts[0]..starts[2] - 1).step_by(61))
    {
        let mut damaged = quote.clone();
        damaged[at] ^= 4;
        assert!(verify(&damaged, &collateral, THEN).is_err(), "{at}");
        assert!(verify(&quote[..at], &collateral, THEN).is_err(), "{at}");
    }
    let changes: [fn(&mut Collateral); 5] = [
        |it| {
            it.tcb_info = it
                .tcb_info
                .replace("ConfigurationAndSWHardeningNeeded", "UpToDate")
        },
        |it| it.qe_identity = it.qe_identity.replace("2025-07-19", "2035-07-19"),
        |it| it.pck_crl[40] ^= 1,
        |it| it.root_ca_crl[40] ^= 1,
        |it| *it = test_root::collateral(),
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let mut changed = collateral.clone();
        change(&mut changed);
        assert!(verify(&quote, &changed, THEN).is_err(), "{index}");
    }
}

#[test]
fn the_test_root_never_passes_for_intels() {
    let report = ereport(
        &Secs::default(),
        &CPUSVN,
        &Emulated.target().unwrap(),
        &[0; 64],
    );
    let quote = Emulated.quote(&report).unwrap();
    // The names in its last certificate say which root to try. So leave only the platform's.
    let mut starts = (0..quote.len()).filter(|&at| quote[at..].starts_with(b"-----BEGIN"));
    let mut hidden = quote.clone();
    hidden[starts.nth(1).unwrap()..].fill(b' ');
    assert!(!limen_dcap::is_from_test_root(&hidden).unwrap());
    for collateral in [test_root::collateral(), published().1] {
        assert!(refusal(verify(&hidden, &collateral, THEN)).contains("does not verify"));
    }
}

#[test]
fn each_weakness_needs_its_own_permission() {
    use Weakness::{Debug, Outdated, TestRoot};
    assert_eq!(emulated(5, &CPUSVN).unwrap().weaknesses, [TestRoot]);
    let evidence = emulated(7, &OLD_CPUSVN).unwrap();
    assert_eq!(evidence.weaknesses, [TestRoot, Debug, Outdated]);
    for missing in Weakness::ALL {
        let policy = Policy {
            measurement: Some([1; 32]),
            allowed: Weakness::ALL
                .into_iter()
                .filter(|&it| it != missing)
                .collect(),
            ..Policy::default()
        };
        let is_needed = evidence.weaknesses.contains(&missing);
        assert_eq!(policy.check(&evidence).is_err(), is_needed, "{missing:?}");
    }
    assert!(refusal(emulated(1, &CPUSVN)).contains("attributes"));
    assert!(refusal(emulated(5, &[0; 16])).contains("No matching TCB level"));
    let astray = ereport(&Secs::default(), &CPUSVN, &Targetinfo::default(), &[0; 64]);
    assert!(refusal(Emulated.quote(&astray)).contains("not for the quoting enclave"));
}

#[test]
fn a_policy_names_the_enclave() {
    let evidence = emulated(5, &CPUSVN).unwrap();
    let (measurement, signer, other) = (Some([1; 32]), Some([2; 32]), Some([9; 32]));
    for (measurement, signer, product, min_security_version, why) in [
        (measurement, None, None, 0, ""),
        (None, signer, Some(3), 4, ""),
        (None, None, Some(3), 0, "any enclave would pass"),
        (other, signer, None, 0, "its measurement is 0101"),
        (measurement, other, None, 0, "its signer is 0202"),
        (None, signer, None, 0, "its product is 3, not 0"),
        (measurement, None, Some(1), 0, "its product is 3, not 1"),
        (None, signer, Some(3), 5, "security version is 4"),
    ] {
        let policy = Policy {
            measurement,
            signer,
            product,
            min_security_version,
            allowed: vec![Weakness::TestRoot],
        };
        match policy.check(&evidence) {
            Ok(()) => assert_eq!(why, ""),
            Err(error) => assert!(
                !why.is_empty() && error.to_string().contains(why),
                "{error}"
            ),
        }
    }
}

/// A path's header and body, as a PCCS gives them.
fn serve(it: &Collateral, path: &str) -> Option<(String, Vec<u8>)> {
    let header = |name, chain| {
        format!(
            "{name}: {}\r\n",
            utf8_percent_encode(chain, NON_ALPHANUMERIC)
        )
    };
    let signed = |name, text, signature| {
        format!(
            r#"{{"{name}":{text},"signature":"{}"}}"#,
            hex::encode(signature)
        )
        .into_bytes()
    };
    Some(match path.strip_prefix("/sgx/certification/v4/")? {
        "pckcrl?ca=processor&encoding=der" => (
            header("SGX-PCK-CRL-Issuer-Chain", &it.pck_crl_issuer_chain),
            it.pck_crl.clone(),
        ),
        "tcb?fmspc=00A067110000" => (
            header("TCB-Info-Issuer-Chain", &it.tcb_info_issuer_chain),
            signed("tcbInfo", &it.tcb_info, &it.tcb_info_signature),
        ),
        "qe/identity" => (
            header(
                "SGX-Enclave-Identity-Issuer-Chain",
                &it.qe_identity_issuer_chain,
            ),
            signed(
                "enclaveIdentity",
                &it.qe_identity,
                &it.qe_identity_signature,
            ),
        ),
        "rootcacrl" => (String::new(), hex::encode(&it.root_ca_crl).into()),
        _ => return None,
    })
}

#[test]
fn collateral_is_fetched_from_a_cache() {
    let (quote, collateral) = published();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let served = collateral.clone();
    let server = std::thread::spawn(move || {
        for mut stream in listener.incoming().take(5).map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let found = serve(&served, request[0].split(' ').nth(1).unwrap());
            let status = if found.is_some() { 200 } else { 404 };
            let (header, body) = found.unwrap_or_default();
            let head = format!("HTTP/1.0 {status} -\r\n{header}\r\n");
            stream
                .write_all(&[head.as_bytes(), &body].concat())
                .unwrap();
        }
    });
    assert_eq!(fetch_collateral(&url, &quote).unwrap(), collateral);
    let why = refusal(fetch_collateral(&(url + "other"), &quote));
    assert!(why.contains("/other/") && why.contains("404"), "{why}");
    server.join().unwrap();
}
