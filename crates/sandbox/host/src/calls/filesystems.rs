//! Seldom-used questions about a file.

use std::ffi::CString;

use limen_policy::fs::file::proc_fd_path;
use limen_policy::view::walk::Last;
use limen_protocol::request;
use rustix::fs::FileType;
use rustix::io::Errno;

use super::Call;
use crate::fault::{Result, fail};
use crate::sys::{self, fd, input, output, word};

const SYS_CACHESTAT: libc::c_long = 451;
/// `AT_HANDLE_FID` and `AT_HANDLE_CONNECTABLE`.
const HANDLE_KINDS: u32 = 0x202;
const MAX_HANDLE_SIZE: u32 = 128;

impl Call<'_> {
    pub(super) fn sync_all(&self, _: request::SyncAll) -> Result<()> {
        self.offload_if(true)?;
        rustix::fs::sync();
        Ok(())
    }

    pub(super) fn set_signal(&self, args: request::SetSignal) -> Result<()> {
        // Other files' signals come from `O_ASYNC`, which the library OS serves.
        if !matches!(
            self.handle()?.file_type,
            FileType::RegularFile | FileType::Directory
        ) {
            return Ok(());
        }
        let [get_owner, set_signal] = [libc::F_GETOWN, sys::F_SETSIG].map(word);
        // SAFETY: these commands take a number.
        unsafe {
            // The run must not choose what a stranger gets.
            let owner = sys::int(
                self.numeric(libc::SYS_fcntl, [get_owner, 0, 0])
                    .map_err(|_| Errno::PERM)?,
            );
            if owner != 0 && self.view().ids.member(owner).is_none() {
                return fail(Errno::PERM);
            }
            self.numeric(libc::SYS_fcntl, [set_signal, word(args.signal), 0])?;
        }
        Ok(())
    }

    pub(super) fn cachestat(&self, args: request::Cachestat) -> Result<()> {
        let (file, range) = (fd(self.handle()?), [args.offset, args.len]);
        // SAFETY: it reads `range`, and writes five words, which fit the buffer.
        unsafe { sys::call(SYS_CACHESTAT, [file, input(&range), self.out(), 0]) }?;
        Ok(())
    }

    pub(super) fn name_to_handle(&self, args: request::NameToHandle) -> Result<usize> {
        let follows = u64::from(args.at) & word(libc::AT_SYMLINK_FOLLOW) != 0;
        let file = self
            .subject(if follows { Last::Follow } else { Last::Keep })?
            .file;
        // A connectable handle needs a path.
        let path = CString::new(proc_fd_path(&file)).map_err(|_| Errno::INVAL)?;
        let flags = word(libc::AT_SYMLINK_FOLLOW) | u64::from(args.at & HANDLE_KINDS);
        // The size of the rest comes first, and then its type.
        let (mut handle, mut mount) = ([MAX_HANDLE_SIZE; 2 + MAX_HANDLE_SIZE as usize / 4], 0u32);
        let words = [
            word(libc::AT_FDCWD),
            input(&*path),
            output(&mut handle),
            output(&mut mount),
            flags,
        ];
        // SAFETY: the path is a C string, `handle` says how much room it has, and `mount` is an int.
        unsafe { sys::call(libc::SYS_name_to_handle_at, words) }?;
        let bytes: Vec<_> = [mount]
            .iter()
            .chain(&handle)
            .flat_map(|it| it.to_ne_bytes())
            .collect();
        Ok(self.give(&bytes, 12 + handle[0] as usize))
    }
}
