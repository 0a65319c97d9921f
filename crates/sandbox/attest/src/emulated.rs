//! EGETKEY and EREPORT for a CPU without SGX.
//!
//! Which requests are refused, and which fields a key depends on, is as Intel's manual has it. But
//! there is no secret in the derivation, so anyone can compute each key. A report's MAC is a
//! hash, where a CPU uses AES-CMAC.

use sgx_isa::{
    AttributesFlags, ErrorCode, Keyname, Keypolicy, Keyrequest, Report, Secs, Targetinfo,
};
use sha2::{Digest, Sha256};

/// The emulated CPU's security version.
pub const CPUSVN: [u8; 16] = [2; 16];
/// What it was before its last microcode update.
pub const OLD_CPUSVN: [u8; 16] = [1; 16];

/// A CPU chooses this anew at each boot.
const REPORT_KEY_ID: [u8; 32] = *b"the emulated CPU's report key id";

/// The parts have fixed sizes for each purpose, so no two lists of them give the same bytes.
fn derive(purpose: u8, parts: &[&[u8]]) -> [u8; 16] {
    let mut hash = Sha256::new_with_prefix(b"Limen's emulated CPU");
    hash.update([purpose]);
    parts.iter().for_each(|part| hash.update(part));
    let hash = hash.finalize();
    core::array::from_fn(|at| hash[at])
}

fn report_key(target: &Targetinfo, cpusvn: &[u8; 16], key_id: &[u8; 32]) -> [u8; 16] {
    let miscselect = target.miscselect.bits().to_le_bytes();
    let attributes = target.attributes.as_ref();
    derive(
        b'R',
        &[&target.measurement, attributes, &miscselect, cpusvn, key_id],
    )
}

fn mac(target: &Targetinfo, report: &Report) -> [u8; 16] {
    let key = report_key(target, &report.cpusvn, &report.keyid);
    derive(b'M', &[&key, report.mac_data()])
}

fn seal_key(secs: &Secs, request: &Keyrequest) -> [u8; 16] {
    // No mask gives a debug enclave the keys of one that is not.
    let always = (AttributesFlags::INIT | AttributesFlags::DEBUG).bits();
    let [flags, xfrm] = request.attributemask;
    let chosen = |policy, hash| match request.keypolicy.contains(policy) {
        true => hash,
        false => [0; 32],
    };
    derive(
        b'S',
        &[
            request.as_ref(),
            &secs.isvprodid.to_le_bytes(),
            &(secs.attributes.flags.bits() & (flags | always)).to_le_bytes(),
            &(secs.attributes.xfrm & xfrm).to_le_bytes(),
            &(secs.miscselect.bits() & request.miscmask).to_le_bytes(),
            &chosen(Keypolicy::MRENCLAVE, secs.mrenclave),
            &chosen(Keypolicy::MRSIGNER, secs.mrsigner),
        ],
    )
}

/// Whether EGETKEY takes the request. If not, it raises a general protection fault.
pub fn is_well_formed(request: &Keyrequest) -> bool {
    Keypolicy::from_bits(request.keypolicy.bits()).is_some()
        && request._reserved1 == 0
        && request._reserved2.iter().all(|&byte| byte == 0)
}

/// EGETKEY in the enclave `secs`, on a CPU with that security version.
pub fn egetkey(
    secs: &Secs,
    cpusvn: &[u8; 16],
    request: &Keyrequest,
) -> Result<[u8; 16], ErrorCode> {
    let is_beyond_cpu = request.cpusvn.iter().zip(cpusvn).any(|it| it.0 > it.1);
    match Keyname::try_from(request.keyname) {
        Ok(Keyname::Seal) if is_beyond_cpu => Err(ErrorCode::InvalidCpusvn),
        Ok(Keyname::Seal) if request.isvsvn > secs.isvsvn => Err(ErrorCode::InvalidIsvsvn),
        Ok(Keyname::Seal) => Ok(seal_key(secs, request)),
        Ok(Keyname::Report) => {
            let own = Targetinfo {
                measurement: secs.mrenclave,
                attributes: secs.attributes,
                miscselect: secs.miscselect,
                ..Targetinfo::default()
            };
            Ok(report_key(&own, cpusvn, &request.keyid))
        }
        // The others need attributes with which the emulator makes no enclave.
        Ok(_) => Err(ErrorCode::InvalidAttribute),
        Err(_) => Err(ErrorCode::InvalidKeyname),
    }
}

/// EREPORT in the enclave `secs`, on a CPU with that security version.
pub fn ereport(secs: &Secs, cpusvn: &[u8; 16], target: &Targetinfo, data: &[u8; 64]) -> Report {
    let mut report = Report {
        cpusvn: *cpusvn,
        miscselect: secs.miscselect,
        attributes: secs.attributes,
        mrenclave: secs.mrenclave,
        mrsigner: secs.mrsigner,
        isvprodid: secs.isvprodid,
        isvsvn: secs.isvsvn,
        reportdata: *data,
        keyid: REPORT_KEY_ID,
        ..Report::default()
    };
    report.mac = mac(target, &report);
    report
}

/// What the enclave `target` finds when it checks a report's MAC with its report key.
pub fn is_for(target: &Targetinfo, report: &Report) -> bool {
    report.mac == mac(target, report)
}
