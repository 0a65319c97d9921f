//! Seldom-used questions about a file.

use limen_policy::view::walk::Last;
use limen_protocol::request;

use super::Call;
use crate::fault::Result;
use crate::sys::{self, fd, input, output, word};

const SYS_CACHESTAT: libc::c_long = 451;
const AT_HANDLE_FID: u32 = 0x200;
const MAX_HANDLE_SIZE: u32 = 128;

impl Call<'_> {
    pub(super) fn sync_all(&self, _: request::SyncAll) -> Result<()> {
        self.offload_if(true)?;
        rustix::fs::sync();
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
        let flags = word(libc::AT_EMPTY_PATH) | u64::from(args.at & AT_HANDLE_FID);
        // The size of the rest comes first, and then its type.
        let (mut handle, mut mount) = ([MAX_HANDLE_SIZE; 2 + MAX_HANDLE_SIZE as usize / 4], 0u32);
        let words = [
            fd(&file),
            input(c""),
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
