//! `docs/manual/syscalls.md`, which is made from the trusted half's table.

use std::collections::BTreeMap;
use std::{env, fs};

use syscalls::Sysno;

const SOURCE: &str = "crates/sandbox/libos/src/sys/calls.rs";

/// Calls under a heading.
type Row<'a> = (&'a str, Vec<&'a str>);

/// The calls that are served, by group, and those that always fail, by errno.
fn read_table(source: &str) -> (Vec<Row<'_>>, Vec<Row<'_>>) {
    let (_, table) = source.split_once("\ncalls! {").unwrap();
    let (table, _) = table.split_once("\n}").unwrap();
    let (_, table) = table.split_once('\n').unwrap();
    let (mut served, mut refused) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for group in table.split("\n\n") {
        let mut lines = group.lines().map(str::trim);
        let title = lines.next().unwrap().strip_prefix("// ");
        let mut calls = Vec::new();
        for line in lines.filter(|line| !line.starts_with("//")) {
            let (names, rest) = line.split_once(" \"").expect(line);
            let (_, body) = rest.split_once(" => ").expect(line);
            let errno = body.strip_prefix("Err(Errno::");
            match errno.and_then(|errno| errno.strip_suffix("),")) {
                Some(errno) => refused.entry(errno).or_default().extend(names.split(" | ")),
                None => calls.extend(names.split(" | ")),
            }
        }
        served.push((title.expect("a group starts with its title"), calls));
    }
    (served, refused.into_iter().collect())
}

fn list(calls: &[&str]) -> String {
    let mut calls = calls.to_vec();
    calls.sort_unstable();
    format!("`{}`", calls.join("`, `"))
}

fn table(heading: &str, rows: &[Row]) -> String {
    let rows = rows.iter().filter(|(_, calls)| !calls.is_empty());
    let rows = rows.map(|(title, calls)| format!("| {title} | {} |\n", list(calls)));
    format!(
        "| {heading} | Calls |\n|---|---|\n{}",
        rows.collect::<String>()
    )
}

fn page(source: &str) -> String {
    let (served, refused) = read_table(source);
    let count: usize = served.iter().map(|(_, calls)| calls.len()).sum();
    let mut missing: Vec<_> = (0..1024)
        .filter_map(Sysno::new)
        .map(|call| call.name())
        .collect();
    for call in served.iter().chain(&refused).flat_map(|(_, calls)| calls) {
        let index = missing.iter().position(|name| name == call);
        missing.remove(index.unwrap_or_else(|| panic!("{call} is no call, or is there twice")));
    }
    format!(
        "# System calls in the sandbox

<!-- Generated: LIMEN_BLESS=1 cargo test --release -p limen --test apps calls -->

`limen run` serves {count} system calls. This page is made from [their table](../../{SOURCE}).
Other pages say [where they differ from Linux's](compatibility.md), and [what the policy denies](run.md).

{}
## Refused

These always fail, with an error that programs expect and without a message.

{}
## Missing

These fail with `ENOSYS`, and each is named once on stderr.

{}
",
        table("Group", &served),
        table("Error", &refused),
        list(&missing)
    )
}

#[test]
fn the_manual_lists_what_the_code_serves() {
    let root = limen_test::root();
    let page = page(&fs::read_to_string(root.join(SOURCE)).unwrap());
    let file = root.join("docs/manual/syscalls.md");
    if env::var_os("LIMEN_BLESS").is_some() {
        fs::write(&file, &page).unwrap();
    }
    assert!(
        fs::read_to_string(file).unwrap() == page,
        "docs/manual/syscalls.md is stale: run this test with LIMEN_BLESS=1"
    );
}
