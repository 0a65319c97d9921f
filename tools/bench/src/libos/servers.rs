//! A server on one CPU, with all that its sandbox needs, and the client on the other.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;
use rustix::thread::sched_setaffinity;

use super::client::{Client, Exchange};
use super::job::Job;
use super::options::Variant;
use super::programs::{find_server, server_program};
use super::setup::{Cpus, Setup, leave_out};
use crate::Report;

const PAGES: [(&str, usize); 2] = [("1k", 1 << 10), ("32k", 32 << 10)];
const LONGEST_REPLY: usize = 33 << 10;
const VALUE_SIZE: usize = 512;

fn wait_until_it_listens(job: &mut Job, address: SocketAddr) -> Result<()> {
    let start = Instant::now();
    while TcpStream::connect(address).is_err() {
        job.check()?;
        ensure!(start.elapsed().as_secs() < 60, "the server does not listen");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// Loads a server. Gives for each test the requests a second, and the requests a CPU-second of
/// the server.
type Load = fn(&Setup, &Job, SocketAddr, &[(&str, Exchange)]) -> Result<Vec<f64>>;

/// A [`Load`] by wrk, for tests that are named after a page.
fn by_wrk(
    setup: &Setup,
    job: &Job,
    address: SocketAddr,
    tests: &[(&str, Exchange)],
) -> Result<Vec<f64>> {
    let seconds = format!("-d{}s", setup.plan.scaled(2));
    let mut figures = Vec::new();
    for (page, _) in tests {
        let mut wrk = setup.command(Variant::Native, Cpus::Second, "wrk");
        wrk.args(["-t1", "-c50", &seconds, &format!("http://{address}/{page}")]);
        let (text, cpu) = job.cpu_during(|| Job::output(&mut wrk))?;
        let has_errors = text.contains("Non-2xx") || text.contains("Socket errors");
        ensure!(!has_errors, "requests have failed: {text}");
        let number = |mark: &str| {
            let line = text.lines().find(|line| line.contains(mark));
            let mut words = line.unwrap_or_default().split_whitespace();
            let number = words.find_map(|word| word.parse::<f64>().ok());
            number.with_context(|| format!("wrk's output lacks '{mark}': {text}"))
        };
        figures.extend([number("Requests/sec:")?, number(" requests in ")? / cpu]);
    }
    Ok(figures)
}

/// A [`Load`] by our own [`Client`].
fn by_client(
    setup: &Setup,
    job: &Job,
    address: SocketAddr,
    tests: &[(&str, Exchange)],
) -> Result<Vec<f64>> {
    sched_setaffinity(None, &setup.cpu_set(Cpus::Second))?;
    let slice = setup.plan.slice();
    let mut client = Client::connect(address, LONGEST_REPLY)?;
    let mut figures = Vec::new();
    for (_, exchange) in tests {
        client.load(exchange, 3 * slice)?;
        let ((requests, seconds), cpu) = job.cpu_during(|| client.load(exchange, 10 * slice))?;
        figures.extend([requests / seconds, requests / cpu]);
    }
    Ok(figures)
}

/// `arguments` prepares the server for an address.
fn throughput(
    setup: &Setup,
    report: &mut Report,
    (program, name): (io::Result<PathBuf>, &str),
    load: Load,
    tests: &[(&str, Exchange)],
    arguments: impl Fn(SocketAddr) -> Result<Vec<String>>,
) -> Result<()> {
    let program = match program {
        Ok(program) => program,
        Err(error) => {
            leave_out(report, name, &error.into());
            return Ok(());
        }
    };
    let table = setup.rounds(report, name, |variant| {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let mut command = setup.command(variant, Cpus::First, &program);
        let mut job = Job::start(command.args(arguments(address)?))?;
        wait_until_it_listens(&mut job, address)?;
        // A thread of its own, because it changes its affinity.
        let figures = thread::scope(|scope| {
            let client = scope.spawn(|| load(setup, &job, address, tests));
            client.join().expect("the client does not panic")
        });
        job.check().and(figures)
    })?;
    let names: Vec<_> = tests.iter().map(|&(name, _)| name).collect();
    table.add_throughputs(report, name, &names);
    for (index, test) in names.iter().enumerate() {
        let share = table.column(|round| 100.0 * round[2 * index] / round[2 * index + 1]);
        share.add_values(
            report,
            &format!("{name}-load-{test}"),
            "% of the server's CPU",
        );
    }
    Ok(())
}

/// With `sendfile`, `tcp_nopush` and an access log, as Debian configures it; then without the log.
pub fn nginx(setup: &Setup, report: &mut Report) -> Result<()> {
    serve_pages(setup, report, "nginx", "access.log", by_client)?;
    serve_pages(setup, report, "nginx-unlogged", "off", by_client)
}

pub fn nginx_under_wrk(setup: &Setup, report: &mut Report) -> Result<()> {
    match find_server("wrk") {
        Ok(_) => serve_pages(setup, report, "nginx-wrk", "access.log", by_wrk)?,
        Err(error) => leave_out(report, "nginx-wrk", &error.into()),
    }
    Ok(())
}

fn serve_pages(
    setup: &Setup,
    report: &mut Report,
    name: &str,
    log: &str,
    load: Load,
) -> Result<()> {
    const END: &[u8] = b"</html>";
    for (name, size) in PAGES {
        let page = [&vec![b'x'; size - END.len()], END].concat();
        fs::write(setup.dir().join(name), page)?;
    }
    let tests = PAGES.map(|(name, _)| {
        let exchange = Exchange {
            request: format!("GET /{name} HTTP/1.1\r\nHost: localhost\r\n\r\n").into(),
            start: b"HTTP/1.1 200 ",
            end: END,
        };
        (name, exchange)
    });
    // Under root the workers would become nobody, who may not be let into the folder.
    let user = if geteuid().is_root() {
        "user root;"
    } else {
        ""
    };
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|kind| format!("{kind}_temp_path temporary;"));
    let temporary = temporary.concat();
    let server = (find_server("nginx"), name);
    throughput(setup, report, server, load, &tests, |address| {
        let config = format!(
            "daemon off; {user} worker_processes 2; pid nginx.pid; events {{}}
             http {{ access_log {log}; sendfile on; tcp_nopush on; {temporary}
                     keepalive_requests 100000000; server {{ listen {address}; root .; }} }}"
        );
        fs::write(setup.dir().join("nginx.conf"), config)?;
        fs::write(setup.dir().join("access.log"), "")?;
        let dir = setup.dir().to_string_lossy();
        let arguments = ["-e", "stderr", "-c", "nginx.conf", "-p", &dir];
        Ok(arguments.map(Into::into).into())
    })
}

pub fn memcached(setup: &Setup, report: &mut Report) -> Result<()> {
    let value = "x".repeat(VALUE_SIZE);
    let set = Exchange {
        request: format!("set key 0 0 {VALUE_SIZE}\r\n{value}\r\n").into(),
        start: b"STORED",
        end: b"\r\n",
    };
    let get = Exchange {
        request: b"get key\r\n".into(),
        start: b"VALUE key 0 ",
        end: b"END\r\n",
    };
    let tests = [("set", set), ("get", get)];
    let server = (find_server("memcached"), "memcached");
    throughput(setup, report, server, by_client, &tests, |address| {
        // It heeds -u only under root, where it insists on one.
        let line = format!("-t 4 -u root -l {} -p {}", address.ip(), address.port());
        Ok(line.split(' ').map(Into::into).collect())
    })
}

/// redis-benchmark does more for each request than Redis, which then waits. This client does less.
pub fn redis(setup: &Setup, report: &mut Report) -> Result<()> {
    let value = "x".repeat(VALUE_SIZE);
    let set = format!("*3\r\n$3\r\nSET\r\n$3\r\nkey\r\n${VALUE_SIZE}\r\n{value}\r\n");
    let get = "*2\r\n$3\r\nGET\r\n$3\r\nkey\r\n";
    let exchange = |request: String, start, end| Exchange {
        request: request.into(),
        start,
        end,
    };
    let tests = [
        ("set", exchange(set, b"+OK", b"\r\n")),
        ("get", exchange(get.into(), b"$", b"x\r\n")),
        // These count as one request.
        (
            "get-16",
            exchange(get.repeat(16) + "PING\r\n", b"$", b"+PONG\r\n"),
        ),
    ];
    let server = (server_program(setup.dir()), "saturated");
    throughput(setup, report, server, by_client, &tests, |address| {
        let (host, port) = (address.ip().to_string(), address.port().to_string());
        let arguments = ["--save", "", "--bind", &host, "--port", &port];
        Ok(arguments.map(Into::into).into())
    })
}
