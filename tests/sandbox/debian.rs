//! Debian's own programs, against their native runs.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use limen_test::compile::scratch;
use limen_test::place::{Place, enclave};
use limen_test::running::{Running, eventually, run, timeout};
use rustix::process::Signal;
use tempfile::TempDir;

/// They run in this order in one folder, so later ones show what earlier ones did.
const COREUTILS: &[&str] = &[
    "true",
    "false",
    "echo hello",
    "printf %05d 42",
    "seq 100000",
    "expr 6 * 7",
    "factor 1234567890",
    "uname -sm",
    "id -u",
    "whoami",
    "printenv LC_ALL",
    "date -u -d @86400",
    "sleep 0.01",
    "test -d .",
    "cat words",
    "cat missing",
    "head -c 70000 words",
    "tail -n 3 words",
    "tac words",
    "wc words",
    "sort words",
    "sort -S 100K --parallel 2 -T . -r words",
    "uniq -c words",
    "cut -c 2-4 words",
    "nl words",
    "od -N 100 words",
    "base64 words",
    "sha256sum words",
    "md5sum words",
    "cksum words",
    "paste words words",
    "fold -w 3 words",
    "shuf --random-source words words",
    "tee empty",
    "mkdir -p a/b/c",
    "cp words a/copy",
    "cp -a a z",
    "mv z/copy z/moved",
    "ln -s ../words a/link",
    "ln words a/hard",
    "readlink a/link",
    "realpath --relative-to . a/link",
    "chmod -R go= a",
    "touch -d @1000000 a/copy",
    "truncate -s 12345 a/copy",
    "install -m 600 words a/installed",
    "dd if=words of=a/dd bs=777 skip=3 conv=fsync status=none",
    "split -b 100K words a/part",
    "mkfifo a/fifo",
    "sync words",
    "shred -n 1 -u a/installed",
    "ls -RF",
    "du -sb z/moved",
    "stat -c %n:%s:%a:%h:%F a/copy a/link a/hard a/fifo",
    "stat -f -c %T .",
    "df --output=size .",
    "sha1sum a/copy a/dd a/partaa a/partab z/moved",
    "rmdir a",
    "rm -r a z",
    "ls -A",
];

#[test]
fn coreutils() {
    let mut rng = fastrand::Rng::with_seed(1);
    let words: Vec<_> = (0..30_000).map(|_| rng.u32(..).to_string()).collect();
    let transcript = |place: &Place| -> Vec<_> {
        let dir = scratch();
        fs::write(dir.path().join("words"), words.join("\n")).unwrap();
        let run_line = |line: &&str| {
            let words: Vec<_> = line.split(' ').collect();
            run(&mut place.command(dir.path(), words[0], &words[1..]))
        };
        COREUTILS.iter().map(run_line).collect()
    };
    let native = transcript(&Place::Linux);
    let failed = COREUTILS
        .iter()
        .zip(&native)
        .filter(|(_, outcome)| outcome.status != Some(0));
    let failed: Vec<_> = failed.map(|(line, _)| *line).collect();
    assert_eq!(failed, ["false", "cat missing", "rmdir a"]);
    for place in Place::delegates(&[]) {
        let pairs = transcript(&place).into_iter().zip(&native);
        let failures: Vec<_> = pairs
            .filter_map(|(ours, native)| ours.differs_from(native))
            .collect();
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    }
}

const SQL: &str = "
    create table t(id integer primary key, word text);
    with recursive n(i) as (select 1 union all select i + 1 from n where i < 5000)
        insert into t select i, hex(i * i * 7919) from n;
    create index by_word on t(word);
    begin; delete from t where id % 3 = 0; rollback;
    delete from t where id % 5 = 0;
    vacuum;
    update t set word = word || word where id % 7 = 0;";
const QUERY: &str = "pragma integrity_check; select count(*), sum(length(word)), max(word) from t;";

