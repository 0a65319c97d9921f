//! ECREATE, EADD, EEXTEND and EINIT for a CPU without SGX, with the checks that the driver and
//! the CPU make. The measurement is computed here a second time, from the pages as they arrive,
//! and shares no code with the signer's.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use limen_protocol::enclave::PAGE;
use sgx_isa::{AttributesFlags, Miscselect, PageType, Secinfo, SecinfoFlags, Secs, Sigstruct, Tcs};
use sha2::{Digest, Sha256};

use crate::device::enabled_components;
use crate::load::{Driver, Page, memory_file};
use crate::{hex, signature};

/// What one EEXTEND measures.
const CHUNK: usize = 256;

pub struct Emulated {
    /// The measured pages, at their addresses. After EINIT, the SECS is in the hole at the start.
    file: File,
    secs: Option<Secs>,
    hash: Sha256,
    /// Pages come in rising order, so none comes twice.
    next: u64,
    requests: usize,
}

/// A block of the measurement: an instruction's name, and then its operands.
fn block(name: &str, operands: &[&[u8]]) -> [u8; 64] {
    let (mut block, mut at) = ([0; 64], 8);
    block[..name.len()].copy_from_slice(name.as_bytes());
    for operand in operands {
        block[at..][..operand.len()].copy_from_slice(operand);
        at += operand.len();
    }
    block
}

fn check_tcs(page: &Page, size: u64) -> Result<()> {
    let tcs = Tcs::try_copy_from(&page.0).context("a TCS is one page")?;
    let is_page = |offset: u64| offset % PAGE as u64 == 0 && offset < size;
    let is_well_formed = [tcs.ossa, tcs.ofsbasgx, tcs.ogsbasgx]
        .into_iter()
        .all(is_page)
        && tcs.oentry < size
        && (tcs._reserved1, tcs._reserved2, tcs.cssa) == (0, 0, 0)
        && tcs.flags.is_empty()
        && tcs._reserved3.iter().all(|&byte| byte == 0);
    ensure!(is_well_formed, "EADD failed: a TCS is malformed");
    Ok(())
}

impl Emulated {
    pub fn new() -> Result<Self> {
        let file = memory_file("limen-enclave")?;
        Ok(Self {
            file,
            secs: None,
            hash: Sha256::new(),
            next: 0,
            requests: 0,
        })
    }
}

impl Driver for Emulated {
    fn features(&self) -> (u64, Miscselect) {
        (enabled_components(), Miscselect::EXINFO)
    }

    fn create(&mut self, secs: &Secs) -> Result<()> {
        let attributes = secs.attributes;
        let is_well_formed = secs.size.is_power_of_two()
            && secs.baseaddr % secs.size == 0
            && secs.ssaframesize > 0
            && attributes.flags - AttributesFlags::DEBUG == AttributesFlags::MODE64BIT
            && attributes.xfrm & 3 == 3;
        ensure!(
            is_well_formed && self.secs.is_none(),
            "ECREATE failed: the SECS is malformed"
        );
        let operands = [
            &secs.ssaframesize.to_le_bytes()[..],
            &secs.size.to_le_bytes(),
        ];
        self.hash.update(block("ECREATE", &operands));
        self.file.set_len(secs.size)?;
        self.secs = Some(secs.clone());
        Ok(())
    }

