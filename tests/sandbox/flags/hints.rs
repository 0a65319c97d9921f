//! What a run says of its denials: on stderr, and in `--log`.

use serde_json::{Value, json};

use crate::site::Site;

#[test]
fn only_a_failed_run_has_hints_and_it_ends_with_flags_that_help() {
    let site = Site::new();
    site.write("a", "a\n");
    site.write("it's b", "b\n");
    let quiet = site.run("limen run -- sh -c 'cat a 2>&-; true'").exits(0);
    assert_eq!(quiet.stderr, "");

    let command = "cat a \"it's b\" a";
    let failed = site.run(&format!("limen run -- {command}")).exits(1);
    let last = failed.stderr.lines().last().unwrap();
    let flags = last
        .strip_prefix("limen run: the flags for these: ")
        .unwrap();
    assert_eq!(flags, r"--ro SITE/work/a --ro 'SITE/work/it'\''s b'");
    let flags = flags.replace("SITE", "..");
    let helped = site.run(&format!("limen run {flags} -- {command}"));
    assert_eq!(helped.exits(0).text(), "a\nb\na\n");
}

#[test]
fn of_many_hints_the_last_are_shown_before_the_stats() {
    let outcome =
        Site::new().run("touch $(seq 50); limen run --stats -- sh -c 'cat $(seq 50) 2>&-'");
    let outcome = outcome.exits(1);
    let lines: Vec<_> = outcome.stderr.lines().collect();
    assert_eq!(lines.len(), 23, "{outcome}");
    assert!(lines[0].contains("the last 20 denials") && lines[20].ends_with("work/50"));
    assert!(lines[22].starts_with('{'));
}

fn records(site: &Site) -> Vec<Value> {
    let log = site.portable(&site.read("log"));
    let records = log.lines().map(|line| serde_json::from_str(line).unwrap());
    records.collect()
}

#[test]
fn the_log_has_every_denial() {
    let site = Site::new();
    site.write("a\n\x1b", "");
    let script = r#"limen run --log log -- bash -c '
        echo $$; for i in {1..300}; do : <"$0"; done; cat "$0"
        : <>/dev/tcp/127.0.0.1/1; true' $'a\n\e'"#;
    let outcome = site.run(script).exits(0);
    let all = records(&site);
    let reads: Vec<_> = (all.iter().filter(|it| it["path"] == "SITE/work/a\n\x1b")).collect();
    assert_eq!(reads.len(), 301);
    assert_eq!(reads[0]["pid"].to_string(), outcome.text().trim());
    assert_eq!(
        [&reads[0]["process"], &reads[300]["process"]],
        ["bash", "cat"]
    );
    let mut last = all.last().unwrap().clone();
    let time = last["time"].take();
    assert!(time.as_str().unwrap().ends_with('Z'));
    let expected = json!({
        "time": null, "pid": reads[0]["pid"], "process": "bash",
        "action": "connecting to", "address": "127.0.0.1:1", "flag": "--connect 127.0.0.1:1",
    });
    assert_eq!(last, expected);
}

#[test]
fn a_log_that_cannot_be_written_fails_the_run() {
    let site = Site::new();
    for (script, status, cause) in [
        ("limen run --log no/log -- true", 125, "No such file"),
        (
            "ln -s a link; limen run --log link -- true",
            125,
            "symbolic link",
        ),
        (
            "touch a; limen run --log /dev/full -- sh -c 'cat a; true'",
            125,
            "No space",
        ),
    ] {
        site.run(script)
            .exits(status)
            .complains(&["cannot write the log", cause]);
    }
}

#[test]
fn no_hint_gives_a_home_or_its_credentials_away() {
    let site = Site::new();
    for name in [".config/tool/rc", ".ssh/key", ".cache/tool/a", "old"] {
        site.write(&format!("../home/{name}"), "");
    }
    for (command, hint) in [
        (
            "mkdir ~/new",
            "create it first, and allow it with --rw SITE/home/new",
        ),
        ("unlink ~/old", "whole folder, so no flag is suggested"),
        ("ls ~", "whole folder, so no flag is suggested"),
        ("ls ~/..", "whole folder, so no flag is suggested"),
        (
            "stat /var/log/no /var/log",
            "allow it with --examine /var/log",
        ),
        (
            "stat ~/.config/tool ~/.config/tool/rc",
            "allow it with --ro SITE/home/.config/tool/rc",
        ),
        ("cat ~/.ssh/key", "credentials, so no flag is suggested"),
        (
            "cat ~/.cache/tool/a ~/.config/tool/rc",
            "allow it with --ro SITE/home/.config/tool/rc",
        ),
    ] {
        let outcome = site.run(&format!("limen run -- {command}"));
        let hints: Vec<_> = outcome
            .stderr
            .lines()
            .filter(|it| it.starts_with("limen"))
            .collect();
        assert!(
            matches!(hints[..], [only] if only.ends_with(hint)),
            "{outcome}"
        );
    }
}

#[test]
fn what_the_policy_takes_away_is_logged_where_the_program_cannot_write() {
    let site = Site::new();
    site.write(".env", "");
    site.write("kept", "");
    let script = "limen run --rw . --hide .env --ro kept --log log -- sh -c '
        cat .env /proc/iomem; rm kept log; echo forged >log'";
    site.run(script)
        .complains(&["the policy hides it", "the policy protects it"]);
    let all = records(&site);
    for path in [
        "SITE/work/.env",
        "SITE/work/kept",
        "SITE/work/log",
        "/proc/iomem",
    ] {
        let found = all.iter().find(|it| it["path"] == path);
        assert!(
            found.is_some_and(|it| it["flag"].is_null()),
            "{path}: {all:?}"
        );
    }
}

#[test]
fn learning_grants_neither_a_home_nor_what_was_not_read() {
    let site = Site::new();
    (0..12).for_each(|n| site.write(&format!("data/{n}"), ""));
    site.write("../home/secret", "");
    let script = "limen run --learn m.toml -- sh -c '
        mkdir ~/.foo ~/made ~/gone; rmdir ~/gone; ls ~ >/dev/null; test -e ~/secret
        for n in $(seq 10); do cat data/$n; done'";
    site.run(script)
        .exits(0)
        .complains(&["removing 'SITE/home/gone' is not granted"]);
    let replay = "limen run --manifest m.toml -- sh -c '
        cat data/10 && touch ~/made/a && test -e ~/secret &&
        ! cat data/11 && ! cat ~/secret && ! ls ~ && ! touch ~/other'";
    eprintln!("{}", site.read("m.toml"));
    site.run(replay).exits(0);
}
