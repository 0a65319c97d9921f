//! `--connect` with names and ranges, on a network that has only the test's own servers.

use limen_test::running::Outcome;

use crate::site::Site;

/// `get FLAGS -- ARGUMENTS` is curl in the sandbox, and says "refused" if that fails.
const GET: &str = r#"get() {
    local flags=()
    while [ "$1" != -- ]; do flags+=("$1"); shift; done
    shift
    limen run --ro ../network/cert.pem "${flags[@]}" -- curl -s --cacert ../network/cert.pem "$@" || echo refused
}
set -f
"#;

/// Demands this output of a script, unless the test is skipped.
#[track_caller]
fn check(site: &Site, script: &str, expected: &str) -> Option<Outcome> {
    let outcome = site.run_online(&format!("{GET}{script}"))?.exits(0);
    assert_eq!(outcome.text(), expected, "{outcome}");
    Some(outcome)
}

#[test]
fn a_granted_name_needs_no_other_flag() {
    let script = "get --connect a.test:443 -- https://a.test/ https://A.test/
        get --connect a.test:80 -- http://a.test/ http://a.test/
        get --connect *.a.test:443 -- https://x.a.test/
        get --connect listed.test:80 -- http://listed.test/
        get --connect a.test:80 --dns 127.0.0.54:5353 -- http://a.test/";
    let hosts = ["a", "A", "a", "a", "x.a", "listed", "a"];
    let expected = hosts
        .map(|host| format!("{host}.test at 127.0.0.2\n"))
        .concat();
    if let Some(outcome) = check(&Site::new(), script, &expected) {
        assert_eq!(outcome.stderr, "");
    }
}

#[test]
fn no_name_server_hears_of_another_name() {
    let script = "get -- https://far.test/
        get --connect a.test:443 -- https://secret.a.test/
        get --connect *.a.test:443 -- https://a.test/
        cat ../network/queries";
    if let Some(outcome) = check(&Site::new(), script, &"refused\n".repeat(3)) {
        let hint = |name| {
            format!(
                "limen run: denied looking up {name}; if its port is that of HTTPS, allow it with --connect {name}:443\n"
            )
        };
        let hints = ["far.test", "secret.a.test", "a.test"].map(hint);
        assert_eq!(outcome.stderr, hints.concat());
    }
}

#[test]
fn two_names_on_one_address_are_told_apart() {
    let script = r#"
        granted='--connect a.test:443 --connect a.test:80 --connect a.test:8080'
        get $granted -- --resolve b.test:443:127.0.0.2 https://b.test/
        get $granted -- -H 'Host: b.test' http://a.test/
        get $granted -- -H 'Host: b.test' http://a.test:8080/
        get $granted -- -k https://127.0.0.2/
        get $granted -- http://a.test/ --next -s -H 'Host: b.test' http://a.test/
        get $granted -- --resolve a.test:80:127.0.0.3 http://a.test/
        get --connect a.test:443 -- http://a.test/
        cat ../network/requests"#;
    let refused = |count| "refused\n".repeat(count);
    let expected = format!("{}a.test at 127.0.0.2\n{}a.test\n", refused(4), refused(3));
    if let Some(outcome) = check(&Site::new(), script, &expected) {
        outcome.complains(&[
            "denied connecting to b.test at 127.0.0.2:443; allow it with --connect b.test:443\n",
            "denied connecting to b.test at 127.0.0.2:8080; allow it with --connect b.test:8080\n",
            "denied connecting with no host name to 127.0.0.2:443;",
            "denied connecting to 127.0.0.3:80;",
            "denied connecting to a.test at 127.0.0.2:80; allow it with --connect a.test:80\n",
        ]);
    }
}

#[test]
fn a_change_of_address_is_followed() {
    let script = "limen run --rw ../network/zone --connect a.test:80 -- sh -c '
        curl -s a.test; echo a.test 127.0.0.9 >../network/zone
        until curl -s a.test | grep 127.0.0.9; do sleep 0.2; done'";
    check(
        &Site::new(),
        script,
        "a.test at 127.0.0.2\na.test at 127.0.0.9\n",
    );
}

#[test]
fn a_relayed_socket_behaves_as_on_linux() {
    let site = Site::new();
    site.write(
        "client.py",
        "from socket import *
for family, host in (AF_INET, 'a.test'), (AF_INET6, '::ffff:127.0.0.2'):
    with socket(family) as tcp, tcp.makefile('rb') as lines:
        tcp.connect((host, 22))
        print(tcp.getpeername(), lines.readline())
        tcp.sendall(b'start\\n' + bytes(3_000_000))
        tcp.shutdown(SHUT_WR)
        print(lines.read())
print(socket().connect_ex(('a.test', 23)))
udp = socket(AF_INET, SOCK_DGRAM)
udp.sendto(b'ping', ('a.test', 7))
print(udp.recvfrom(9))
udp.sendto(b'id\\1\\0\\0\\1' + bytes(6) + b'\\1a\\4test\\0\\0\\1\\0\\1', ('127.0.0.53', 53))
answer, sender = udp.recvfrom(512)
print(answer[-4:], sender)",
    );
    let script = "python3 client.py >native
        limen run --ro client.py --connect a.test:7-23 -- python3 client.py | diff native -
        grep -c 3000006 native";
    check(&site, script, "2\n");
}

#[test]
fn quic_is_refused_because_its_name_is_not_read() {
    let script =
        "limen run --connect a.test:443 -- bash -c 'echo >/dev/udp/a.test/443' || echo refused";
    check(&Site::new(), script, "refused\n");
}

#[test]
fn a_granted_name_server_answers_every_name() {
    let script = "get --connect 127.0.0.53:53 --connect *.a.test:80 --connect 127.0.0.3:80 -- x.a.test far.test";
    check(
        &Site::new(),
        script,
        "x.a.test at 127.0.0.2\nfar.test at 127.0.0.3\n",
    );
}

#[test]
fn ranges_end_where_they_say() {
    let script = "for rule in 127.0.0.4/30:80 127.0.0.4-127.0.0.7:1-80; do
            get --connect $rule -- 127.0.0.{3,4,7,8} 127.0.0.4:8080
        done";
    let once = "127.0.0.4 at 127.0.0.4\n127.0.0.7 at 127.0.0.7\nrefused\n";
    check(&Site::new(), script, &once.repeat(2));
}

#[test]
fn learning_writes_the_name_and_not_its_address() {
    let script = "limen run --learn m.toml -- curl -s a.test
        grep connect m.toml
        limen run --manifest m.toml -- curl -s a.test";
    let page = "a.test at 127.0.0.2\n";
    check(
        &Site::new(),
        script,
        &format!("{page}connect = [\"a.test:80\"]\n{page}"),
    );
}
