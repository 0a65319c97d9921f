//! The system calls that take a path.

use alloc::vec::Vec;

use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::changes::{self, Times};
use super::open::{self, Open};
use super::status::{self, Status};
use super::table::Node;
use super::walk::{self, Found, Last, Walk};
use super::{encrypted, hints, mappings};
use crate::files::table::{self, Reservation};
use crate::sys::paths::through_descriptor;
use crate::{Errno, Result, user};

pub type Arguments = [usize; 6];
/// Serves the call as any library OS would.
pub type Usual<'a> = &'a mut dyn FnMut(Arguments) -> Result;

/// Which arguments name a file.
#[derive(Clone, Copy)]
struct Operand {
    dir: Option<usize>,
    /// Without it, the call is about the descriptor.
    path: Option<usize>,
    last: Last,
    may_be_empty: bool,
}

#[derive(Clone, Copy)]
enum Action {
    Open {
        flags: u32,
        mode: u32,
    },
    Stat(usize),
    Statx(usize),
    Statfs(usize),
    Access(u32),
    Readlink(usize, i32),
    Chdir,
    Exec,
    /// An extended attribute or a watch, which only the host's files have.
    Unsupported,
    Mkdir(u32),
    Mknod(u32),
    Symlink(usize),
    Remove {
        is_folder: bool,
    },
    Rename(Operand, u32),
    Link(Operand),
    Chmod(u32),
    Chown([u32; 2]),
    SetTimes(Times, usize),
    Truncate(i64),
}

impl Action {
    fn changes_file(self) -> bool {
        match self {
            Self::Open { flags, .. } => flags & O_PATH == 0 && flags & (O_ACCMODE | O_TRUNC) != 0,
            Self::Access(mode) => mode & W_OK != 0,
            Self::Stat(_) | Self::Statx(_) | Self::Statfs(_) | Self::Readlink(..) => false,
            Self::Chdir | Self::Exec | Self::Unsupported => false,
            _ => true,
        }
    }
}

fn decode(call: Sysno, words: Arguments) -> Option<(Operand, Action)> {
    use Action::*;
    use Last::{Create, Entry, Follow, Keep};

    let ([_, b, c, d, e, _], low) = (words, words.map(|word| word as u32));
    let operand = |dir, path, last| Operand {
        dir,
        path,
        last,
        may_be_empty: false,
    };
    let path = |index, last| operand(None, Some(index), last);
    let at = |index, last| operand(Some(index), Some(index + 1), last);
    let fd = operand(Some(0), None, Follow);
    let flagged = |flags: u32| Operand {
        may_be_empty: flags & AT_EMPTY_PATH != 0,
        ..at(
            0,
            if flags & AT_SYMLINK_NOFOLLOW == 0 {
                Follow
            } else {
                Keep
            },
        )
    };
    let opening = |flags: u32| match flags & (O_CREAT | O_EXCL | O_PATH) {
        both if both == O_CREAT | O_EXCL => Entry,
        O_CREAT if flags & O_NOFOLLOW != 0 => Entry,
        O_CREAT => Create,
        _ if flags & O_NOFOLLOW != 0 => Keep,
        _ => Follow,
    };
    let open = |flags, mode| Open { flags, mode };
    let remove = |is_folder| Remove { is_folder };
    Some(match call {
        Sysno::open => (path(0, opening(low[1])), open(low[1], low[2])),
        Sysno::openat => (at(0, opening(low[2])), open(low[2], low[3])),
        Sysno::creat => (path(0, Create), open(O_CREAT | O_WRONLY | O_TRUNC, low[1])),
        Sysno::stat => (path(0, Follow), Stat(b)),
        Sysno::lstat => (path(0, Keep), Stat(b)),
        Sysno::fstat => (fd, Stat(b)),
        Sysno::newfstatat => (flagged(low[3]), Stat(c)),
        Sysno::statx => (flagged(low[2]), Statx(e)),
        Sysno::statfs => (path(0, Follow), Statfs(b)),
        Sysno::fstatfs => (fd, Statfs(b)),
        Sysno::access => (path(0, Follow), Access(low[1])),
        Sysno::faccessat => (at(0, Follow), Access(low[2])),
        Sysno::faccessat2 => (flagged(low[3]), Access(low[2])),
        Sysno::readlink => (path(0, Keep), Readlink(b, c as i32)),
        Sysno::readlinkat => (
            flagged(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW),
            Readlink(c, d as i32),
        ),
        Sysno::chdir => (path(0, Follow), Chdir),
        Sysno::fchdir => (fd, Chdir),
        Sysno::execve => (path(0, Follow), Exec),
        Sysno::execveat => (flagged(low[4]), Exec),
        Sysno::mkdir => (path(0, Entry), Mkdir(low[1])),
        Sysno::mkdirat => (at(0, Entry), Mkdir(low[2])),
        Sysno::mknod => (path(0, Entry), Mknod(low[1])),
        Sysno::mknodat => (at(0, Entry), Mknod(low[2])),
        Sysno::symlink => (path(1, Entry), Symlink(words[0])),
        Sysno::symlinkat => (at(1, Entry), Symlink(words[0])),
        Sysno::unlink => (path(0, Entry), remove(false)),
        Sysno::rmdir => (path(0, Entry), remove(true)),
        Sysno::unlinkat => (at(0, Entry), remove(low[2] & AT_REMOVEDIR != 0)),
        Sysno::rename => (path(0, Entry), Rename(path(1, Entry), 0)),
        Sysno::renameat => (at(0, Entry), Rename(at(2, Entry), 0)),
        Sysno::renameat2 => (at(0, Entry), Rename(at(2, Entry), low[4])),
        Sysno::link => (path(0, Keep), Link(path(1, Entry))),
        Sysno::linkat => {
            let keeps = if low[4] & AT_SYMLINK_FOLLOW == 0 {
                AT_SYMLINK_NOFOLLOW
            } else {
                0
            };
            (flagged(low[4] | keeps), Link(at(2, Entry)))
        }
        Sysno::chmod => (path(0, Follow), Chmod(low[1])),
        Sysno::fchmod => (fd, Chmod(low[1])),
        Sysno::fchmodat => (at(0, Follow), Chmod(low[2])),
        Sysno::fchmodat2 => (flagged(low[3]), Chmod(low[2])),
        Sysno::chown => (path(0, Follow), Chown([low[1], low[2]])),
        Sysno::lchown => (path(0, Keep), Chown([low[1], low[2]])),
        Sysno::fchown => (fd, Chown([low[1], low[2]])),
        Sysno::fchownat => (flagged(low[4]), Chown([low[2], low[3]])),
        Sysno::utime => (path(0, Follow), SetTimes(Times::Seconds, b)),
        Sysno::utimes => (path(0, Follow), SetTimes(Times::Microseconds, b)),
        Sysno::futimesat if b == 0 => (fd, SetTimes(Times::Microseconds, c)),
        Sysno::futimesat => (at(0, Follow), SetTimes(Times::Microseconds, c)),
        Sysno::utimensat if b == 0 => (fd, SetTimes(Times::Nanoseconds, c)),
        Sysno::utimensat => (flagged(low[3]), SetTimes(Times::Nanoseconds, c)),
        Sysno::truncate => (path(0, Follow), Truncate(b as i64)),
        Sysno::getxattr | Sysno::setxattr | Sysno::listxattr | Sysno::removexattr => {
            (path(0, Follow), Unsupported)
        }
        Sysno::lgetxattr | Sysno::lsetxattr | Sysno::llistxattr | Sysno::lremovexattr => {
            (path(0, Keep), Unsupported)
        }
        Sysno::fgetxattr | Sysno::fsetxattr | Sysno::flistxattr | Sysno::fremovexattr => {
            (fd, Unsupported)
        }
        Sysno::inotify_add_watch if low[2] & IN_DONT_FOLLOW != 0 => (path(1, Keep), Unsupported),
        Sysno::inotify_add_watch => (path(1, Follow), Unsupported),
        _ => return None,
    })
}

