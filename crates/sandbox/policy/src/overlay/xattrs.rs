//! The extended attributes that go with a copy: the user's own, and ACLs.

use std::collections::BTreeMap;
use std::os::fd::AsFd;

use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};
use rustix::io::{Errno, Result};

use crate::dirs::{despite_mode, proc_fd_path};

/// Linux's limit on a value, and on a list of names.
const MOST: usize = 64 << 10;
const ACL: &[u8] = b"system.posix_acl_";
const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
/// The tags of the entries of an ACL that `chmod` sets: the owner's, the mask and the others'.
const IN_MODE: [u8; 3] = [0x01, 0x10, 0x20];

/// Values by name.
pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

pub fn of(file: impl AsFd) -> Result<Xattrs> {
    let (path, mut names) = (proc_fd_path(&file), Vec::with_capacity(MOST));
    match listxattr(&path, spare_capacity(&mut names)) {
        Ok(_) | Err(Errno::OPNOTSUPP) => {}
        Err(error) => return Err(error),
    }
    let is_kept = |name: &&[u8]| name.starts_with(b"user.") || name.starts_with(ACL);
    let entry = |name: &[u8]| {
        let mut value = Vec::with_capacity(MOST);
        getxattr(&path, name, spare_capacity(&mut value))?;
        Ok((name.into(), value))
    };
    let names = names.split(|&byte| byte == 0);
    names.filter(is_kept).map(entry).collect()
}

/// Leaves `to` with those of `from`. It fails if its file system cannot hold one.
pub fn copy(from: impl AsFd, to: impl AsFd) -> Result<()> {
    let (wanted, present, path) = (of(from)?, of(&to)?, proc_fd_path(&to));
    for name in present.keys().filter(|name| !wanted.contains_key(*name)) {
        despite_mode(&to, || removexattr(&path, &name[..]))?;
    }
    for (name, value) in &wanted {
        if present.get(name) != Some(value) {
            despite_mode(&to, || {
                setxattr(&path, &name[..], value, XattrFlags::empty())
            })?;
        }
    }
    Ok(())
}

/// A word that is the same for the same attributes, whatever the file's mode.
pub fn fingerprint(xattrs: &Xattrs) -> String {
    let entry = |(name, value): (&Vec<u8>, &Vec<u8>)| {
        let mut value = value.clone();
        if name == ACCESS_ACL {
            // After a version, each entry has a tag and rights of two bytes each, and an id.
            let entries = value.get_mut(4..).unwrap_or_default().chunks_exact_mut(8);
            (entries.filter(|it| IN_MODE.contains(&it[0]))).for_each(|it| it[2] = 0);
        }
        format!("{}={},", hex::encode(name), hex::encode(value))
    };
    xattrs.iter().map(entry).collect()
}

/// Whether two files give other users the same rights, beside their modes.
pub fn has_same_acls(one: &Xattrs, other: &Xattrs) -> bool {
    let [one, other] = [one, other].map(|all| {
        let acls = all.iter().filter(|it| it.0.starts_with(ACL));
        fingerprint(&acls.map(|it| (it.0.clone(), it.1.clone())).collect())
    });
    one == other
}
