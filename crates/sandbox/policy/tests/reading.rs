//! Manifests as people write them, right and wrong.

use std::path::{Path, PathBuf};

use limen_policy::Limits;
use limen_policy::{Manifest, Mistake};

const VERSION_1: &str = include_str!("version-1.toml");

fn parse(text: impl AsRef<[u8]>) -> Result<Manifest, Mistake> {
    Manifest::parse(text.as_ref(), Path::new("/srv/shop"))
}

#[test]
fn version_1_keeps_its_meaning() {
    let paths = |paths: &[&str]| paths.iter().map(PathBuf::from).collect();
    let mut expected = Manifest::default();
    expected.ro = paths(&["/etc/shop", "/srv/shop/static", "/srv/shop/../shared"]);
    expected.rw = paths(&["/var/lib/shop"]);
    expected.net = true;
    expected.listen = vec![
        "127.0.0.1:8080".parse().unwrap(),
        "[::1]:0".parse().unwrap(),
    ];
    expected.connect = vec!["db.example:5432".parse().unwrap()];
    expected.unix = paths(&[
        "/run/postgresql/.s.PGSQL.5432",
        "/srv/shop/shop.sock",
        "@shop",
    ]);
    expected.environment = [("TZ", None), ("MODE", Some("live")), ("WORKERS", Some("4"))]
        .map(|(name, value)| (name.into(), value.map(Into::into)))
        .into();
    expected.limits = Limits {
        memory: Some(512 << 20),
        processes: Some(64),
        descriptors: Some(4096),
        ..Limits::default()
    };
    assert_eq!(parse(VERSION_1), Ok(expected));
}

#[test]
fn line_ends_marks_and_spaces_change_nothing() {
    for text in [
        VERSION_1.replace('\n', "\r\n"),
        format!("\u{feff}{VERSION_1}"),
        format!("\u{feff}\r\n{}", VERSION_1.replace('\n', " \t\r\n\r\n  ")),
        VERSION_1
            .trim_end()
            .replace(" = ", "=")
            .replace("[paths]", "[ paths ]"),
        VERSION_1
            .replace("\"512M\"", "' 512 MB '")
            .replace("= 64", "= \"64\""),
        VERSION_1.replace(":8080", " : 8080 ").replace("TZ", " TZ "),
    ] {
        assert_eq!(parse(&text), parse(VERSION_1), "{text}");
    }
}

#[test]
fn a_mistake_gets_its_line_and_its_cure() {
    for (right, wrong, line, advice) in [
        ("version", "verison", 2, "did you mean 'version'?"),
        ("version = 1", "", 1, "begins with 'version = 1'"),
        (
            "version = 1",
            "version = 2\n[later]",
            2,
            "needs a newer limen",
        ),
        ("version = 1", "version = 0", 2, "a number from 1"),
        ("[paths]", "[path]", 4, "did you mean [paths]?"),
        ("[paths]", "[enclosure]", 4, "there are [paths], [network]"),
        ("[paths]", "[[paths]]", 4, "expected a table"),
        ("[paths]", "", 5, "did you mean 'ro' under [paths]?"),
        ("ro =", "read_only =", 5, "did you mean 'ro'?"),
        ("\"static\"", "\n\"\"", 6, "a path is empty"),
        ("\"static\"", "\"a\\u0000\"", 5, "NUL"),
        ("\"static\"", "[\"static\"]", 5, "a string in quotes"),
        ("\"static\"", "static", 5, "quoted"),
        ("rw = ", "rw =\u{a0}", 6, "U+00A0 in this line only looks"),
        ("rw =", "RW =", 6, "did you mean 'rw'?"),
        ("rw =", "ro =", 6, "duplicate key"),
        ("rw =", "version =", 6, "belongs above the first section"),
        ("rw =", "colour =", 6, "[paths] has 'ro', 'rw'"),
        ("= true", "= \"false\"", 9, "true or false"),
        (
            "listen",
            "lisen",
            10,
            "unknown key 'lisen'; did you mean 'listen'?",
        ),
        ("\"[::1]:0\"", "\n\n80", 12, "an address and a port"),
        ("[environment]", "[env]", 14, "did you mean [environment]?"),
        ("\"TZ\"", "\"TZ=UTC\"", 15, "set.NAME"),
        (
            "\"TZ\"",
            "\"MODE\"",
            16,
            "'MODE' has a value from elsewhere",
        ),
        ("\"512M\"", "512", 19, "without a unit counts bytes"),
        ("memory", "max-memory", 19, "did you mean 'memory'?"),
        ("= 64", "= -1", 20, "a number from 1"),
        ("descriptors", "\"\\u001b[2J\"", 21, "'\\u{1b}[2J'"),
    ] {
        let text = VERSION_1
            .replace(&format!("of {right}"), "of")
            .replacen(right, wrong, 1);
        for text in [text.replace('\n', "\r\n"), text] {
            let mistake = parse(text).expect_err(wrong);
            assert_eq!(mistake.line, line, "{mistake}");
            assert!(mistake.message.contains(advice), "{mistake}");
        }
    }
}

#[test]
fn what_is_no_manifest_is_refused_briefly() {
    let deep = format!("version = 1\npaths.ro = {}", "[".repeat(100_000));
    let dotted = format!("{}a = 1", "a.".repeat(100_000));
    let long = format!("{} = 1", "k".repeat(100_000));
    for text in [deep, dotted, long] {
        assert!(parse(text).unwrap_err().to_string().len() < 400);
    }
    assert!(parse(b"\xff\xfev\0").unwrap_err().message.contains("UTF-8"));
    let endless = Manifest::load("/dev/zero".as_ref()).unwrap_err();
    assert!(endless.to_string().contains("4 MiB"), "{endless}");
}

#[test]
fn damage_causes_no_panic_and_no_raw_control_character() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut bytes = VERSION_1.as_bytes().to_vec();
        for _ in 0..3 {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..0x84);
        }
        if let Err(mistake) = parse(bytes) {
            let text = mistake.to_string().replacen('\n', "", 1);
            assert!(!text.contains(char::is_control), "{text:?}");
        }
    }
}
