//! Redis and nginx on loopback. The client is the least that will do, so that its own work
//! hides nothing: one connection, one request at a time.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use super::meter::Meter;
use crate::libos::find_server;
use crate::server::{free_address, start};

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
    let Ok(program) = find_server("redis-server").or_else(|_| find_server("redis-check-rdb"))
    else {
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
    let Ok(program) = find_server("nginx") else {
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
