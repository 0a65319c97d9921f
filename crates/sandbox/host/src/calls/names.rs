//! Calls that add, move or remove a folder's entries.
//!
//! Each is made on the folder's descriptor and one name, which the kernel does
//! not follow. So whatever the name is by then, only that folder changes.

use limen_protocol::call::CWD;

use limen_protocol::request;
use rustix::fs::{AtFlags, FileType, RenameFlags, linkat, mkdirat, mknodat, symlinkat};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::{Call, permissions};
use crate::fault::{Result, fail};
use crate::sys::int;
use limen_policy::fs::file::Storage;
use limen_policy::view::change::{Change, refuse_set_id};
use limen_policy::view::walk::{Entry, Found, Last};

impl Call<'_> {
    /// A socket is granted by its name, so the host's must keep theirs. As no call moves
    /// one, none can be put under a name between this check and the call either.
    fn need_movable(&self, file: Option<&Found>) -> Result<()> {
        match file.map(|file| &file.meta) {
            Some(meta)
                if meta.kind == FileType::Socket && !self.view().policy.unix.is_own(meta) =>
            {
                fail(Errno::ACCESS)
            }
            _ => Ok(()),
        }
    }

    /// Checks that an entry may be made, and gives it with the folder to make it in.
    pub(super) fn vacant(&self, entry: Entry, is_folder: bool) -> Result<Entry> {
        if entry.found.is_some() {
            return fail(Errno::EXIST);
        }
        self.view().need_entry("creating", &entry, is_folder)?;
        if !is_folder {
            self.view().need_file_entry(&entry)?;
        }
        let folder = self.view().writable_folder(&entry)?;
        Ok(Entry { folder, ..entry })
    }

    /// Where the second path of `Rename` or `Link` ends. The first has been checked.
    fn second_entry(&self, dir: u32, len: usize) -> Result<Entry> {
        let origin = match dir {
            CWD => Some(self.cwd()),
            number => self
                .process
                .handles
                .get(number)
                .map(|folder| folder.file.clone()),
        };
        let path = self.text(self.request.path_len(), len)?;
        self.resolve(origin.ok_or(Errno::BADF.into()), &path, Last::Entry)
    }

    pub(super) fn mkdir(&self, request::Mkdir { mode }: request::Mkdir) -> Result<()> {
        let entry = self.vacant(self.entry(Last::Entry)?, true)?;
        mkdirat(&entry.folder, entry.spelling(), permissions(mode))?;
        Ok(())
    }

    pub(super) fn mknod(&self, request::Mknod { mode }: request::Mknod) -> Result<()> {
        let kind = match mode & libc::S_IFMT {
            0 | libc::S_IFREG => FileType::RegularFile,
            libc::S_IFIFO => FileType::Fifo,
            libc::S_IFCHR | libc::S_IFBLK | libc::S_IFSOCK | libc::S_IFDIR => {
                return fail(Errno::PERM);
            }
            _ => return fail(Errno::INVAL),
        };
        refuse_set_id(permissions(mode))?;
        let entry = self.vacant(self.entry(Last::Entry)?, false)?;
        mknodat(&entry.folder, entry.spelling(), kind, permissions(mode), 0)?;
        Ok(())
    }

    pub(super) fn symlink(&self, request::Symlink { text_len }: request::Symlink) -> Result<()> {
        let entry = self.entry(Last::Entry)?;
        let text = self.text(self.request.path_len(), text_len)?;
        let entry = self.vacant(entry, false)?;
        symlinkat(text, &entry.folder, entry.spelling())?;
        Ok(())
    }

    pub(super) fn unlink(&self, request::Unlink { at }: request::Unlink) -> Result<()> {
        let flags = match int(at.into()) {
            0 => AtFlags::empty(),
            libc::AT_REMOVEDIR => AtFlags::REMOVEDIR,
            _ => return fail(Errno::INVAL),
        };
        let entry = self.entry(Last::Entry)?;
        let found = entry.found.as_ref().ok_or(Errno::NOENT)?;
        // A server removes its own socket or its last run's, but not one that the host serves.
        if !self.is_granted_socket(&entry)
            || self
                .view()
                .policy
                .unix
                .is_the_hosts(&found.file, &found.meta)
        {
            self.view().need_entry("removing", &entry, false)?;
        }
        self.view().unlink(&entry, flags)
    }

    pub(super) fn rename(&self, args: request::Rename) -> Result<()> {
        let flags = RenameFlags::from_bits_retain(args.flags);
        // A whiteout would be a device.
        if !(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE).contains(flags) {
            return fail(Errno::INVAL);
        }
        let (old, new) = (
            self.entry(Last::Entry)?,
            self.second_entry(args.to_dir.0, args.to_len)?,
        );
        if old.is_dots() || (new.is_dots() && flags != RenameFlags::NOREPLACE) {
            return fail(Errno::BUSY);
        }
        if !new.is_dots() {
            old.found.as_ref().ok_or(Errno::NOENT)?;
        }
        if flags == RenameFlags::NOREPLACE && new.found.is_some() {
            return fail(Errno::EXIST);
        }
        self.view().need_entry("moving", &old, false)?;
        self.view().need_entry("creating", &new, false)?;
        self.need_movable(old.found.as_ref())?;
        self.need_movable(
            new.found
                .as_ref()
                .filter(|_| flags.contains(RenameFlags::EXCHANGE)),
        )?;
        self.view().rename(&old, &new, flags)
    }

    pub(super) fn link(&self, args: request::Link) -> Result<()> {
        let old = match int(args.at.into()) & libc::AT_SYMLINK_FOLLOW {
            0 => self.subject(Last::Keep)?,
            _ => self.subject(Last::Follow)?,
        };
        let new = self.vacant(self.second_entry(args.to_dir.0, args.to_len)?, false)?;
        // As in Linux, this comes before any question of access.
        if old.file.storage == Storage::Proc {
            return fail(Errno::XDEV);
        }
        self.view().need_same_overlay(&old.file, &new.folder)?;
        // Under its new name it would be writable.
        let old = self.view().writable(old, Change::Attributes)?;
        let (folder, name) = (&self.view().descriptors, DecInt::from_fd(&old.file));
        self.need_movable(Some(&old))?;
        // It may be a file with no name, which the sandbox has made by itself.
        refuse_set_id(old.meta.mode)?;
        self.view().note_link(&old, &new.folder)?;
        linkat(
            folder,
            name,
            &new.folder,
            new.spelling(),
            AtFlags::SYMLINK_FOLLOW,
        )?;
        Ok(())
    }
}
