//! Redis and nginx on loopback. The client is the least that will do, so that its own work
//! hides nothing: one connection, one request at a time.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, bail, ensure};

use super::meter::Meter;
use super::streams::LOOPBACK;

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        // It can only have ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn find(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(["/usr/sbin".into()]);
    dirs.map(|dir| dir.join(name)).find(|file| file.is_file())
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind(LOOPBACK)?.local_addr()?)
}

fn start(command: &mut Command, address: SocketAddr) -> Result<(Server, BufReader<TcpStream>)> {
    let mut server = Server(command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()?);
    // A guest's clock leaps while it waits for the host's files, so count tries instead.
    for _ in 0..100_000 {
        if let Ok(stream) = TcpStream::connect(address) {
            stream.set_nodelay(true)?;
            return Ok((server, BufReader::with_capacity(64 << 10, stream)));
        }
        if let Some(status) = server.0.try_wait()? {
            bail!("{:?} ended early ({status})", command.get_program());
        }
        thread::sleep(Duration::from_millis(5));
    }
    bail!("{:?} does not listen", command.get_program())
}

const REDIS: [(&str, &str, &str); 2] = [
    (
        "redis-set",
        "*3\r\n$3\r\nSET\r\n$3\r\nkey\r\n$3\r\nxxx\r\n",
        "+OK\r\n",
    ),
    (
        "redis-get",
        "*2\r\n$3\r\nGET\r\n$3\r\nkey\r\n",
        "$3\r\nxxx\r\n",
    ),
];

fn redis(meter: &mut Meter) -> Result<()> {
    // The server and its checker are one program. Debian has the checker without a service.
    let Some(program) = find("redis-server").or_else(|| find("redis-check-rdb")) else {
        meter.skip("redis", "install redis-tools or redis-server");
        return Ok(());
    };
    let address = free_address()?;
    let mut command = Command::new(program);
    command.arg0("redis-server");
    command.args(["--bind", "127.0.0.1", "--save", "", "--port"]);
    let (_server, mut client) = start(command.arg(address.port().to_string()), address)?;
    for (case, request, expected) in REDIS {
        let mut reply = vec![0; expected.len()];
        let mut exchange = || {
            client.get_mut().write_all(request.as_bytes())?;
            client.read_exact(&mut reply)?;
            ensure!(reply == expected.as_bytes(), "Redis gave a wrong reply");
            Ok(())
        };
        exchange()?;
        meter.measure_payload(case, 300, &mut exchange)?;
    }
    Ok(())
}

const PAGES: [(&str, usize); 2] = [("nginx-1k", 1 << 10), ("nginx-32k", 32 << 10)];

fn get(client: &mut BufReader<TcpStream>, request: &str, body: &mut [u8]) -> Result<()> {
    client.get_mut().write_all(request.as_bytes())?;
    let mut line = String::new();
    client.read_line(&mut line)?;
    ensure!(line.starts_with("HTTP/1.1 200"), "nginx replied {line:?}");
    while line.len() > 2 {
        line.clear();
        client.read_line(&mut line)?;
    }
    Ok(client.read_exact(body)?)
}

fn nginx(meter: &mut Meter) -> Result<()> {
    let Some(program) = find("nginx") else {
        meter.skip("nginx", "install nginx");
        return Ok(());
    };
    let (address, dir) = (free_address()?, env::current_dir()?);
    // Without sendfile, each page is fetched from nginx's memory.
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary
        .map(|kind| format!("{kind}_temp_path .;"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
         http {{ access_log access.log; keepalive_requests 100000000; sendfile off; {temporary}
                 server {{ listen {address}; root .; }} }}"
    );
    fs::write("nginx.conf", config)?;
    let mut command = Command::new(program);
    command
        .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
        .arg(dir);
    let (_server, mut client) = start(&mut command, address)?;
    for (case, size) in PAGES {
        let mut body = vec![b'x'; size];
        fs::write(case, &body)?;
        let request = format!("GET /{case} HTTP/1.1\r\nHost: localhost\r\n\r\n");
        meter.measure_payload(case, 100, &mut || get(&mut client, &request, &mut body))?;
    }
    Ok(())
}

pub fn run(meter: &mut Meter) -> Result<()> {
    if REDIS.iter().any(|(case, ..)| meter.wants(case)) {
        redis(meter)?;
    }
    if PAGES.iter().any(|(case, _)| meter.wants(case)) {
        nginx(meter)?;
    }
    Ok(())
}
