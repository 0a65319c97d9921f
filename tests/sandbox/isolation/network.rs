//! The policy on sockets.

use std::io::ErrorKind::WouldBlock;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::{self, UnixDatagram, UnixListener, UnixStream};

use libc::{AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM, SOCK_STREAM};
use limen_protocol::call::CWD;
use limen_protocol::request::Op;
use limen_test::running::{eventually, timeout};
use rustix::io::Errno;

use crate::guest::{Guest, each_guest, ip, unix, word};

const DENIED: Option<Errno> = Some(Errno::ACCESS);

fn tcp() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn udp() -> (UdpSocket, SocketAddr) {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(timeout())).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

fn mapped(address: SocketAddr) -> Vec<u8> {
    ip((Ipv4Addr::LOCALHOST.to_ipv6_mapped(), address.port()).into())
}

fn local_address(guest: &mut Guest, socket: u32) -> SocketAddr {
    guest.call(Op::Name, socket, &[0], [b"", b""]).unwrap();
    (
        Ipv4Addr::LOCALHOST,
        u16::from_be_bytes([guest.out[2], guest.out[3]]),
    )
        .into()
}

fn has_ipv6(guest: &mut Guest) -> bool {
    let has = guest.socket(AF_INET6, SOCK_STREAM, 0) != Err(Errno::AFNOSUPPORT);
    if !has {
        limen_test::skip::part("mapped addresses", "this kernel has no IPv6");
    }
    has
}

#[test]
fn connect_allows_its_address_alone() {
    each_guest(|_, start| {
        let ((open, granted), (closed, other)) = (tcp(), tcp());
        let ((inbox, granted_udp), (silent, other_udp)) = (udp(), udp());
        let mut guest = start(&[
            "--connect",
            &granted.to_string(),
            "--connect",
            &granted_udp.to_string(),
        ]);
        guest
            .attach(Op::Connect, SOCK_STREAM, &ip(granted))
            .unwrap();
        eventually(|| open.accept().ok()).unwrap();
        assert_eq!(
            guest.attach(Op::Connect, SOCK_STREAM, &ip(other)).err(),
            DENIED
        );
        let fast = guest.socket(AF_INET, SOCK_STREAM, 0).unwrap();
        assert_eq!(
            guest.send(fast, libc::MSG_FASTOPEN, &ip(other)).err(),
            DENIED
        );
        if has_ipv6(&mut guest) {
            guest
                .attach(Op::Connect, SOCK_STREAM, &mapped(granted))
                .unwrap();
            assert_eq!(
                guest.attach(Op::Connect, SOCK_STREAM, &mapped(other)).err(),
                DENIED
            );
        }

        let socket = guest
            .attach(Op::Connect, SOCK_DGRAM, &ip(granted_udp))
            .unwrap();
        assert_eq!(guest.send(socket, 0, &ip(granted_udp)), Ok(1));
        assert_eq!(inbox.recv(&mut [0; 8]).unwrap(), 1);
        assert_eq!(guest.send(socket, 0, &ip(other_udp)).err(), DENIED);
        assert_eq!(
            guest.attach(Op::Connect, SOCK_DGRAM, &ip(other_udp)).err(),
            DENIED
        );
        // UDP reads AF_UNSPEC as AF_INET.
        let unspecified = [&[0, 0], &ip(other_udp)[2..]].concat();
        assert_eq!(guest.send(socket, 0, &unspecified), Err(Errno::AFNOSUPPORT));

        let hint =
            format!("limen run: denied connecting to {other}; allow it with --connect {other}");
        assert_eq!(guest.finish()[0], hint);
        silent.set_nonblocking(true).unwrap();
        assert_eq!(silent.recv(&mut [0; 8]).unwrap_err().kind(), WouldBlock);
        assert_eq!(closed.accept().unwrap_err().kind(), WouldBlock);
    });
}

#[test]
fn listening_needs_its_flag() {
    each_guest(|_, start| {
        let (_held, taken) = tcp();
        let any_port = ip((Ipv4Addr::LOCALHOST, 0).into());
        let mut guest = start(&[]);
        for kind in [SOCK_STREAM, SOCK_DGRAM] {
            assert_eq!(guest.attach(Op::Bind, kind, &any_port).err(), DENIED);
            assert_eq!(guest.attach(Op::Connect, kind, &ip(taken)).err(), DENIED);
        }
        let unbound = guest.socket(AF_INET, SOCK_STREAM, 0).unwrap();
        assert_eq!(guest.listen(unbound).err(), DENIED);
        assert!(guest.finish()[0].ends_with("--listen 127.0.0.1:0"));

        // A client may pick its source address, but not turn that into a server.
        let mut guest = start(&[
            "--connect",
            &taken.to_string(),
            "--listen",
            &taken.to_string(),
        ]);
        let client = guest.attach(Op::Bind, SOCK_STREAM, &any_port).unwrap();
        assert_eq!(guest.listen(client).err(), DENIED);
        assert_eq!(
            guest.attach(Op::Bind, SOCK_STREAM, &ip(taken)),
            Err(Errno::ADDRINUSE)
        );
        let elsewhere = ip((Ipv4Addr::new(127, 0, 0, 2), taken.port()).into());
        assert_eq!(
            guest.attach(Op::Bind, SOCK_STREAM, &elsewhere).err(),
            DENIED
        );
        guest.finish();

        for flags in [&["--listen", "127.0.0.1:0"][..], &["--net"]] {
            let mut guest = start(flags);
            let server = guest.attach(Op::Bind, SOCK_STREAM, &any_port).unwrap();
            guest.listen(server).unwrap();
            TcpStream::connect(local_address(&mut guest, server)).unwrap();
            assert_eq!(guest.finish(), [""; 0]);
        }
    });
}

