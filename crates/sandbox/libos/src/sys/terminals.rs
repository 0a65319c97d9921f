//! Job control. The controlling terminal is the sandbox's own, so it makes these calls itself.

use limen_protocol::reply::Kind;
use limen_protocol::request;
use linux_raw_sys::general::O_NOCTTY;
use linux_raw_sys::ioctl::{TIOCGPGRP, TIOCGSID, TIOCSCTTY, TIOCSPGRP};

use super::processes;
use crate::direct::io::ioctl;
use crate::files::file::File;
use crate::{Errno, Result, link, user};

/// One of the requests of [`JOB_CONTROL`](crate::direct::io::JOB_CONTROL).
pub fn control(file: &File, request: u32, argument: usize) -> Result {
    if file.kind != Kind::Pollable || file.as_virtual().is_some() {
        return Err(Errno::ENOTTY);
    }
    let borrowed;
    let fd = match file.local() {
        Some(local) => local.fd.raw(),
        None => {
            borrowed = file.borrow_descriptor().map_err(|_| Errno::ENOTTY)?;
            borrowed.raw()
        }
    };
    let mut id = 0u32;
    match request {
        TIOCGPGRP | TIOCGSID => {
            ioctl(fd, request, &raw mut id as usize)?;
            user::write(argument, link::shown_pid(id)).map(|()| 0)
        }
        TIOCSPGRP => {
            let group = user::read(argument)?;
            ioctl(fd, TIOCGPGRP, &raw mut id as usize)?;
            if link::call(request::SetForeground { group })? != 0 {
                return Ok(0);
            }
            id = processes::host_group(group as u32);
            ioctl(fd, request, &raw const id as usize)
        }
        _ => ioctl(fd, request, 0),
    }
}

/// Call when the delegate has opened a file. A session's leader takes its first terminal so.
pub fn note_opened(file: &File, flags: u32) {
    if flags & O_NOCTTY == 0 && file.kind == Kind::Pollable && processes::leads_session() {
        let _ = control(file, TIOCSCTTY, 0);
    }
}
