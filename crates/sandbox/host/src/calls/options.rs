//! The permitted socket options.
//!
//! Each is plain data. None attaches a program, picks a route or a device, joins
//! a group, binds a name, or does more for root than for anyone.

use std::sync::atomic::Ordering::Relaxed;

use libc::*;
use limen_protocol::call::OPTION;
use limen_protocol::request;
use rustix::io::Errno;

use super::Call;
use crate::fault::{Result, fail};
use crate::sys::{self, fd, input, word};

fn is_settable(level: i32, name: i32) -> bool {
    match level {
        SOL_SOCKET => matches!(
            name,
            SO_BROADCAST
                | SO_DONTROUTE
                | SO_KEEPALIVE
                | SO_LINGER
                | SO_OOBINLINE
                | SO_RCVBUF
                | SO_RCVLOWAT
                | SO_RCVTIMEO
                | SO_REUSEADDR
                | SO_REUSEPORT
                | SO_SNDBUF
                | SO_SNDLOWAT
                | SO_SNDTIMEO
                | SO_TIMESTAMP
                | SO_TIMESTAMPNS
                | SO_PASSCRED
                | SO_NO_CHECK
                | SO_MAX_PACING_RATE
                | SO_INCOMING_CPU
        ),
        IPPROTO_TCP => matches!(
            name,
            TCP_CORK
                | TCP_THIN_LINEAR_TIMEOUTS
                | TCP_DEFER_ACCEPT
                | TCP_FASTOPEN
                | TCP_KEEPCNT
                | TCP_KEEPIDLE
                | TCP_KEEPINTVL
                | TCP_LINGER2
                | TCP_MAXSEG
                | TCP_NODELAY
                | TCP_NOTSENT_LOWAT
                | TCP_QUICKACK
                | TCP_SYNCNT
                | TCP_USER_TIMEOUT
                | TCP_WINDOW_CLAMP
        ),
        IPPROTO_IP => matches!(
            name,
            IP_BIND_ADDRESS_NO_PORT
                | IP_MTU_DISCOVER
                | IP_MULTICAST_LOOP
                | IP_MULTICAST_TTL
                | IP_PKTINFO
                | IP_RECVERR
                | IP_MINTTL
                | IP_MULTICAST_ALL
                | IP_RECVTOS
                | IP_RECVTTL
                | IP_TOS
                | IP_TTL
        ),
        IPPROTO_IPV6 => matches!(
            name,
            IPV6_MTU_DISCOVER
                | IPV6_MULTICAST_HOPS
                | IPV6_MULTICAST_LOOP
                | IPV6_RECVERR
                | IPV6_DONTFRAG
                | IPV6_MINHOPCOUNT
                | IPV6_MULTICAST_ALL
                | IPV6_RECVHOPLIMIT
                | IPV6_RECVPKTINFO
                | IPV6_RECVTCLASS
                | IPV6_TCLASS
                | IPV6_UNICAST_HOPS
                | IPV6_V6ONLY
        ),
        _ => false,
    }
}

fn is_readable(level: i32, name: i32) -> bool {
    is_settable(level, name)
        || matches!(
            (level, name),
            (
                SOL_SOCKET,
                SO_ACCEPTCONN
                    | SO_DOMAIN
                    | SO_ERROR
                    | SO_PEERCRED
                    | SO_PROTOCOL
                    | SO_TYPE
                    | SO_PRIORITY
                    | SO_MARK
                    | SO_DEBUG
                    | SO_BINDTODEVICE
                    | SO_COOKIE
                    | SO_MEMINFO
            ) | (IPPROTO_TCP, TCP_CONGESTION | TCP_INFO)
                | (IPPROTO_IP, IP_MTU)
                | (IPPROTO_IPV6, IPV6_MTU)
        )
}

impl Call<'_> {
    pub(super) fn get_option(
        &self,
        request::GetOption { level, name, room }: request::GetOption,
    ) -> Result<usize> {
        self.socket_of()?;
        let socket = self.handle()?;
        if !is_readable(level, name) {
            return fail(Errno::NOPROTOOPT);
        }
        if (level, name) == (SOL_SOCKET, SO_ERROR) {
            if let Err(error) = socket.take_deferred() {
                return Ok(self.give(&error.raw_os_error().to_ne_bytes(), room));
            }
        }
        let mut value = [0; OPTION];
        let len = sys::get_option(socket, level, name, &mut value[..room.min(OPTION)])?;
        if (level, name) == (SOL_SOCKET, SO_PEERCRED) {
            self.show_pid(&mut value);
        }
        Ok(self.give(&value[..len], room))
    }

    /// With `SO_PASSCRED`, any other socket would get an abstract name when it connects or sends.
    fn has_lasting_name(&self) -> Result<bool> {
        let socket = self.handle()?;
        let is_connected =
            self.socket_of()?.kind != SOCK_DGRAM && rustix::net::getpeername(socket).is_ok();
        Ok(is_connected || rustix::net::getsockname(socket)?.addr_len() > 2)
    }

    pub(super) fn set_option(
        &self,
        request::SetOption { level, name, len }: request::SetOption,
    ) -> Result<()> {
        self.socket_of()?;
        let socket = self.handle()?;
        if !is_settable(level, name) {
            return fail(Errno::NOPROTOOPT);
        }
        if (level, name) == (SOL_SOCKET, SO_PASSCRED) && !self.has_lasting_name()? {
            return fail(Errno::NOPROTOOPT);
        }
        if len > OPTION {
            return fail(Errno::INVAL);
        }
        let value = self.copy(0, len);
        let args = [
            fd(socket),
            word(level),
            word(name),
            input(&value[..]),
            len as u64,
        ];
        // SAFETY: it reads `len` bytes, and no permitted option holds a pointer.
        unsafe { sys::call(SYS_setsockopt, args) }?;
        match (level, name) {
            (SOL_SOCKET, SO_RCVLOWAT) => self.end_buffering(),
            (SOL_SOCKET, SO_LINGER) => {
                let waits = value.chunks(4).take(2).all(|field| field != [0; 4]);
                socket.lingers.store(waits, Relaxed);
            }
            _ => {}
        }
        Ok(())
    }
}
