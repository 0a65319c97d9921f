//! Manifests: a mistake names a line and is safe to print, and CRLF or a BOM changes nothing.

use limen_policy::Manifest;

fn parse(bytes: &[u8]) -> Option<Manifest> {
    let parsed = Manifest::parse(bytes, "/srv".as_ref());
    let checked = parsed.inspect_err(|mistake| {
        assert!((1..=bytes.split(|&byte| byte == b'\n').count()).contains(&mistake.line));
        let text = mistake.to_string();
        assert!(
            !text.contains(|it: char| it.is_control() && it != '\n'),
            "{text:?}"
        );
        assert!(text.lines().count() <= 2 && text.len() < 4096, "{text:?}");
    });
    checked.ok()
}

pub fn run(bytes: &[u8]) -> bool {
    let manifest = parse(bytes);
    let text = String::from_utf8_lossy(bytes);
    // In a string of several lines, the line ends are part of the value.
    if manifest.is_some() && !["\r", "'''", "\"\"\""].iter().any(|it| text.contains(it)) {
        let typed = format!("\u{feff} {}", text.trim_start_matches('\u{feff}'));
        assert_eq!(parse(typed.replace('\n', " \r\n\t").as_bytes()), manifest);
    }
    let paths = manifest.iter().flat_map(|it| it.ro.iter().chain(&it.rw));
    paths.for_each(|path| assert!(path.is_absolute(), "{path:?}"));
    manifest.is_some()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let inline = "version = 1\nnetwork = { all = true, connect = ['[::1]:80', 'db:5432'], unix = '@a' }\n\
                  [environment]\npass = ['TZ']\nset.A = 1\n\
                  [limits]\nmemory = '1.5 GiB'\nprocesses = 8\ndescriptors = 64\n";
    let redis = include_str!("../../../examples/systemd/redis.toml");
    vec![inline.into(), redis.into()]
}
