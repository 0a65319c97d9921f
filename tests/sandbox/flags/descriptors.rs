//! The caller's descriptors reach the program if something names them, and not otherwise.

use crate::site::Site;

#[test]
fn process_substitution_works_both_ways() {
    let script = r#"
        limen run -- diff <(echo a) <(echo a)
        limen run -- grep --file=<(echo b) <(echo a; echo b)
        limen run -- sh -c 'echo c >$0' >(cat) | cat"#;
    assert_eq!(Site::new().run(script).exits(0).text(), "b\nc\n");
}

#[test]
fn only_a_named_descriptor_is_passed() {
    let site = Site::new();
    site.write("file", "one\ntwo\nthree\n");
    site.write("m.toml", "version = 1\nenvironment.fd = [7]");
    let script = r#"
        exec 7<file 8<file
        limen run -- sh -c 'cat <&7 || cat /dev/fd/7 || echo closed'
        limen run --fd 7 -- sh -c 'read a <&7; echo $a; cat <&8 || echo x >/dev/fd/7 || echo closed'
        limen run --manifest m.toml -- sh -c 'read a <&7; echo $a'
        cat <&7
        limen run --fd 7 -- python3 -c 'import os; print([os.dup(0) for _ in range(5)])'"#;
    let expected = "closed\none\nclosed\ntwo\nthree\n[3, 4, 5, 6, 8]\n";
    assert_eq!(site.run(script).exits(0).text(), expected);
    let outcome = site.run("limen run --fd 9 -- true").exits(2);
    outcome.complains(&["cannot pass descriptor 9: it is not open"]);
}

#[test]
fn a_reader_sees_the_end_when_the_program_closes_its_descriptor() {
    let script = "mkfifo out ended; (cat out; echo ended) >ended &
        limen run --fd 5 -- sh -c 'exec 5>&-; cat' <ended 5>out";
    assert_eq!(Site::new().run(script).exits(0).text(), "ended\n");
}

#[test]
fn make_shares_its_jobserver_and_no_variables() {
    let site = Site::new();
    site.write("Makefile", "all:\n\t+@limen run --rw . -- make -sf inner\n");
    // Each job waits for the other, so they end only if they run at once.
    let inner = "all: a b\na:\n\techo met$(TOKEN) >fifo\nb:\n\tcat fifo\n";
    site.write("inner", inner);
    let outcome = site.run("mkfifo fifo; make -s -j2 TOKEN=secret").exits(0);
    assert_eq!((&*outcome.text(), &*outcome.stderr), ("met\n", ""));
}

#[test]
fn a_jobserver_in_a_fifo_is_granted() {
    let script = "mkfifo tokens; exec 9<>tokens; echo + >&9
        MAKEFLAGS=\"-j2 --jobserver-auth=fifo:$PWD/tokens\" limen run -- sh -c 'head -n1 <>tokens'";
    assert_eq!(Site::new().run(script).exits(0).text(), "+\n");
}

#[test]
fn activated_sockets_are_served_with_no_flag() {
    let site = Site::new();
    site.write(
        "activate.py",
        "import os, socket, sys
listener = socket.create_server(('127.0.0.1', 0))
client = socket.create_connection(listener.getsockname())
client.send(b'hello')
assert listener.fileno() == 3
listener.set_inheritable(True)
client.set_inheritable(True)
os.environ.update(LISTEN_PID=str(os.getpid() + int(sys.argv[1])), LISTEN_FDS='1', LISTEN_FDNAMES='web')
os.execvp('limen', ['limen', 'run', '--ro', 'serve.py', '--', 'python3', 'serve.py'])",
    );
    site.write(
        "serve.py",
        "import os, socket
if os.getenv('LISTEN_PID') == str(os.getpid()):
    print(os.environ['LISTEN_FDNAMES'], socket.socket(fileno=3).accept()[0].recv(9))
else:
    print(os.dup(0))",
    );
    let outcome = site.run("python3 activate.py 0; python3 activate.py 1");
    assert_eq!(outcome.exits(0).text(), "web b'hello'\n3\n");
}