    fn add(
        &mut self,
        offset: u64,
        pages: &[Page],
        info: &Secinfo,
        is_measured: bool,
    ) -> Result<Option<usize>> {
        if offset < self.next {
            return Ok(None);
        }
        // As if signals came: one cuts a request short, and one makes Linux start it over.
        self.requests += 1;
        let (is_cut, is_restarted) = (self.requests % 8 == 1, self.requests % 8 == 5);
        let pages = match is_cut || is_restarted {
            true => &pages[..pages.len().div_ceil(2)],
            false => pages,
        };
        let size = self.secs.as_ref().context("EADD before ECREATE")?.size;
        let (end, flags) = (offset + size_of_val(pages) as u64, info.flags);
        let fits = offset % PAGE as u64 == 0 && end <= size;
        ensure!(fits, "EADD failed: no free pages are at {offset:#x}");
        let is_tcs = flags == PageType::Tcs.into();
        let is_plain = flags.page_type() == PageType::Reg as u8
            && (flags.contains(SecinfoFlags::R) || !flags.contains(SecinfoFlags::W));
        ensure!(is_tcs || is_plain, "EADD failed: the SECINFO is malformed");
        let mut blocks = Vec::with_capacity(64 * pages.len());
        for (page, at) in pages.iter().zip((offset..).step_by(PAGE)) {
            if is_tcs {
                check_tcs(page, size)?;
            }
            blocks.extend(block(
                "EADD",
                &[&at.to_le_bytes(), &flags.bits().to_le_bytes()],
            ));
            if is_measured {
                for (chunk, at) in page.0.chunks(CHUNK).zip((at..).step_by(CHUNK)) {
                    blocks.extend(block("EEXTEND", &[&at.to_le_bytes()]));
                    blocks.extend(chunk);
                }
                self.file.write_all_at(&page.0, at)?;
            }
        }
        self.hash.update(blocks);
        self.next = end;
        Ok((!is_restarted).then_some(pages.len()))
    }

    fn init(self, signed: &Sigstruct) -> Result<OwnedFd> {
        let mut secs = self.secs.context("EINIT before ECREATE")?;
        signature::verify(signed).context("EINIT failed")?;
        let measured: crate::Hash = self.hash.finalize().into();
        ensure!(
            measured == signed.enclavehash,
            "EINIT failed: the enclave measures {}, but {} was signed",
            hex(&measured),
            hex(&signed.enclavehash)
        );
        let (own, theirs) = (secs.attributes, signed.attributes);
        let differences = [
            (own.flags.bits() ^ theirs.flags.bits()) & signed.attributemask[0],
            (own.xfrm ^ theirs.xfrm) & signed.attributemask[1],
            ((secs.miscselect.bits() ^ signed.miscselect.bits()) & signed.miscmask).into(),
        ];
        ensure!(
            differences == [0; 3],
            "EINIT failed: the enclave's attributes are not the signed ones"
        );
        secs.attributes.flags |= AttributesFlags::INIT;
        (secs.mrenclave, secs.mrsigner) = (measured, signature::mrsigner(signed));
        (secs.isvprodid, secs.isvsvn) = (signed.isvprodid, signed.isvsvn);
        self.file.write_all_at(secs.as_ref(), 0)?;
        Ok(self.file.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::build;
    use crate::{IMAGE, Key, Layout, Terms, sign};

    fn small() -> Layout {
        Layout::new(IMAGE, &Terms::debug(Some(32 << 20), 2).unwrap()).unwrap()
    }

    fn refusal(layout: &Layout, signature: &Sigstruct) -> String {
        format!(
            "{:#}",
            build(Emulated::new().unwrap(), layout, signature).unwrap_err()
        )
    }

    #[test]
    fn a_change_in_any_measured_segment_is_refused() {
        let signature = sign(&small(), &Key::Throwaway).unwrap();
        build(Emulated::new().unwrap(), &small(), &signature).unwrap();
        for index in 1..small().segments.len() {
            let mut layout = small();
            let bytes = &mut layout.segments[index].bytes;
            bytes.resize(bytes.len().max(PAGE), 0);
            // In a TCS, this is in the entry point.
            bytes[32] ^= 1;
            assert!(
                refusal(&layout, &signature).contains("was signed"),
                "{index}"
            );
        }
    }

    #[test]
    fn a_change_in_any_byte_of_the_signature_is_refused() {
        let signature = sign(&small(), &Key::Throwaway).unwrap();
        let good: &[u8] = signature.as_ref();
        for at in 0..good.len() {
            let mut bytes = good.to_vec();
            bytes[at] ^= 1;
            assert!(
                signature::verify(&Sigstruct::try_copy_from(&bytes).unwrap()).is_err(),
                "{at}"
            );
        }
    }

    #[test]
    fn the_host_cannot_make_an_enclave_a_debug_one() {
        let mut layout = small();
        layout.is_debug = false;
        let signature = sign(&layout, &Key::Throwaway).unwrap();
        layout.is_debug = true;
        assert!(refusal(&layout, &signature).contains("attributes"));
    }
}
