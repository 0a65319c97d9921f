//! An enclave's pages, and their measurement.

use std::io::{self, BufWriter};

use anyhow::{Context, Result, ensure};
use limen_protocol::enclave::{Config, HEAP, PAGE, area};
use limen_protocol::plan::Kind;
use limen_protocol::size;
use object::{Object, ObjectSegment};
use sgx_isa::{PageType, SecinfoFlags, Tcs};
use sgxs::sgxs::{CanonicalSgxsWriter, MeasECreate, SecinfoTruncated};
use sha2::{Digest, Sha256};

use crate::{Hash, Terms};

/// Pages in an SSA frame.
pub const FRAME_PAGES: u32 = 1;

/// Pages that are alike.
pub struct Segment {
    pub start: usize,
    pub len: usize,
    pub kind: Kind,
    pub access: SecinfoFlags,
    /// What they start with; the rest is zeroes.
    pub bytes: Vec<u8>,
}

impl Segment {
    fn measured(start: usize, len: usize, access: SecinfoFlags, bytes: &[u8]) -> Self {
        let (kind, bytes) = (Kind::Measured, bytes.to_vec());
        Self {
            start,
            len,
            kind,
            access,
            bytes,
        }
    }

    pub fn flags(&self) -> SecinfoFlags {
        let kind = if self.kind == Kind::Tcs {
            PageType::Tcs
        } else {
            PageType::Reg
        };
        self.access | kind.into()
    }
}

/// All pages of an enclave whose base is 0, in rising order.
pub struct Layout {
    pub(crate) size: u64,
    pub(crate) is_debug: bool,
    pub(crate) product: u16,
    pub(crate) security_version: u16,
    pub(crate) segments: Vec<Segment>,
}

/// The image in memory at `base`, relocated.
fn place(image: &object::File, base: usize, len: usize) -> Result<Vec<Segment>> {
    let (mut memory, mut access) = (vec![0; len], vec![SecinfoFlags::R; len / PAGE]);
    for segment in image.segments() {
        let (start, data, allowed) = (
            size(segment.address()),
            segment.data()?,
            segment.permissions(),
        );
        memory[start..][..data.len()].copy_from_slice(data);
        for page in &mut access[start / PAGE..(start + size(segment.size())).div_ceil(PAGE)] {
            page.set(
                SecinfoFlags::W,
                page.contains(SecinfoFlags::W) || allowed.writable(),
            );
            page.set(
                SecinfoFlags::X,
                page.contains(SecinfoFlags::X) || allowed.executable(),
            );
        }
    }
    for (at, relocation) in image.dynamic_relocations().into_iter().flatten() {
        let is_relative = relocation.target() == object::RelocationTarget::Absolute;
        ensure!(is_relative, "the image needs a symbol from elsewhere");
        let value = (base as u64).wrapping_add_signed(relocation.addend());
        memory[size(at)..][..8].copy_from_slice(&value.to_le_bytes());
    }
    let mut at = 0;
    let segment = |run: &[SecinfoFlags]| {
        let (start, len) = (at, run.len() * PAGE);
        at += len;
        Segment::measured(base + start, len, run[0], &memory[start..at])
    };
    Ok(access.chunk_by(PartialEq::eq).map(segment).collect())
}

/// A thread's stacks, its own data, its SSA and its TCS.
fn thread(start: usize, entry: u64) -> [Segment; 3] {
    let zeroes = |from: usize, to: usize| {
        Segment::measured(
            start + from,
            to - from,
            SecinfoFlags::R | SecinfoFlags::W,
            &[],
        )
    };
    let local = (start + area::LOCAL) as u64;
    let tcs = Tcs {
        ossa: (start + area::SSA) as u64,
        nssa: limen_protocol::split(area::FRAMES as u64).0,
        oentry: entry,
        ofsbasgx: local,
        ogsbasgx: local,
        fslimit: 0xfff,
        gslimit: 0xfff,
        ..Tcs::default()
    };
    [
        zeroes(area::HANDLER_STACK.start, area::HANDLER_STACK.end),
        zeroes(area::STACK.start, area::TCS),
        Segment {
            kind: Kind::Tcs,
            ..Segment::measured(start + area::TCS, PAGE, SecinfoFlags::empty(), tcs.as_ref())
        },
    ]
}

impl Layout {
    /// Lays out `image`, which is [`IMAGE`](crate::IMAGE), as `limen_protocol::enclave` describes.
    pub fn new(image: &[u8], terms: &Terms) -> Result<Self> {
        let image = object::File::parse(image).context("the enclave's image is damaged")?;
        let end = image.segments().map(|it| it.address() + it.size()).max();
        let image_len = size(end.unwrap_or(0)).next_multiple_of(PAGE);
        let terms_len = (terms.records.len() + 1).next_multiple_of(PAGE);
        let (whole, areas_len) = (size(terms.size), terms.threads * area::SIZE);
        let map_len = (whole / PAGE).next_multiple_of(PAGE);
        ensure!(
            areas_len + image_len + terms_len + map_len < whole / 2,
            "the enclave is too small for its processors and pins; raise --enclave-size (enclave.size in a manifest)"
        );
        let areas = whole - areas_len;
        let base = areas - image_len;
        let records = base - PAGE - terms_len;
        let config = Config {
            image: base as u64,
            size: terms.size,
            heap_end: (records - map_len) as u64,
            terms: records as u64,
            terms_len: terms.records.len() as u64,
            areas: areas as u64,
            threads: terms.threads as u64,
            signals: terms.signals,
            insecure: terms.insecure,
        };
        let config = config.words().map(u64::to_le_bytes);
        let all = SecinfoFlags::R | SecinfoFlags::W | SecinfoFlags::X;
        let mut segments = vec![
            Segment {
                kind: Kind::Heap,
                ..Segment::measured(HEAP, records - HEAP, all, &[])
            },
            Segment::measured(records, terms_len, SecinfoFlags::R, &terms.records),
            Segment::measured(base - PAGE, PAGE, SecinfoFlags::R, config.as_flattened()),
        ];
        segments.extend(place(&image, base, image_len)?);
        let entry = base as u64 + image.entry();
        segments.extend(
            (areas..whole)
                .step_by(area::SIZE)
                .flat_map(|start| thread(start, entry)),
        );
        Ok(Self {
            size: terms.size,
            is_debug: terms.is_debug(),
            product: terms.product,
            security_version: terms.security_version,
            segments,
        })
    }

    /// Writes the enclave as an SGX stream, which is what the CPU hashes as it is built.
    pub fn write_stream(&self, to: &mut impl io::Write) -> Result<()> {
        let create = MeasECreate {
            ssaframesize: FRAME_PAGES,
            size: self.size,
        };
        let mut stream = CanonicalSgxsWriter::new(to, create, true)?;
        for segment in &self.segments {
            let (mut bytes, flags) = (&segment.bytes[..], segment.flags());
            let data = (segment.kind != Kind::Heap).then_some(&mut bytes);
            let (count, start) = (segment.len / PAGE, Some(segment.start as u64));
            stream.write_pages(data, count, start, SecinfoTruncated { flags })?;
        }
        Ok(())
    }

    /// MRENCLAVE.
    pub fn measure(&self) -> Result<Hash> {
        let mut hash = BufWriter::with_capacity(1 << 16, Sha256::new());
        self.write_stream(&mut hash)?;
        let hash = hash.into_inner().map_err(io::IntoInnerError::into_error)?;
        Ok(hash.finalize().into())
    }
}