/// What an operand names.
enum Named {
    /// An open file of the host's, and where it is if that is known.
    HostFile(Option<walk::Place>),
    Found(Found),
}

fn locate(operand: Operand, action: Action, words: Arguments) -> Result<Named> {
    let dir = operand.dir.map_or(AT_FDCWD, |index| words[index] as i32);
    let path = match operand.path.map(|index| words[index]) {
        Some(address) if address != 0 || !operand.may_be_empty => user::path(address)?,
        _ => Vec::new(),
    };
    let through = through_descriptor(&path);
    let (start, rest) = match (through, &path[..]) {
        (Some((fd, rest)), _) => (Some(table::get(fd).map_err(|_| Errno::ENOENT)?), rest),
        (_, []) if operand.path.is_some() && !operand.may_be_empty => return Err(Errno::ENOENT),
        (_, []) if operand.path.is_some() && dir == AT_FDCWD => (None, &b"."[..]),
        (_, rest @ [b'/', ..]) => (None, rest),
        (_, rest @ [_, ..]) if dir == AT_FDCWD => (None, rest),
        (_, rest) => (Some(table::get(dir)?), rest),
    };
    if let (Some(file), []) = (&start, rest) {
        return Ok(match file.downcast::<Open>() {
            Some(it) => Named::Found(Found::of(it.place.clone())),
            None => Named::HostFile(walk::place_of(file)),
        });
    }
    let mut walk = Walk::default();
    let found = walk.resolve(start.as_ref(), rest, operand.last);
    match action {
        _ if !walk.has_left_view => {}
        Action::Exec if !walk.is_secret => hints::note_missing_program(&path),
        _ => hints::note_miss(&path),
    }
    found.map(Named::Found)
}

