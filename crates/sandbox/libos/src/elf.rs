//! Checks a program's file before any of it is mapped.
//!
//! This uses nothing else of the crate, so that `limen-fuzz` can compile it too.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::elf::*;

const PAGE: usize = 4096;
/// Linux's limits on the program headers' size, and on a path.
const MAX_HEADERS: usize = 65536;
const PATH_MAX: usize = 4096;
pub const ET_EXEC: u16 = 2;
pub const CUT: &str = "the file is cut short";

/// Why a file is no program.
#[derive(Debug)]
pub struct Malformed(pub &'static str);

pub fn require(condition: bool, otherwise: &'static str) -> Result<(), Malformed> {
    condition.then_some(()).ok_or(Malformed(otherwise))
}

/// A file.
pub trait Source {
    type Error: From<Malformed>;

    fn size(&self) -> usize;
    /// Exactly these bytes, which lie within its size.
    fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>, Self::Error>;
}

fn holds(file: &impl Source, offset: usize, len: usize) -> bool {
    offset
        .checked_add(len)
        .is_some_and(|end| end <= file.size())
}

fn read<S: Source>(file: &S, offset: usize, len: usize) -> Result<Vec<u8>, S::Error> {
    require(holds(file, offset, len), CUT)?;
    file.read(offset, len)
}

/// # Safety
/// Any bytes must make a `T`.
unsafe fn plain<T>(bytes: &[u8]) -> T {
    assert!(bytes.len() == size_of::<T>());
    // SAFETY: the length is checked, and the caller vouches for the rest.
    unsafe { bytes.as_ptr().cast::<T>().read_unaligned() }
}

/// From a script's first bytes, its interpreter, and its argument if it has one.
pub fn script(head: &[u8]) -> Option<Result<Vec<Vec<u8>>, Malformed>> {
    // Linux would stumble over a byte order mark or a carriage return.
    let head = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head);
    let line = head
        .strip_prefix(b"#!")?
        .split(|byte| b"\n\0".contains(byte))
        .next()?;
    let words = line.trim_ascii().splitn(2, u8::is_ascii_whitespace);
    let words: Vec<_> = words.map(|word| word.trim_ascii().to_vec()).collect();
    Some(require(!words[0].is_empty(), "its #! line names no interpreter").map(|()| words))
}

/// What an ELF file that has been checked asks for.
pub struct Layout {
    pub header: Elf_Ehdr,
    pub segments: Vec<Elf_Phdr>,
    /// The addresses of all that it loads, and their alignment.
    pub span: Range<usize>,
    pub align: usize,
    pub interpreter: Option<Vec<u8>>,
}

fn headers<S: Source>(file: &S, head: &[u8]) -> Result<(Elf_Ehdr, Vec<Elf_Phdr>), S::Error> {
    require(
        head.starts_with(&ELFMAG),
        "it is neither an ELF program nor a #! script",
    )?;
    // SAFETY: ELF's headers are integers with no gaps.
    let header: Elf_Ehdr =
        unsafe { plain(head.get(..size_of::<Elf_Ehdr>()).ok_or(Malformed(CUT))?) };
    let ours = header.e_ident[EI_CLASS] == ELFCLASS && header.e_ident[EI_DATA] == ELFDATA;
    require(
        ours && header.e_machine == EM_CURRENT,
        "it is not a program for x86-64",
    )?;
    require(
        matches!(header.e_type, ET_EXEC | ET_DYN),
        "it is an ELF file, but no program",
    )?;
    let (each, count) = (usize::from(header.e_phentsize), usize::from(header.e_phnum));
    let sound = each == size_of::<Elf_Phdr>() && each * count <= MAX_HEADERS;
    require(sound, "its program headers are malformed")?;
    let bytes = read(file, header.e_phoff, each * count)?;
    // SAFETY: as above.
    let segments = bytes.chunks(each).map(|it| unsafe { plain(it) });
    Ok((header, segments.collect()))
}

fn interpreter<S: Source>(file: &S, segment: &Elf_Phdr) -> Result<Vec<u8>, S::Error> {
    const MALFORMED: &str = "its interpreter's name is malformed";
    require((2..=PATH_MAX).contains(&segment.p_filesz), MALFORMED)?;
    let mut name = read(file, segment.p_offset, segment.p_filesz)?;
    let end = name.iter().position(|&byte| byte == 0);
    name.truncate(end.ok_or(Malformed(MALFORMED))?);
    Ok(name)
}

impl Layout {
    /// Checks a file that starts with `head`, for an address space that ends at `limit`.
    pub fn of<S: Source>(file: &S, head: &[u8], limit: usize) -> Result<Self, S::Error> {
        let (header, segments) = headers(file, head)?;
        let of_kind = |kind| segments.iter().filter(move |it| it.p_type == kind);
        let (mut low, mut high, mut align) = (usize::MAX, 0, PAGE);
        for it in of_kind(PT_LOAD) {
            let end = it.p_vaddr.checked_add(it.p_memsz);
            let sound = end.is_some_and(|end| end <= limit)
                && it.p_filesz <= it.p_memsz
                && it.p_vaddr % PAGE == it.p_offset % PAGE;
            require(sound, "a segment is malformed")?;
            require(
                holds(file, it.p_offset, it.p_filesz) || it.p_filesz == 0,
                CUT,
            )?;
            low = low.min(it.p_vaddr & !(PAGE - 1));
            high = high.max(it.p_vaddr + it.p_memsz);
            if it.p_align.is_power_of_two() && it.p_align <= 1 << 30 {
                align = align.max(it.p_align);
            }
        }
        require(low < high, "it has nothing to load")?;
        let interpreter = of_kind(PT_INTERP).next().map(|it| interpreter(file, it));
        Ok(Self {
            header,
            span: low..high,
            align,
            interpreter: interpreter.transpose()?,
            segments,
        })
    }
}
