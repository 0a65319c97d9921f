//! The emulator's keys, against the rules of Intel's manual for EGETKEY and EREPORT.

use limen_attest::emulated::{CPUSVN, OLD_CPUSVN, egetkey, ereport, is_for, is_well_formed};
use sgx_isa::{
    AttributesFlags, ErrorCode, Keyname, Keypolicy, Keyrequest, Report, Secs, Targetinfo,
};

type Change = fn(&mut Secs, &mut Keyrequest);

/// The key of version 5 of an enclave, after a change to the enclave or to its request.
fn key(cpusvn: &[u8; 16], change: Change) -> Result<[u8; 16], ErrorCode> {
    let mut secs = Secs {
        isvsvn: 5,
        ..Secs::default()
    };
    let mut request = Keyrequest {
        keyname: Keyname::Seal as u16,
        keypolicy: Keypolicy::MRSIGNER,
        isvsvn: 5,
        cpusvn: OLD_CPUSVN,
        ..Keyrequest::default()
    };
    change(&mut secs, &mut request);
    egetkey(&secs, cpusvn, &request)
}

#[test]
fn a_sealing_key_survives_upgrades_and_nothing_else() {
    let first = key(&OLD_CPUSVN, |_, _| {}).unwrap();
    let upgrades: [Change; 4] = [
        |_, _| {},
        |secs, _| secs.mrenclave[0] = 1,
        |secs, _| secs.isvsvn = 6,
        |secs, _| secs.attributes.xfrm = 7,
    ];
    for (index, change) in upgrades.into_iter().enumerate() {
        assert_eq!(key(&CPUSVN, change), Ok(first), "{index}");
    }
    let others: [Change; 9] = [
        |secs, _| secs.mrsigner[31] = 1,
        |secs, _| secs.isvprodid = 1,
        |secs, _| secs.attributes.flags = AttributesFlags::DEBUG,
        |_, request| request.isvsvn = 4,
        |_, request| request.cpusvn = CPUSVN,
        |_, request| request.keyid[31] = 1,
        |_, request| request.keypolicy = Keypolicy::MRENCLAVE,
        |_, request| request.attributemask[0] = 4,
        |_, request| request.keyname = Keyname::Report as u16,
    ];
    for (index, change) in others.into_iter().enumerate() {
        assert_ne!(key(&CPUSVN, change).unwrap(), first, "{index}");
    }
    let by_measurement: Change = |_, request| request.keypolicy = Keypolicy::MRENCLAVE;
    let of_another: Change = |secs, request| {
        (secs.mrenclave[0], request.keypolicy) = (1, Keypolicy::MRENCLAVE);
    };
    assert_ne!(key(&CPUSVN, by_measurement), key(&CPUSVN, of_another));
}

#[test]
fn later_versions_and_privileged_keys_are_refused() {
    let cases: [(Change, _); 5] = [
        (|_, it| it.isvsvn = 6, ErrorCode::InvalidIsvsvn),
        (|_, it| it.cpusvn[15] = 3, ErrorCode::InvalidCpusvn),
        (|_, it| it.keyname = 0, ErrorCode::InvalidAttribute),
        (|_, it| it.keyname = 2, ErrorCode::InvalidAttribute),
        (|_, it| it.keyname = 5, ErrorCode::InvalidKeyname),
    ];
    for (change, error) in cases {
        assert_eq!(key(&CPUSVN, change), Err(error));
    }
    for (at, is_reserved) in [(2, true), (4, false), (6, true), (75, false), (511, true)] {
        let mut bytes = [0; 512];
        bytes[at] = 4;
        let request = Keyrequest::try_copy_from(&bytes).unwrap();
        assert_eq!(is_well_formed(&request), !is_reserved, "{at}");
    }
}

#[test]
fn a_report_holds_only_for_its_target_and_unchanged() {
    let [target, other] = [1, 2].map(|byte| Targetinfo {
        measurement: [byte; 32],
        ..Targetinfo::default()
    });
    let report = ereport(&Secs::default(), &CPUSVN, &target, &[7; 64]);
    assert!(is_for(&target, &report) && !is_for(&other, &report));
    let good: &[u8] = report.as_ref();
    for at in 0..good.len() {
        let mut bytes = good.to_vec();
        bytes[at] ^= 1;
        let report = Report::try_copy_from(&bytes).unwrap();
        assert!(!is_for(&target, &report), "{at}");
    }
}
