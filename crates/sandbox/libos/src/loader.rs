//! Loads the program and its interpreter, and builds its first stack.

use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;

use limen_protocol::layout::TEXT;
use limen_protocol::reply::Kind;
use linux_raw_sys::auxvec::*;
use linux_raw_sys::elf::*;
use linux_raw_sys::general::*;

use crate::cpu::{self, Frame};
use crate::elf::{self, ET_EXEC, Layout, Malformed, Source, require};
use crate::files::file::File;
use crate::kernel::BOOT;
use crate::procfs::card;
use crate::runtime::fatal;
use crate::sys::paths::{self, PathRef};
use crate::sys::{self, memory};
use crate::task::handler::{self, USER_END};
use crate::task::thread;
use crate::user::{self, Buffers};
use crate::{Errno, PAGE, platform, space};

/// Linux's limits: scripts in a chain, and a script's first line.
const MAX_SCRIPTS: usize = 4;
const FIRST_LINE: usize = 256;
/// The first thread's stack follows `ulimit -s` within these bounds.
const STACK: [u64; 2] = [128 << 10, 1 << 30];
const STACK_GUARD: usize = 1 << 20;

pub enum Failure {
    Call(Errno),
    /// What `execve` gives, and the reason.
    Format(Errno, &'static str),
}

impl From<Failure> for Errno {
    fn from(failure: Failure) -> Self {
        let (Failure::Call(errno) | Failure::Format(errno, _)) = failure;
        errno
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Call(errno)
    }
}

impl From<Malformed> for Failure {
    fn from(Malformed(why): Malformed) -> Self {
        Self::Format(Errno::ENOEXEC, why)
    }
}

type Result<T> = core::result::Result<T, Failure>;

/// A program's file, with its first bytes.
struct Executable {
    file: Rc<File>,
    size: usize,
    head: Vec<u8>,
}

/// An ELF file that has been checked.
struct Elf {
    executable: Executable,
    layout: Layout,
}

/// A program that can be started.
pub struct Program {
    path: Vec<u8>,
    arguments: Vec<Vec<u8>>,
    environment: Vec<Vec<u8>>,
    main: Elf,
    interpreter: Option<Elf>,
}

/// An ELF file in memory.
struct Image {
    /// What was added to its addresses.
    bias: usize,
    entry: usize,
    headers: usize,
    header_count: usize,
    stack_is_code: bool,
}

impl Source for Executable {
    type Error = Failure;

    fn size(&self) -> usize {
        self.size
    }

    fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = alloc::vec![0; len];
        let to = Buffers::one(bytes.as_mut_ptr() as usize, len)?;
        require(self.file.read(&to, offset as u64)? == len, elf::CUT)?;
        Ok(bytes)
    }
}

/// The size of a file of the host's, if it may be run.
fn program_size(file: &Rc<File>) -> crate::Result {
    let size = sys::io::seek(file, 0, SEEK_END)?;
    paths::check_access(file, X_OK)?;
    Ok(size)
}

impl Executable {
    fn named(path: &[u8]) -> Result<Self> {
        Self::open(&PathRef::named(AT_FDCWD, path.to_vec(), true)?)
    }

    fn open(place: &PathRef) -> Result<Self> {
        let follow = if place.follow == 0 { 0 } else { O_NOFOLLOW };
        let file = place.open(O_RDONLY | O_NONBLOCK | follow, 0)?;
        if file.kind != Kind::File {
            return Err(Failure::Format(Errno::EACCES, "it is not a regular file"));
        }
        let size = platform::view::program_size(&file).unwrap_or_else(|| program_size(&file))?;
        let mut executable = Self {
            file,
            size,
            head: Vec::new(),
        };
        executable.head = executable.read(0, size.min(FIRST_LINE))?;
        Ok(executable)
    }

    fn map_segment(&self, segment: &Elf_Phdr, bias: usize) -> Result<()> {
        let has = |flag, protection| {
            if segment.p_flags & flag != 0 {
                protection
            } else {
                0
            }
        };
        let protection = has(PF_R, PROT_READ) | has(PF_W, PROT_WRITE) | has(PF_X, PROT_EXEC);
        let (address, flags) = (segment.p_vaddr.wrapping_add(bias), MAP_PRIVATE | MAP_FIXED);
        let (start, file_end) = (address & !(PAGE - 1), address + segment.p_filesz);
        let (mut mapped, end) = (start, address + segment.p_memsz);
        if segment.p_filesz > 0 {
            mapped = file_end.next_multiple_of(PAGE);
            let offset = segment.p_offset & !(PAGE - 1);
            memory::map_file(start, mapped - start, protection, flags, &self.file, offset)?;
            if end > file_end && protection & PROT_WRITE != 0 {
                user::write_all(file_end, &[0u8; PAGE][..mapped - file_end])?;
            }
        }
        if end > mapped {
            space::map(mapped, end - mapped, protection, flags)?;
        }
        Ok(())
    }