#[test]
fn sqlite() {
    for mode in ["delete", "wal"] {
        let setup = format!("pragma journal_mode = {mode}; pragma cache_size = 10;");
        let mut answers = Vec::new();
        for place in Place::each() {
            let dir = scratch();
            let sqlite = |place: &Place, sql: &str| {
                let args = ["-init", "init", "-batch", "db", sql];
                run(&mut place.command(dir.path(), "sqlite3", &args))
                    .exits(0)
                    .text()
            };
            // Otherwise a write-ahead log needs a shared mapping.
            let alone = ".output /dev/null\npragma locking_mode = exclusive;\n.output";
            fs::write(dir.path().join("init"), enclave().map_or("", |_| alone)).unwrap();
            let own = sqlite(&place, &[&setup, SQL, QUERY].concat());
            // Linux must find the same in the files that the run left.
            assert_eq!(own, format!("{mode}\n{}", sqlite(&Place::Linux, QUERY)));
            answers.push(own);
        }
        assert!(answers[0].contains("\nok\n4000|"), "{answers:?}");
        assert!(
            answers.iter().all(|answer| *answer == answers[0]),
            "{answers:?}"
        );
    }
}

struct Redis {
    running: Running,
    port: String,
    connection: BufReader<TcpStream>,
}

impl Redis {
    fn start(place: &Place, dir: &TempDir, args: &[&str]) -> Self {
        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        let text = port.to_string();
        let common = ["--bind", "127.0.0.1", "--save", "", "--port", &text];
        let place = place.with(&["--net"]);
        let server = limen_bench::libos::server_program(dir.path()).unwrap();
        let mut running = Running::start(place.command(dir.path(), server, &common).args(args));
        // Only after this line is the listener surely the server's own.
        while !running.line().contains("Ready to accept connections") {}
        let connection = TcpStream::connect(("127.0.0.1", port)).unwrap();
        connection.set_read_timeout(Some(timeout())).unwrap();
        Self {
            running,
            port: text,
            connection: BufReader::new(connection),
        }
    }

    /// Gives a reply that is a word, a number or a one-line string.
    fn ask(&mut self, command: &str) -> String {
        let request = format!("{command}\r\n");
        self.connection
            .get_mut()
            .write_all(request.as_bytes())
            .unwrap();
        let mut lines = (&mut self.connection).lines().map(Result::unwrap);
        let first = lines.next().unwrap();
        if first.starts_with('$') && first != "$-1" {
            lines.next().unwrap()
        } else {
            first
        }
    }
}

#[test]
fn redis_serves_many_clients() {
    for place in Place::each().chain(Place::delegates(&["--vprocs", "2", "--delegates", "2"])) {
        let dir = scratch();
        let mut redis = Redis::start(&place, &dir, &[]);
        assert_eq!(redis.ask("PING"), "+PONG");
        let load = [
            "-h",
            "127.0.0.1",
            "-p",
            &redis.port,
            "-c",
            "50",
            "-n",
            "2000",
            "-d",
            "512",
        ];
        let mut client = Place::Linux.command(dir.path(), "redis-benchmark", &load);
        run(client.args(["-q", "-t", "set,get,incr,lpush,lrange_100"])).exits(0);
        assert_eq!(redis.ask("GET counter:__rand_int__"), "2000");
        assert_eq!(redis.ask("LLEN mylist"), ":4000");
        assert_eq!(redis.ask("SETRANGE large 5000000 end"), ":5000003");
        assert!(redis.ask("GET large") == "\0".repeat(5_000_000) + "end");
        assert_eq!(redis.ask("BLPOP nothing 0.01"), "*-1");
        assert_eq!(redis.ask("SET brief 1 PX 10"), "+OK");
        eventually(|| (redis.ask("GET brief") == "$-1").then_some(())).unwrap();
        assert_eq!(redis.ask("FLUSHALL ASYNC"), "+OK");
        redis.running.signal(Signal::INT);
        let outcome = redis.running.finish().exits(0);
        assert!(outcome.text().contains("ready to exit"), "{outcome}");
        assert_eq!(outcome.stderr, "");
    }
}

#[test]
fn redis_keeps_its_data() {
    for place in Place::each() {
        for (args, last) in [
            (["--appendonly", "no"], "SAVE"),
            (["--appendonly", "yes"], "SET a b"),
        ] {
            let dir = scratch();
            let mut redis = Redis::start(&place, &dir, &args);
            for count in 1..=200 {
                assert_eq!(redis.ask("RPUSH list item"), format!(":{count}"));
            }
            assert_eq!(redis.ask(last), "+OK");
            // What it has acknowledged must be on the host, even if both halves die now.
            drop(redis);
            assert_eq!(Redis::start(&place, &dir, &args).ask("LLEN list"), ":200");
        }
    }
}
