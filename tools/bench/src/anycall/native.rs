//! On this machine's own kernel: `limen find` by io_uring and by plain calls, and its peers.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::MAGIC;
use crate::Report;
use crate::clock::{Clock, childrens_cpu_time, time};
use crate::report::{Samples, interleave};

/// Each is a shell command that prints a line for each match. $0 is `limen`, $1 the tree
/// and $2 the magic, which has no character that is special in a pattern. The peers are
/// told to stop at the start of each file too.
const VARIANTS: [(&str, &str); 5] = [
    (
        "twin",
        r#"exec "$0" find "$1" --magic "$2" --engine native"#,
    ),
    (
        "io_uring",
        r#"exec "$0" find "$1" --magic "$2" --engine uring"#,
    ),
    ("auto", r#"exec "$0" find "$1" --magic "$2""#),
    (
        "ripgrep",
        r#"rg --no-config -uuu -E none -m1 -Hbo "^($2)?" "$1" | grep -a ":0:$2\$"; [ $? -le 1 ]"#,
    ),
    (
        "find-xargs",
        r#"find "$1" -type f -print0 | xargs -0 sh -c 'head -v -c "$0" "$@"; echo' "${#2}" |
           grep -axF "$2"; [ $? -le 1 ]"#,
    ),
];

pub fn run(report: &mut Report, limen: &Path, tree: &Path) -> Result<()> {
    limen_anycall::uring_support()
        .context("the native benchmark needs io_uring; --only kernel skips it")?;
    eprintln!("bench: searching {tree:?} on this machine");
    let mut matches = None;
    let mut cpu = [const { Samples::new() }; VARIANTS.len()];
    let mut measure = |&index: &usize| {
        let (name, script) = VARIANTS[index];
        let mut command = Command::new("sh");
        command
            .args(["-c", script])
            .arg(limen)
            .arg(tree.join(""))
            .arg(MAGIC)
            .stderr(Stdio::inherit());
        let before = childrens_cpu_time();
        let wall = time(|| {
            let output = command.output()?;
            ensure!(
                output.status.success(),
                "the variant {name} failed ({})",
                output.status
            );
            let found = output.stdout.iter().filter(|&&byte| byte == b'\n').count();
            ensure!(
                *matches.get_or_insert(found) == found,
                "the variant {name} disagrees with the others"
            );
            Ok(())
        })?;
        cpu[index].push(childrens_cpu_time() - before);
        Ok(wall / 1e6)
    };

    let variants: [usize; VARIANTS.len()] = std::array::from_fn(|index| index);
    // One round that does not count warms the cache.
    interleave(1, &variants, &mut measure)?;
    let wall = interleave(Clock::Hardware.rounds(), &variants, &mut measure)?;

    for (index, (name, _)) in VARIANTS.into_iter().enumerate() {
        report.add("native-search", name, "ms", &wall[index]);
    }
    for (index, (name, _)) in VARIANTS.into_iter().enumerate() {
        report.add("native-search-cpu", name, "ms of CPU", &cpu[index][1..]);
    }
    for index in [1, 2] {
        report.add_ratio(
            "native-search-speedup",
            ("twin", &wall[0]),
            (VARIANTS[index].0, &wall[index]),
            "ms",
        );
    }
    Ok(())
}