/// Has the host serve a call, with each path replaced by the one that it has led to.
fn forward(
    operands: &[(Operand, &Named)],
    action: Action,
    mut words: Arguments,
    usual: Usual,
) -> Result {
    let (mut paths, mut places) = (Vec::new(), Vec::new());
    for &(operand, named) in operands {
        let found = match named {
            Named::Found(found) => found,
            Named::HostFile(place) => {
                places.extend(place.as_ref());
                continue;
            }
        };
        let (Some(index), Some(mut path)) = (operand.path, found.host_path()) else {
            return Err(Errno::EXDEV);
        };
        path.push(0);
        // Moving the vector leaves its bytes where they are, and `paths` outlives the call.
        words[index] = path.as_ptr() as usize;
        paths.push(path);
        places.extend(&found.place);
    }
    let is_read_only = |it: &&walk::Place| matches!(it.node, Node::Host { is_writable: false });
    // The host has better errors for a name that exists, and enforces its own policy.
    if places.iter().any(is_read_only)
        && action.changes_file()
        && !matches!(action, Action::Mkdir(_))
    {
        return Err(Errno::EACCES);
    }
    encrypted::commit_all();
    let result = usual(words)?;
    match (action, &places[..]) {
        (Action::Open { .. }, &[place]) => {
            walk::remember(&table::get(result as i32)?, place.clone())
        }
        (Action::Chdir, &[place]) => walk::set_working(place.clone()),
        (Action::Chdir, _) => return Err(Errno::EACCES),
        (Action::Rename(_, flags), [from, to]) => {
            walk::note_rename(&from.path, &to.path, flags & RENAME_EXCHANGE != 0);
        }
        _ => {}
    }
    Ok(result)
}

fn serve_inside(found: &Found, action: Action) -> Result {
    let place = || found.existing();
    let done = match action {
        Action::Open { flags, mode } => {
            let fd = Reservation::lowest()?;
            return Ok(fd.open(open::open(found, flags, mode)?, flags & O_CLOEXEC != 0));
        }
        Action::Stat(to) => return Status::of(&place()?)?.store_stat(to),
        Action::Statx(to) => return Status::of(&place()?)?.store_statx(to),
        Action::Statfs(to) => return status::store_statfs(&place()?, to),
        Action::Readlink(_, ..=0) => Err(Errno::EINVAL),
        Action::Readlink(to, room) => {
            let place = place()?;
            let mut target = match (place.target()?, place.node, &found.entry) {
                (Some(target), ..) => target,
                // It came through /proc/self/fd.
                (None, Node::Pinned(_) | Node::Device(_), None) => place.path,
                _ => return Err(Errno::EINVAL),
            };
            target.truncate(room as usize);
            return user::write_all(to, &target).map(|()| target.len());
        }
        Action::Access(mode) => status::check_access(&place()?, mode),
        Action::Chdir => place().and_then(|it| it.check_search().map(|()| walk::set_working(it))),
        Action::Mkdir(mode) => changes::mkdir(found, mode),
        Action::Mknod(mode) => changes::mknod(found, mode),
        Action::Symlink(target) => changes::symlink(found, &user::path(target)?),
        Action::Remove { is_folder } => changes::remove(found, is_folder),
        Action::Chmod(mode) => changes::chmod(&place()?, mode),
        Action::Chown(owner) => changes::chown(&place()?, owner),
        Action::SetTimes(unit, from) => changes::set_times(&place()?, unit, from),
        Action::Truncate(size) => {
            let place = place()?;
            status::check_access(&place, W_OK).and_then(|()| changes::truncate(&place, size))
        }
        Action::Unsupported => place().and(Err(Errno::EOPNOTSUPP)),
        Action::Exec | Action::Rename(..) | Action::Link(_) => unreachable!("`serve` does these"),
    };
    done.map(|()| 0)
}

/// Serves a call that names a file, and gives `None` for any other.
pub fn serve(call: Sysno, words: Arguments, usual: Usual) -> Option<Result> {
    let (operand, action) = decode(call, words)?;
    Some(serve_named(operand, action, words, usual))
}

fn serve_named(operand: Operand, action: Action, words: Arguments, usual: Usual) -> Result {
    let named = locate(operand, action, words)?;
    let inside = |named: &Named| matches!(named, Named::Found(it) if it.host_path().is_none());
    match (action, &named) {
        // The loader finds the program again, through `redirect`.
        (Action::Exec, _) => {
            mappings::store_all()?;
            let result = open::replace_program(|| usual(words))?;
            mappings::forget_all();
            hints::note_exec();
            Ok(result)
        }
        (Action::Rename(second, _) | Action::Link(second), _) => {
            if let (Action::Link(_), Named::Found(from)) = (action, &named) {
                from.existing()?;
            }
            let other = locate(second, action, words)?;
            match (action, &named, &other) {
                _ if !inside(&named) && !inside(&other) => {
                    forward(&[(operand, &named), (second, &other)], action, words, usual)
                }
                (Action::Rename(_, flags), Named::Found(from), Named::Found(to)) => {
                    changes::rename(from, to, flags).map(|()| 0)
                }
                (_, Named::Found(from), Named::Found(to)) => changes::link(from, to).map(|()| 0),
                _ => Err(Errno::EXDEV),
            }
        }
        (_, Named::Found(found)) if inside(&named) => serve_inside(found, action),
        _ => forward(&[(operand, &named)], action, words, usual),
    }
}
