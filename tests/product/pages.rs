//! The pages of the documentation: their commands work, and their links lead somewhere.

use std::fs;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use limen_test::running::run;
use limen_test::shell::{bash, stdout};
use limen_test::{root, scratch};

/// A page uses at most one of these ports. Its test takes a free one instead.
const PORTS: [&str; 2] = ["8080", "4433"];

/// The text of a page's blocks in one language, joined.
fn blocks(page: &str, language: &str) -> String {
    let all = page.split("```").skip(1).step_by(2);
    all.filter_map(|it| it.strip_prefix(language)?.strip_prefix('\n'))
        .collect()
}

/// Pastes the `sh` blocks before a page's first section into a shell. What they print must be
/// the `text` blocks there, in which `...` stands for the rest of a line.
fn paste_opening(page: &str) {
    let page = fs::read_to_string(root().join(page)).unwrap();
    let mut opening = page.split("\n## ").next().unwrap().to_owned();
    if let Some(port) = PORTS.into_iter().find(|port| opening.contains(port)) {
        let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
        opening = opening.replace(port, &free.unwrap().port().to_string());
    }
    let (script, expected) = (blocks(&opening, "sh"), blocks(&opening, "text"));
    assert!(script.contains("limen ") && !expected.is_empty());
    let dir = scratch();
    let mut shell = bash(&dir, &format!("set +euo pipefail; exec 2>&1\n{script}"));
    shell.env("LC_ALL", "C").env("no_proxy", "*");
    shell.stdin(Stdio::null()).stdout(Stdio::piped());
    let output = run(shell.process_group(0)).text();
    let agrees = |(line, expected): (&str, &str)| match expected.strip_suffix("...") {
        Some(start) => line.starts_with(start),
        None => line == expected,
    };
    let is_as_shown = output.lines().count() == expected.lines().count()
        && output.lines().zip(expected.lines()).all(agrees);
    assert!(
        is_as_shown,
        "{script}\nprints\n{output}\nand not\n{expected}"
    );
}

macro_rules! openings {
    ($($test:ident: $page:literal,)+) => {
        $(
            #[test]
            fn $test() {
                paste_opening($page);
            }
        )+
    };
}

openings! {
    the_readme_works: "README.md",
    a_tool_is_confined: "docs/manual/sandbox.md",
    a_service_is_confined: "docs/manual/service.md",
    a_secret_is_kept: "docs/manual/secrets.md",
    a_secret_is_handed_over: "docs/manual/attestation.md",
    bpf_is_audited: "docs/manual/audit.md",
}

fn pages() -> Vec<PathBuf> {
    let found = stdout(&mut bash(root(), "find *.md docs examples -name '*.md'"));
    found.lines().map(|name| root().join(name)).collect()
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    let text = fs::read_to_string(page).unwrap();
    text.split("```").step_by(2).collect()
}

/// The files that a page links to, each with the name of a section or an empty one.
fn links(page: &Path) -> Vec<(PathBuf, String)> {
    let prose = prose(page);
    let targets = prose.split("](").skip(1);
    let targets = targets.filter_map(|rest| rest.split(')').next());
    let resolve = |target: &str| match target.split_once('#').unwrap_or((target, "")) {
        ("", section) => (page.to_owned(), section.to_owned()),
        (file, section) => (page.with_file_name(file), section.to_owned()),
    };
    let local = targets.filter(|target| !target.contains("://"));
    local.map(resolve).collect()
}

/// Whether a page has a heading for which GitHub makes this anchor.
fn has_section(page: &Path, anchor: &str) -> bool {
    let anchor_of = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase();
        let is_dropped = |c: char| !c.is_alphanumeric() && !"-_ ".contains(c);
        title.replace(is_dropped, "").replace(' ', "-")
    };
    let is_it = |line: &str| line.starts_with('#') && anchor_of(line) == anchor;
    prose(page).lines().any(is_it)
}

#[test]
fn every_link_leads_somewhere() {
    let (mut broken, mut count) = (Vec::new(), 0);
    for page in pages() {
        for (file, section) in links(&page) {
            let names_section = !section.is_empty() && file.extension() == Some("md".as_ref());
            if !file.exists() || (names_section && !has_section(&file, &section)) {
                broken.push(format!("{}: {}#{section}", page.display(), file.display()));
            }
            count += 1;
        }
    }
    assert!(count > 0 && broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_index_has_every_page() {
    let index = root().join("docs/README.md");
    let listed: Vec<_> = links(&index).into_iter().map(|link| link.0).collect();
    let mut missing = pages();
    missing
        .retain(|it| it.starts_with(root().join("docs")) && *it != index && !listed.contains(it));
    assert!(missing.is_empty(), "{missing:#?}");
}

#[test]
fn the_manual_has_every_flag() {
    let manual = stdout(&mut bash(root(), "cat docs/manual/*.md"));
    for command in ["run", "vm", "audit", "attest", "changes", "sign"] {
        let script = format!("limen {command} -h | grep -oP '^ +(-., )?\\K--[a-z-]+'");
        for flag in stdout(&mut bash(root(), &script)).lines() {
            assert!(
                flag == "--help" || manual.contains(flag),
                "limen {command} {flag}"
            );
        }
    }
}
