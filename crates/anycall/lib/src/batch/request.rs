//! Items as io_uring requests.

use io_uring::opcode;
use io_uring::squeue::{Entry, Flags};
use io_uring::types::{DestinationSlot, Fd, Fixed};

use super::item::Item;

fn open_at(item: &Item) -> opcode::OpenAt {
    opcode::OpenAt::new(Fd(item.fd), item.path).flags(item.flags)
}

pub fn open(item: &Item) -> Entry {
    open_at(item)
        .mode(u32::try_from(item.size).unwrap_or(0))
        .build()
}

pub fn close(item: &Item) -> Entry {
    opcode::Close::new(Fd(item.fd)).build()
}

pub fn statx(item: &Item, buffer: *mut libc::statx) -> Entry {
    opcode::Statx::new(Fd(item.fd), item.path, buffer.cast())
        .flags(item.flags | libc::AT_NO_AUTOMOUNT)
        .mask(libc::STATX_BASIC_STATS)
        .build()
}

/// Opens into a slot of the ring's own table.
pub fn open_into(item: &Item, slot: u32) -> Entry {
    let slot = DestinationSlot::try_from_slot_target(slot).ok();
    open_at(item)
        .flags(item.flags & !libc::O_CLOEXEC)
        .file_index(slot)
        .build()
}

pub fn read_from(item: &Item, slot: u32, flags: i32) -> Entry {
    let size = u32::try_from(item.size).unwrap_or(u32::MAX);
    opcode::Read::new(Fixed(slot), item.buffer.cast(), size)
        .offset(item.offset.unsigned_abs())
        .rw_flags(flags)
        .build()
}

/// Reads any file. Only the last request, or the first to fail, has a completion.
pub fn read_chain(item: &Item, slot: u32) -> [Entry; 3] {
    let link = Flags::IO_LINK | Flags::SKIP_SUCCESS;
    [
        open_into(item, slot).flags(link),
        // Unlike pread(), io_uring would wait on a FIFO and consume its data. This advice,
        // which is the default anyway, fails on one with the same ESPIPE.
        opcode::Fadvise::new(Fixed(slot), 0, libc::POSIX_FADV_NORMAL)
            .build()
            .flags(link),
        read_from(item, slot, 0),
    ]
}

// The kernel's stat() makes the same conversions.
#[allow(clippy::cast_possible_wrap)]
pub fn statx_to_stat(from: &libc::statx, to: &mut libc::stat) {
    to.st_dev = libc::makedev(from.stx_dev_major, from.stx_dev_minor);
    to.st_rdev = libc::makedev(from.stx_rdev_major, from.stx_rdev_minor);
    (to.st_ino, to.st_nlink) = (from.stx_ino, from.stx_nlink.into());
    (to.st_mode, to.st_uid, to.st_gid) = (from.stx_mode.into(), from.stx_uid, from.stx_gid);
    (to.st_size, to.st_blocks) = (from.stx_size as i64, from.stx_blocks as i64);
    to.st_blksize = from.stx_blksize.into();
    (to.st_atime, to.st_atime_nsec) = (from.stx_atime.tv_sec, from.stx_atime.tv_nsec.into());
    (to.st_mtime, to.st_mtime_nsec) = (from.stx_mtime.tv_sec, from.stx_mtime.tv_nsec.into());
    (to.st_ctime, to.st_ctime_nsec) = (from.stx_ctime.tv_sec, from.stx_ctime.tv_nsec.into());
}
