//! nginx with a master and two workers.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;

use limen_bench::libos::find_server;
use rustix::process::{Signal, geteuid};

use crate::load::Load;
use crate::site::{Site, free_address, places, serving, start_server, until};
use crate::wire::{Wire, pattern};

const RELOADS: usize = 3;
const SIZES: [usize; 4] = [0, 100, 5000, 300_000];

/// Directives that keep nginx out of the machine's /var/lib.
pub fn temporary_folders(folder: &str) -> String {
    let kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let line = |kind| format!("{kind}_temp_path {folder}/{kind};\n");
    kinds.map(line).concat()
}

fn configure(site: &Site, address: SocketAddr, generation: usize) {
    let temporary = temporary_folders(".");
    let config = format!(
        "daemon off; worker_processes 2; pid nginx.pid; error_log error.log notice; events {{}}
         http {{
             access_log access.log; sendfile on; {temporary}
             server {{
                 listen {address}; root pages;
                 location /generation {{ return 200 {generation}; }}
             }}
         }}"
    );
    site.write("nginx.conf", config);
}

#[test]
fn reloads_under_load_and_fails_no_request() {
    for place in places() {
        let (site, address) = (Site::new(), free_address());
        let pages = SIZES.map(|size| (format!("/{size}"), pattern(size, size)));
        for (path, page) in &pages {
            site.write(&format!("pages{path}"), page);
        }
        site.write("pages/private", "");
        fs::set_permissions(site.path("pages/private"), Permissions::from_mode(0o600)).unwrap();
        configure(&site, address, 0);
        let args = ["-e", "stderr", "-c", "nginx.conf", "-p"];
        let program = find_server("nginx").unwrap();
        let mut command = serving(&place, address).command(site.dir(), program, &args);
        let mut nginx = start_server(command.arg(site.dir()), address);
        let get = move |path: &str| Wire::connect(address).get(path);
        let logged = |text: &str| site.read("error.log").matches(text).count();

        // A connection for each request, because a reload may close one that is idle.
        let load = Load::start(|client| {
            let pages = pages.clone();
            move |step| {
                let (path, page) = &pages[(client + step) % pages.len()];
                let (status, body) = get(path);
                assert!(status == 200 && body == *page, "{path}: status {status}");
            }
        });
        for generation in 1..=RELOADS {
            load.advance(40);
            configure(&site, address, generation);
            nginx.signal(Signal::HUP);
            until(&mut nginx, "retires its workers", || {
                logged("exited with code 0") == 2 * generation
            });
            assert_eq!(get("/generation"), (200, generation.to_string()));
        }
        load.advance(40);
        let requests = load.finish().iter().sum::<usize>() + RELOADS;
        let pid = nginx.pid().as_raw_nonzero();
        assert_eq!(site.read("nginx.pid"), format!("{pid}\n"));

        // As logrotate does it.
        fs::rename(site.path("access.log"), site.path("access.old")).unwrap();
        nginx.signal(Signal::USR1);
        until(&mut nginx, "reopens", || logged(": reopening logs") == 3);
        // Under root the workers are nobody.
        let status = if geteuid().is_root() { 403 } else { 200 };
        assert_eq!(get("/private").0, status);

        nginx.signal(Signal::QUIT);
        assert_eq!(nginx.finish().exits(0).stderr, "");
        assert!(!site.path("nginx.pid").exists());
        let lines = ["access.old", "access.log"].map(|log| site.read(log).lines().count());
        assert_eq!(lines[0] + lines[1], requests + 1);
        assert_eq!(logged("exited with code 0"), 2 * (RELOADS + 1));
        let trouble = logged("[alert]") + logged("[emerg]") + logged("[crit]");
        assert_eq!(trouble, 0, "{}", site.read("error.log"));
    }
}