#[test]
fn a_datagram_server_answers_only_who_has_asked() {
    each_guest(|_, start| {
        let (client, address) = udp();
        let mut guest = start(&["--listen", "127.0.0.1:0"]);
        let server = guest
            .attach(Op::Bind, SOCK_DGRAM, &ip((Ipv4Addr::LOCALHOST, 0).into()))
            .unwrap();
        assert_eq!(guest.send(server, 0, &ip(address)).err(), DENIED);
        client
            .send_to(b"?", local_address(&mut guest, server))
            .unwrap();
        eventually(|| guest.call(Op::Receive, server, &[8, 0], [b"", b""]).ok()).unwrap();
        assert_eq!(guest.send(server, 0, &ip(address)), Ok(1));
        assert_eq!(client.recv(&mut [0; 8]).unwrap(), 1);
        guest.finish();
    });
}

#[test]
fn a_datagram_client_hears_only_whom_it_may_reach() {
    each_guest(|_, start| {
        let ((friend, granted), (stranger, _)) = (udp(), udp());
        let mut guest = start(&["--connect", &granted.to_string()]);
        let unbound = guest.socket(AF_INET, SOCK_DGRAM, 0).unwrap();
        assert_eq!(guest.send(unbound, 0, b""), Err(Errno::DESTADDRREQ));
        assert_eq!(local_address(&mut guest, unbound).port(), 0);

        let client = guest
            .attach(Op::Bind, SOCK_DGRAM, &ip((Ipv4Addr::LOCALHOST, 0).into()))
            .unwrap();
        let address = local_address(&mut guest, client);
        (0..100).for_each(|_| _ = stranger.send_to(b"?", address).unwrap());
        friend.send_to(b"hello", address).unwrap();
        assert_eq!(
            eventually(|| guest.call(Op::Receive, client, &[8, 0], [b"", b""]).ok()),
            Some(5)
        );
        guest.finish();
    });
}

#[test]
fn a_failed_bind_does_not_widen_a_listener() {
    each_guest(|_, start| {
        let ((_held, taken), any_port) = (tcp(), ip((Ipv4Addr::LOCALHOST, 0).into()));
        let mut guest = start(&["--listen", "127.0.0.1:0"]);
        let socket = guest.socket(AF_INET, SOCK_STREAM, 0).unwrap();
        let option = [
            word(libc::IPPROTO_IP),
            word(libc::IP_BIND_ADDRESS_NO_PORT),
            4,
        ];
        guest
            .call(Op::SetOption, socket, &option, [&[1, 0, 0, 0], b""])
            .unwrap();
        guest
            .call(Op::Bind, socket, &[16], [&any_port, b""])
            .unwrap();
        assert_eq!(
            guest.call(Op::Bind, socket, &[16], [&ip(taken), b""]),
            Err(Errno::INVAL)
        );
        local_address(&mut guest, socket);
        assert_eq!(guest.out[4..8], [127, 0, 0, 1]);
        guest.finish();
    });
}

#[test]
fn net_allows_only_plain_tcp_and_udp() {
    each_guest(|_, start| {
        let mut guest = start(&["--net"]);
        for (family, kind, protocol, error) in [
            (AF_INET, libc::SOCK_RAW, libc::IPPROTO_ICMP, Errno::ACCESS),
            (libc::AF_PACKET, SOCK_DGRAM, 0, Errno::ACCESS),
            (
                libc::AF_NETLINK,
                libc::SOCK_RAW,
                libc::NETLINK_SOCK_DIAG,
                Errno::ACCESS,
            ),
            (
                AF_INET,
                SOCK_STREAM,
                libc::IPPROTO_MPTCP,
                Errno::PROTONOSUPPORT,
            ),
            (libc::AF_VSOCK, SOCK_STREAM, 0, Errno::AFNOSUPPORT),
        ] {
            assert_eq!(guest.socket(family, kind, protocol), Err(error));
        }
        let socket = guest.socket(AF_INET, SOCK_STREAM, 0).unwrap();
        let mut set = |level, name| {
            guest.call(
                Op::SetOption,
                socket,
                &[word(level), word(name), 4],
                [&[1, 0, 0, 0], b""],
            )
        };
        assert_eq!(set(libc::IPPROTO_TCP, libc::TCP_NODELAY), Ok(0));
        for (level, name) in [
            (libc::SOL_SOCKET, libc::SO_MARK),
            (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER),
            (libc::IPPROTO_IP, libc::IP_OPTIONS),
            (libc::IPPROTO_IP, libc::IP_TRANSPARENT),
            (libc::IPPROTO_TCP, libc::TCP_REPAIR),
        ] {
            assert_eq!(set(level, name), Err(Errno::NOPROTOOPT));
        }
        guest.finish();
    });
}

