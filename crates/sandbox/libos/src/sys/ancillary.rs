//! Control messages, between the program's descriptors and the delegate's handles.

use alloc::vec::Vec;

use limen_protocol::control::{self, CONTROL, HEADER, RIGHTS};
use linux_raw_sys::net::MSG_CTRUNC;

use crate::files::input::Received;
use crate::files::output::Control;
use crate::files::sharing;
use crate::files::table::{self, Reservation};
use crate::{Errno, Result, user};

/// Gives the messages for the delegate, and the files that they name.
pub fn outgoing(from: usize, len: usize) -> Result<Control> {
    if len > CONTROL {
        return Err(Errno::ENOBUFS);
    }
    let (mut bytes, mut files) = (user::read_all(from, len)?, Vec::new());
    control::for_each(&mut bytes, Errno::EINVAL, |kind, data| {
        for number in control::numbers(data).filter(|_| kind == RIGHTS) {
            let file = table::get(i32::from_ne_bytes(*number))?;
            // These are kept here, and would not arrive.
            if file.as_virtual().is_some() || file.pair().is_some() {
                return Err(Errno::EOPNOTSUPP);
            }
            let _sharing = sharing::LOCK.lock();
            file.share()?;
            // On its way, no process has it.
            file.owner.set(crate::files::file::Owner::Others);
            *number = file.handle.to_ne_bytes();
            files.push(file);
        }
        Ok(())
    })?;
    Ok(Control { bytes, files })
}

/// Opens descriptors on the files that have come, and gives the messages for the program.
pub fn incoming(received: &mut Received, close_on_exec: bool) -> Result<Vec<u8>> {
    let (mut messages, mut files) = (Vec::new(), received.files.drain(..));
    control::for_each(&mut received.control, Errno::EIO, |kind, data| {
        let mut len = data.len();
        if kind == RIGHTS {
            let open = |(number, file): (&mut [u8; 4], _)| {
                let fd = Reservation::lowest().ok()?.open(file, close_on_exec);
                *number = (fd as u32).to_ne_bytes();
                Some(4)
            };
            len = control::numbers(data).zip(&mut files).map_while(open).sum();
            received.flags |= if len < data.len() { MSG_CTRUNC } else { 0 };
        }
        if len > 0 || kind != RIGHTS {
            messages.extend((HEADER + len).to_ne_bytes());
            messages.extend(kind.map(i32::to_ne_bytes).as_flattened());
            messages.extend(&data[..len]);
            messages.resize(messages.len().next_multiple_of(8), 0);
        }
        Ok(())
    })?;
    messages.truncate(received.room);
    Ok(messages)
}
