//! The example units and their manifests, with Debian's own configuration of each server.
//!
//! The test plays systemd, in a folder that stands for / and on a port of loopback.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;

use limen_bench::libos::{find_server, server_program, unpacked};
use limen_test::place::Place;
use limen_test::running::{Running, run, timeout};
use rustix::process::Signal;

use crate::LIMEN;
use crate::nginx::temporary_folders;
use crate::redis::Redis;
use crate::site::{Site, free_address, start_server, until};
use crate::wire::Wire;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/systemd");

struct Service {
    site: Site,
    address: SocketAddr,
    unit: String,
}

impl Service {
    /// `program` is where Debian installs the server.
    fn new(name: &str, program: &str) -> Self {
        let (site, address, unit) = (Site::new(), free_address(), String::new());
        let mut service = Self {
            site,
            address,
            unit,
        };
        let example = |file: &str| fs::read_to_string(Path::new(EXAMPLES).join(file)).unwrap();
        let manifest = service.moved(&example(&format!("{name}.toml")));
        service
            .site
            .write(&format!("etc/limen/{name}.toml"), manifest);
        let server = match name {
            "redis" => server_program(service.site.dir()).unwrap(),
            _ => find_server(name).unwrap(),
        };
        let file = format!("limen-{name}.service");
        let unit = service
            .moved(&example(&file))
            .replace("ExecStart=limen", &format!("ExecStart={LIMEN}"));
        let unit = unit.replace(program, server.to_str().unwrap());
        service.site.write(&file, &unit);
        service.unit = unit.replace("\\\n", " ");
        for folder in ["var/lib", "var/log"] {
            service.site.mkdir(&format!("{folder}/{name}"));
        }
        service
            .site
            .mkdir(&format!("run/{}", service.setting("RuntimeDirectory")));
        service.verify(&file);
        service
    }

    fn verify(&self, file: &str) {
        if !Path::new("/usr/bin/systemd-analyze").exists() {
            return limen_test::skip::part("the unit's syntax", "there is no systemd-analyze");
        }
        let mut command = Place::Linux.command(self.site.dir(), "systemd-analyze", &["verify"]);
        let outcome = run(command.arg(self.site.path(file))).exits(0);
        // It only warns of a setting that it does not know.
        assert!(!outcome.stderr.contains(file), "{outcome}");
    }

    /// The text, with the machine's folders and ports replaced by the test's.
    fn moved(&self, text: &str) -> String {
        let mut text = text.replace("6379", &self.address.port().to_string());
        for (theirs, ours) in [
            ("listen [::]:80 default_server;", String::new()),
            ("listen 80 ", format!("listen {} ", self.address)),
            ("[::]:80", self.address.to_string()),
            // The one change that the unit asks for.
            ("pid /run/nginx.pid", "pid /run/nginx/nginx.pid".into()),
        ] {
            text = text.replace(theirs, &ours);
        }
        for folder in ["/etc/", "/var/", "/run/"] {
            text = text.replace(folder, &format!("\0{folder}"));
        }
        text.replace('\0', self.site.dir().to_str().unwrap())
    }

    fn install(&self, file: &str) {
        let text = fs::read_to_string(unpacked().join(file)).expect("run scripts/setup.sh");
        self.site.write(file, self.moved(&text));
    }

    fn setting(&self, key: &str) -> &str {
        let mut settings = self.unit.lines().filter_map(|line| line.split_once('='));
        settings.find(|(own, _)| *own == key).expect(key).1
    }

    /// The shell splits these lines as systemd does.
    fn command(&self, key: &str, more: &str) -> Command {
        let line = format!("exec {} {more}", self.setting(key));
        Place::Linux.command("/".as_ref(), "sh", &["-c", &line])
    }
}

#[test]
fn redis_tells_when_it_is_ready_and_saves_when_it_is_stopped() {
    let service = Service::new("redis", "/usr/bin/redis-server");
    let site = &service.site;
    service.install("etc/redis/redis.conf");
    let systemd = UnixDatagram::bind(site.path("run/notify")).unwrap();
    systemd.set_read_timeout(Some(timeout())).unwrap();
    let hear = |word: &str| loop {
        let mut message = [0; 4096];
        let len = systemd.recv(&mut message).expect(word);
        if String::from_utf8_lossy(&message[..len]).contains(word) {
            break;
        }
    };
    for count in [":1", ":2"] {
        let mut command = service.command("ExecStart", "");
        let server = Running::start(command.env("NOTIFY_SOCKET", site.path("run/notify")));
        hear("READY=1");
        let mut redis = Redis::connect(server, service.address);
        let pid = redis.server.pid().as_raw_nonzero();
        assert_eq!(site.read("run/redis/redis-server.pid"), format!("{pid}\n"));
        redis.in_background("BGSAVE");
        assert_eq!(redis.wire.ask("INCR starts"), count);
        redis.server.signal(Signal::TERM);
        hear("STOPPING=1");
        assert_eq!(redis.server.finish().exits(0).stderr, "");
    }
    assert!(
        site.read("var/log/redis/redis-server.log")
            .contains("DB saved on disk")
    );
}

#[test]
fn nginx_is_reloaded_and_stopped() {
    let service = Service::new("nginx", "/usr/sbin/nginx");
    let (site, address) = (&service.site, service.address);
    for file in ["nginx.conf", "mime.types", "sites-available/default"] {
        service.install(&format!("etc/nginx/{file}"));
    }
    let default = site.path("etc/nginx/sites-available/default");
    site.mkdir("etc/nginx/sites-enabled");
    symlink(&default, site.path("etc/nginx/sites-enabled/default")).unwrap();
    let temporary = service.moved(&temporary_folders("/var/lib/nginx"));
    site.write("etc/nginx/conf.d/temporary.conf", temporary);
    site.write("var/www/html/index.html", "old");
    site.write("var/www/new/index.html", "new");

    let config = service.moved("-c /etc/nginx/nginx.conf");
    let mut nginx = start_server(&mut service.command("ExecStart", &config), address);
    let page = || Wire::connect(address).get("/");
    assert_eq!(page(), (200, "old".into()));
    let changed = fs::read_to_string(&default)
        .unwrap()
        .replace("www/html", "www/new");
    fs::write(default, changed).unwrap();
    let pid = nginx.pid().as_raw_nonzero().to_string();
    run(service.command("ExecReload", "").env("MAINPID", pid)).exits(0);
    until(&mut nginx, "reloads", || page() == (200, "new".into()));
    assert_eq!(service.setting("KillSignal"), "SIGQUIT");
    nginx.signal(Signal::QUIT);
    let outcome = nginx.finish().exits(0);
    assert!(!outcome.stderr.contains("limen run"), "{outcome}");
    let errors = site.read("var/log/nginx/error.log");
    assert!(!errors.contains("failed"), "{errors}");
    assert!(
        site.read("var/log/nginx/access.log")
            .contains("\"GET / HTTP/1.1\" 200")
    );
}