    fn check(self) -> Result<Elf> {
        let layout = Layout::of(&self, &self.head, USER_END)?;
        Ok(Elf {
            executable: self,
            layout,
        })
    }
}

impl Elf {
    fn load(&self) -> Result<Image> {
        let Layout {
            header,
            segments,
            span,
            align,
            ..
        } = &self.layout;
        let (low, high, align) = (span.start, span.end, *align);
        let of_kind = |kind| segments.iter().filter(move |it| it.p_type == kind);
        let (len, flags) = (
            (high - low).next_multiple_of(PAGE),
            MAP_PRIVATE | MAP_NORESERVE,
        );
        let bias = if header.e_type == ET_EXEC {
            let taken = |_| Failure::Format(Errno::ENOMEM, "its fixed addresses cannot be had");
            space::map(low, len, PROT_NONE, flags | MAP_FIXED_NOREPLACE).map_err(taken)?;
            0
        } else {
            let start = space::map(0, len + align - PAGE, PROT_NONE, flags)?;
            start.next_multiple_of(align).wrapping_sub(low)
        };
        of_kind(PT_LOAD).try_for_each(|segment| self.executable.map_segment(segment, bias))?;

        let holder =
            of_kind(PT_LOAD).find(|it| header.e_phoff.wrapping_sub(it.p_offset) < it.p_filesz);
        let headers = holder.map_or(0, |it| it.p_vaddr + (header.e_phoff - it.p_offset));
        let entry = header.e_entry.wrapping_add(bias);
        require(
            (1..USER_END).contains(&entry),
            "its entry point is no address",
        )?;
        Ok(Image {
            bias,
            entry,
            headers: headers.wrapping_add(bias),
            header_count: segments.len(),
            stack_is_code: of_kind(PT_GNU_STACK).any(|it| it.p_flags & PF_X != 0),
        })
    }
}

/// Builds the first stack, and gives its pointer.
fn build_stack(start: &Program, program: &Image, base: usize) -> Result<usize> {
    let (path, arguments, environment) = (&start.path[..], &start.arguments, &start.environment);
    let texts = || arguments.iter().chain(environment).map(Vec::as_slice);
    let (mut strings, mut offsets) = (Vec::<u8>::new(), Vec::new());
    for text in texts().chain([path, b"x86_64"]) {
        offsets.push(strings.len());
        strings.extend(text.iter().chain(&[0]));
    }
    offsets.push(strings.len());
    strings.extend(
        [cpu::random(), cpu::random(), 0]
            .map(u64::to_ne_bytes)
            .as_flattened(),
    );

    let limit = sys::stack_limit().clamp(STACK[0], STACK[1]) as usize;
    let size = limit
        .max(4 * (strings.len() + 8 * offsets.len()))
        .next_multiple_of(PAGE);
    let flags = MAP_PRIVATE | MAP_NORESERVE | MAP_STACK;
    let bottom = space::map(0, STACK_GUARD + size, PROT_NONE, flags)? + STACK_GUARD;
    let code = if program.stack_is_code { PROT_EXEC } else { 0 };
    memory::limited(platform::protect(
        bottom,
        size,
        PROT_READ | PROT_WRITE | code,
    ))?;
    let strings_at = bottom + size - strings.len();
    user::write_all(strings_at, &strings)?;

    let mut addresses = offsets.iter().map(|offset| strings_at + offset);
    let mut words = alloc::vec![arguments.len()];
    for count in [arguments.len(), environment.len()] {
        words.extend(addresses.by_ref().take(count).chain([0]));
    }
    let named = [AT_EXECFN, AT_PLATFORM, AT_RANDOM]
        .into_iter()
        .zip(addresses);
    let passed_on = [AT_HWCAP, AT_HWCAP2, AT_CLKTCK].map(|key| (key, BOOT.auxiliary(key)));
    let [[uid, euid, _], [gid, egid, _]] = sys::ids().map(|ids| ids.map(|id| id as usize));
    let own = [
        (AT_PHDR, program.headers),
        (AT_PHENT, size_of::<Elf_Phdr>()),
        (AT_PHNUM, program.header_count),
        (AT_PAGESZ, PAGE),
        (AT_BASE, base),
        (AT_ENTRY, program.entry),
        (AT_MINSIGSTKSZ, handler::FRAME_SIZE),
        (AT_FLAGS, 0),
        (AT_UID, uid),
        (AT_EUID, euid),
        (AT_GID, gid),
        (AT_EGID, egid),
        (AT_SECURE, (uid != euid || gid != egid).into()),
        (AT_NULL, 0),
    ];
    let auxv = words.len();
    words.extend(
        named
            .chain(passed_on)
            .chain(own)
            .flat_map(|(key, value)| [key as usize, value]),
    );
    sys::prctl::AUXV.replace(words[auxv..].into());
    space::FIRST_STACK.replace(bottom - STACK_GUARD..bottom + size);
    let pointer = (strings_at - 8 * words.len()) & !15;
    user::write_all(pointer, &words)?;
    let ends = [0, arguments.len(), arguments.len() + environment.len()];
    let layout = card::Layout {
        entry: program.entry,
        stack: pointer,
        strings: ends.map(|index| strings_at + offsets[index]),
    };
    let auxv = pointer + 8 * auxv..pointer + 8 * words.len();
    card::set_program(&start.main.executable.file, layout, auxv);
    Ok(pointer)
}

