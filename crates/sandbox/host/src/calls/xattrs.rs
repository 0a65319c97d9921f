//! Extended attributes, and so access control lists.
//!
//! Root's delegate could set any attribute, such as a file's capabilities or its label. So
//! the program gets what an ordinary user has, whoever runs it.

use limen_policy::fs::file::{Access, FileRef, proc_fd_path};
use limen_protocol::call::{XATTR_NAME, XATTR_VALUE};
use limen_protocol::request;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};
use rustix::io::Errno;

use super::Call;
use super::paths::last;
use crate::fault::{Result, fail};

fn is_readable(file: &FileRef, name: &[u8]) -> bool {
    // Of a folder on the way to a grant, only what `ls -l` shows may be known.
    let is_metadata = name.starts_with(b"system.") || name == b"security.selinux";
    !name.starts_with(b"trusted.") && (is_metadata || file.access >= Access::Read)
}

fn need_writable(name: &[u8]) -> Result<()> {
    if name.starts_with(b"trusted.") || name.starts_with(b"security.") {
        return fail(Errno::PERM);
    }
    Ok(())
}

impl Call<'_> {
    /// The name that follows the path, which has been checked.
    fn attribute_name(&self, len: usize) -> Result<Vec<u8>> {
        if !(1..=XATTR_NAME).contains(&len) {
            return fail(Errno::RANGE);
        }
        self.text(self.request.path_len(), len)
    }

    pub(super) fn get_xattr(&self, args: request::GetXattr) -> Result<usize> {
        let file = self.subject(last(args.at))?.file;
        let name = self.attribute_name(args.name_len)?;
        if !is_readable(&file, &name) {
            return fail(Errno::NODATA);
        }
        let mut value = Vec::with_capacity(XATTR_VALUE);
        getxattr(proc_fd_path(&file), name, spare_capacity(&mut value))?;
        Ok(self.give(&value, XATTR_VALUE))
    }

    pub(super) fn list_xattrs(&self, args: request::ListXattrs) -> Result<usize> {
        let file = self.subject(last(args.at))?.file;
        let mut names = Vec::with_capacity(XATTR_VALUE);
        listxattr(proc_fd_path(&file), spare_capacity(&mut names))?;
        let names = names.split_inclusive(|&byte| byte == 0);
        let shown =
            names.filter(|name| is_readable(&file, name.strip_suffix(b"\0").unwrap_or(name)));
        Ok(self.give(&shown.collect::<Vec<_>>().concat(), XATTR_VALUE))
    }

    pub(super) fn set_xattr(&self, args: request::SetXattr) -> Result<()> {
        let file = self.changeable(args.at)?.file;
        let name = self.attribute_name(args.name_len)?;
        need_writable(&name)?;
        if args.len > XATTR_VALUE {
            return fail(Errno::TOOBIG);
        }
        let value = self.copy(self.request.path_len() + name.len(), args.len);
        let flags = XattrFlags::from_bits_retain(args.flags);
        Ok(setxattr(proc_fd_path(&file), name, &value, flags)?)
    }

    pub(super) fn remove_xattr(&self, args: request::RemoveXattr) -> Result<()> {
        let file = self.changeable(args.at)?.file;
        let name = self.attribute_name(args.name_len)?;
        need_writable(&name)?;
        Ok(removexattr(proc_fd_path(&file), name)?)
    }
}
