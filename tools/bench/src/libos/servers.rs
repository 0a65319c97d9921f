//! nginx and memcached on one CPU, with all that their sandbox needs, and the client on the other.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use rustix::process::geteuid;
use rustix::thread::sched_setaffinity;

use super::client::{Client, Exchange};
use super::job::Job;
use super::programs::find_server;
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

/// Gives for each test the requests a second, and the requests a CPU-second of the server.
fn measure(
    setup: &Setup,
    job: &Job,
    address: SocketAddr,
    tests: &[(&str, Exchange)],
) -> Result<Vec<f64>> {
    sched_setaffinity(None, &setup.cpu_set(Cpus::Second))?;
    let slice = setup.options.slice();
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
    [program, name]: [&str; 2],
    tests: &[(&str, Exchange)],
    arguments: impl Fn(SocketAddr) -> Result<Vec<String>>,
) -> Result<()> {
    let program = match find_server(program) {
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
            let client = scope.spawn(|| measure(setup, &job, address, tests));
            client.join().expect("the client does not panic")
        });
        job.check().and(figures)
    })?;
    let names: Vec<_> = tests.iter().map(|&(name, _)| name).collect();
    table.add_throughputs(report, name, &names);
    Ok(())
}

/// With `sendfile`, `tcp_nopush` and an access log, as Debian configures it; then without the log.
pub fn nginx(setup: &Setup, report: &mut Report) -> Result<()> {
    serve_pages(setup, report, "nginx", "access.log")?;
    serve_pages(setup, report, "nginx-unlogged", "off")
}

fn serve_pages(setup: &Setup, report: &mut Report, name: &str, log: &str) -> Result<()> {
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
    throughput(setup, report, ["nginx", name], &tests, |address| {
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
    throughput(setup, report, ["memcached"; 2], &tests, |address| {
        // It heeds -u only under root, where it insists on one.
        let line = format!("-t 4 -u root -l {} -p {}", address.ip(), address.port());
        Ok(line.split(' ').map(Into::into).collect())
    })
}
