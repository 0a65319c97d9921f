//! A change as a patch in git's format.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use limen_policy::overlay::{Change, Review};
use limen_policy::say::escaped;
use similar::TextDiff;

/// The largest file whose lines are shown, in MiB.
const MAX_MIB: u64 = 16;

/// After this, a file's diff is still right, but may be longer than it need be.
const TIMEOUT: Duration = Duration::from_secs(1);

/// A path with its prefix, in C's quotes if it has more than plain ASCII.
fn name(prefix: &str, path: &[u8]) -> String {
    let is_plain = |byte: &u8| (b' '..=b'~').contains(byte) && !b"\"\\".contains(byte);
    let spell = |byte: &u8| {
        if is_plain(byte) {
            char::from(*byte).into()
        } else {
            format!("\\{byte:03o}")
        }
    };
    let text: String = path.iter().map(spell).collect();
    match path.iter().all(|byte| is_plain(byte) && *byte != b' ') {
        true => format!("{prefix}{text}"),
        false => format!("\"{prefix}{text}\""),
    }
}

pub fn write(
    out: &mut impl Write,
    review: &Review,
    change: &Change,
    top: &Path,
    is_terminal: bool,
) -> io::Result<()> {
    let path = review.layers.real_path(&change.path);
    let path = path
        .strip_prefix(top)
        .unwrap_or(&path)
        .as_os_str()
        .as_bytes();
    // A patch has no folders, and has a file that changes its kind as two.
    let [old, new] = [change.old, change.new].map(|it| {
        it.map(|it| it.st_mode)
            .filter(|mode| mode & libc::S_IFMT != libc::S_IFDIR)
    });
    let steps = match (old, new) {
        (None, None) => vec![],
        (Some(a), Some(b)) if (a ^ b) & libc::S_IFMT != 0 => vec![[old, None], [None, new]],
        _ => vec![[old, new]],
    };
    for modes in steps {
        let mut patch = Vec::new();
        file(&mut patch, review, change, path, modes)?;
        if !is_terminal {
            out.write_all(&patch)?;
            continue;
        }
        // The program wrote these bytes, and must not be able to hide lines with them.
        for line in patch.split_inclusive(|&byte| byte == b'\n') {
            let parts = line
                .strip_suffix(b"\n")
                .unwrap_or(line)
                .split(|&byte| byte == b'\t');
            writeln!(out, "{}", parts.map(escaped).collect::<Vec<_>>().join("\t"))?;
        }
    }
    Ok(())
}

fn file(
    out: &mut Vec<u8>,
    review: &Review,
    change: &Change,
    path: &[u8],
    modes: [Option<u32>; 2],
) -> io::Result<()> {
    let modes = modes.map(|mode| {
        mode.map(|it| {
            if it & libc::S_IFMT == libc::S_IFLNK {
                libc::S_IFLNK
            } else {
                it & !0o6000
            }
        })
    });
    let (a, b) = (name("a/", path), name("b/", path));
    writeln!(out, "diff --git {a} {b}")?;
    match modes {
        [None, Some(new)] => writeln!(out, "new file mode {new:06o}")?,
        [Some(old), None] => writeln!(out, "deleted file mode {old:06o}")?,
        [Some(old), Some(new)] if old != new => {
            writeln!(out, "old mode {old:06o}\nnew mode {new:06o}")?
        }
        _ => {}
    }
    let most = MAX_MIB << 20;
    let read = |is_new: bool| {
        let mut bytes = Vec::new();
        if modes[usize::from(is_new)].is_some() {
            review
                .contents(&change.path, is_new)?
                .take(most + 1)
                .read_to_end(&mut bytes)?;
        }
        io::Result::Ok(bytes)
    };
    let [a, b] = [(a, modes[0]), (b, modes[1])]
        .map(|(name, mode)| mode.map_or("/dev/null".into(), |_| name));
    let (old, new) = match (read(false), read(true)) {
        (Ok(old), Ok(new)) => (old, new),
        (Err(error), _) | (_, Err(error)) => {
            return writeln!(out, "Files {a} and {b} cannot be compared: {error}");
        }
    };
    if old.len().max(new.len()) as u64 > most {
        writeln!(
            out,
            "Files {a} and {b} are not compared: one is larger than {MAX_MIB} MiB"
        )
    } else if old == new {
        Ok(())
    } else if old.contains(&0) || new.contains(&0) {
        writeln!(out, "Binary files {a} and {b} differ")
    } else {
        writeln!(out, "--- {a}\n+++ {b}")?;
        hunks(out, &old, &new)
    }
}

fn hunks(out: &mut Vec<u8>, old: &[u8], new: &[u8]) -> io::Result<()> {
    // Only a line feed ends a line.
    let [old, new] = [old, new].map(|text| {
        text.split_inclusive(|&byte| byte == b'\n')
            .collect::<Vec<_>>()
    });
    let diff = TextDiff::configure()
        .timeout(TIMEOUT)
        .diff_slices(&old, &new);
    for hunk in diff.unified_diff().iter_hunks() {
        writeln!(out, "{}", hunk.header())?;
        for line in hunk.iter_changes() {
            write!(out, "{}", line.tag())?;
            out.extend(line.value());
            if !line.value().ends_with(b"\n") {
                out.extend(b"\n\\ No newline at end of file\n");
            }
        }
    }
    Ok(())
}