#[test]
fn the_hosts_unix_sockets_need_their_own_flag() {
    each_guest(|site, start| {
        // A path to the site could be too long for an address.
        let folder = std::fs::File::open(site.root()).unwrap();
        let short = |name| {
            format!(
                "/proc/self/fd/{}/{name}",
                std::os::fd::AsRawFd::as_raw_fd(&folder)
            )
        };
        let name = format!("@{}", site.root().file_name().unwrap().to_str().unwrap());
        let hidden = net::SocketAddr::from_abstract_name(&name[1..]).unwrap();
        let listeners = [
            UnixListener::bind(short("rw/stream")).unwrap(),
            UnixListener::bind(short("secret/stream")).unwrap(),
            UnixListener::bind_addr(&hidden).unwrap(),
        ];
        let inbox = UnixDatagram::bind(short("rw/inbox")).unwrap();
        symlink("../secret/stream", site.path("rw/link")).unwrap();

        let mut guest = start(&["--net", "--rw", "."]);
        for path in ["rw/stream", "secret/stream", "rw/link", &name] {
            assert_eq!(
                guest.attach(Op::Connect, SOCK_STREAM, &unix(path)).err(),
                DENIED,
                "{path}"
            );
        }
        let socket = guest.socket(AF_UNIX, SOCK_DGRAM, 0).unwrap();
        assert_eq!(guest.send(socket, 0, &unix("rw/inbox")).err(), DENIED);
        assert_eq!(
            guest
                .attach(Op::Bind, SOCK_STREAM, &unix(&format!("{name}-new")))
                .err(),
            DENIED
        );
        // Its own socket works, but not the host's under the same name.
        let own = guest
            .attach(Op::Bind, SOCK_STREAM, &unix("rw/own"))
            .unwrap();
        guest.listen(own).unwrap();
        guest
            .attach(Op::Connect, SOCK_STREAM, &unix("rw/own"))
            .unwrap();
        guest.call(Op::Name, own, &[0], [b"", b""]).unwrap();
        assert_eq!(guest.out[..9], unix("rw/own\0"));
        guest.two(Op::Rename, CWD, "rw/own", "rw/moved", 0).unwrap();
        for (op, from, to, flags) in [
            (Op::Link, "rw/stream", "rw/own", 0),
            (Op::Rename, "rw/stream", "rw/own", 0),
            (
                Op::Rename,
                "rw/moved",
                "rw/stream",
                libc::RENAME_EXCHANGE.into(),
            ),
        ] {
            assert_eq!(guest.two(op, CWD, from, to, flags).err(), DENIED);
        }
        std::fs::hard_link(site.path("rw/stream"), site.path("rw/own")).unwrap();
        assert_eq!(
            guest
                .attach(Op::Connect, SOCK_STREAM, &unix("rw/own"))
                .err(),
            DENIED
        );
        assert!(guest.finish()[0].ends_with(&format!("--unix {}", site.absolute("rw/stream"))));
        for listener in &listeners {
            listener.set_nonblocking(true).unwrap();
            assert_eq!(listener.accept().unwrap_err().kind(), WouldBlock);
        }
        inbox.set_nonblocking(true).unwrap();
        assert_eq!(inbox.recv(&mut [0]).unwrap_err().kind(), WouldBlock);

        let mut guest = start(&[
            "--unix",
            "secret/stream",
            "--unix",
            &name,
            "--unix",
            "secret/new",
        ]);
        for (path, listener) in [("secret/stream", &listeners[1]), (&name, &listeners[2])] {
            guest.attach(Op::Connect, SOCK_STREAM, &unix(path)).unwrap();
            listener.accept().unwrap();
        }
        let server = guest
            .attach(Op::Bind, SOCK_STREAM, &unix("secret/new"))
            .unwrap();
        guest.listen(server).unwrap();
        UnixStream::connect(short("secret/new")).unwrap();
        guest.at(Op::Unlink, CWD, "secret/new", &[0]).unwrap();
        assert_eq!(
            guest
                .attach(Op::Bind, SOCK_STREAM, &unix("secret/other"))
                .err(),
            DENIED
        );
        assert_eq!(
            guest.at(Op::Unlink, CWD, "secret/stream", &[0]).err(),
            DENIED
        );
        drop(UnixListener::bind(short("secret/new")).unwrap());
        // Another test's child may hold it open until it executes.
        eventually(|| guest.at(Op::Unlink, CWD, "secret/new", &[0]).ok()).unwrap();
        assert_eq!(guest.write("secret/new", "").err(), DENIED);
        assert_eq!(guest.at(Op::Unlink, CWD, "secret/file", &[0]).err(), DENIED);
        guest.finish();
    });
}