impl Program {
    /// Opens and checks all that it takes, with `current` naming any interpreter at hand.
    pub fn find(
        place: &PathRef,
        path: Vec<u8>,
        mut arguments: Vec<Vec<u8>>,
        environment: Vec<Vec<u8>>,
        current: &mut Vec<u8>,
    ) -> Result<Self> {
        current.clone_from(&path);
        let (mut executable, mut scripts) = (Executable::open(place)?, 0);
        while let Some(words) = elf::script(&executable.head).transpose()? {
            scripts += 1;
            if scripts > MAX_SCRIPTS {
                return Err(Failure::Format(Errno::ELOOP, "scripts nest too deeply"));
            }
            let script = core::mem::replace(current, words[0].clone());
            arguments.splice(..arguments.len().min(1), words.into_iter().chain([script]));
            executable = Executable::named(current)?;
        }
        let main = executable.check()?;
        let interpreter = main.layout.interpreter.as_ref().map(|name| {
            let own = core::mem::replace(current, name.clone());
            Executable::named(name)?.check().inspect(|_| *current = own)
        });
        let interpreter = interpreter.transpose()?;
        Ok(Self {
            path,
            arguments,
            environment,
            main,
            interpreter,
        })
    }

    /// Loads it, and makes the frame that of its start.
    pub fn start(self, frame: &mut Frame) -> Result<()> {
        let main = self.main.load()?;
        let interpreter = self.interpreter.as_ref().map(Elf::load).transpose()?;
        let (base, entry) = interpreter.map_or((0, main.entry), |it| (it.bias, it.entry));
        *frame = Frame::default();
        let registers = &mut frame.registers;
        // Interrupts are enabled, and bit 1 is always set.
        (registers.rip, registers.rflags) = (entry, 0x202);
        registers.rsp = build_stack(&self, &main, base)?;

        let name = self.path.rsplit(|&byte| byte == b'/').next().unwrap_or(&[]);
        sys::set_name(thread::current(), name);
        card::set_current(true);
        Ok(())
    }
}

/// The first program's path. Call before the process has a delegate, which brings another region.
pub fn first_path() -> Vec<u8> {
    let mut path = alloc::vec![0; TEXT];
    platform::region().program().read(0, &mut path);
    path.truncate(path.iter().position(|&byte| byte == 0).unwrap_or(0));
    // A script sees its path as it was typed.
    let typed = BOOT.arguments.first().filter(|it| it.contains(&b'/'));
    typed.map_or(path, |it| it.to_vec())
}

/// Makes the first thread's frame that of the program's start, or ends the run as a shell would.
pub fn start_first(frame: &mut Frame, path: Vec<u8>) {
    let mut current = path.clone();
    let [arguments, mut environment]: [Vec<_>; 2] = [&BOOT.arguments, &BOOT.environment]
        .map(|texts| texts.iter().map(|it| it.to_vec()).collect());
    environment.extend(platform::await_secrets());
    let start = || {
        let place = PathRef::named(AT_FDCWD, path.clone(), true)?;
        Program::find(&place, path.clone(), arguments, environment, &mut current)?.start(frame)
    };
    start().unwrap_or_else(|failure| {
        let (status, why) = match failure {
            Failure::Call(errno) if errno == Errno::ENOENT => (127, sys::describe(errno)),
            Failure::Call(errno) => (126, sys::describe(errno)),
            Failure::Format(_, why) => (126, why),
        };
        let [path, current] = [&path, &current].map(|it| String::from_utf8_lossy(it));
        if path == current {
            fatal(status, format_args!("cannot run {path}: {why}"));
        }
        fatal(
            status,
            format_args!("cannot run {path}: its interpreter {current}: {why}"),
        )
    });
}
