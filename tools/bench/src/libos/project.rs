//! The checkout that the everyday jobs work in. It is the same in every run.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Write as _;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use fastrand::Rng;
use rustix::fs::{Mode, OFlags, mkdirat, open, openat};

use super::job::Job;

/// One file in so many has the word that the jobs search for.
pub const NEEDLE_EVERY: usize = 100;

const MAKEFILE: &str = "\
objects := $(patsubst %.c,../out/%.o,$(wildcard *.c))
../out/program: $(objects)
\t$(CC) -o $@ $^
../out/%.o: %.c
\t$(CC) -O1 -c -o $@ $<
";

/// Runs a script in the project, without the user's settings for git.
fn shell(dir: &Path, script: &str) -> Result<()> {
    let mut sh = Command::new("/bin/sh");
    sh.args(["-euc", script]).current_dir(dir).env_clear();
    sh.envs([("PATH", "/usr/bin:/bin"), ("GIT_CONFIG_NOSYSTEM", "1")]);
    Job::output(&mut sh).map(drop)
}

/// `tree/` with that many text files, twenty to a folder; its archive; and its git repository.
pub fn create_tree(dir: &Path, files: usize) -> Result<()> {
    if dir.join("tree").exists() {
        return Ok(());
    }
    let mut random = Rng::with_seed(1);
    // Git reads a file again if it is as new as the index.
    let modified = SystemTime::now() - Duration::from_secs(3600);
    for index in 0..files {
        let folder = dir.join(format!("tree/{}/{}", index / 400, index / 20 % 20));
        fs::create_dir_all(&folder)?;
        let mut text = String::new();
        for _ in 0..random.usize(20..200) {
            writeln!(text, "entry {:x}", random.u64(..))?;
        }
        if index % NEEDLE_EVERY == NEEDLE_EVERY - 1 {
            text += "needle\n";
        }
        let mut file = File::create(folder.join(format!("{}.txt", index % 20)))?;
        file.write_all(text.as_bytes())?;
        file.set_modified(modified)?;
    }
    // gVisor shows other inode numbers and owners, which would make git read every file.
    shell(
        dir,
        "tar -cf tree.tar tree
         git init -q
         git config core.checkStat minimal
         git config core.trustctime false
         git config gc.auto 0
         printf '/*\\n!/tree\\n' >.git/info/exclude
         git add tree
         git -c user.name=bench -c user.email=bench@localhost commit -qm tree
         sync -f .",
    )
}

/// `program/`, whose parts each give their number, and which prints the sum of those.
pub fn create_program(dir: &Path, parts: usize) -> Result<()> {
    let dir = dir.join("program");
    fs::create_dir_all(&dir)?;
    let headers = "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n";
    let mut calls = String::new();
    for part in 1..=parts {
        let body = format!("char text[16]; sprintf(text, \"%d\", {part}); return atol(text);");
        let source = format!("{headers}long part{part}(void) {{ {body} }}\n");
        fs::write(dir.join(format!("part{part}.c")), source)?;
        writeln!(calls, "long part{part}(void); sum += part{part}();")?;
    }
    let body = format!("long sum = 0;\n{calls}printf(\"%ld\\n\", sum);");
    let main = format!("{headers}int main(void) {{ {body} }}\n");
    fs::write(dir.join("main.c"), main)?;
    Ok(fs::write(dir.join("Makefile"), MAKEFILE)?)
}

/// A chain of folders in `deep/`, the last of which is `leaf`. Dropping it removes them.
pub struct DeepTree<'a>(&'a Path);

impl<'a> DeepTree<'a> {
    pub fn create(dir: &'a Path, depth: usize) -> Result<Self> {
        let (tree, flags) = (Self(dir), OFlags::DIRECTORY | OFlags::CLOEXEC);
        let mut folder = open(dir, flags, Mode::empty())?;
        let names = std::iter::repeat_n("d", depth - 1);
        for name in ["deep"].into_iter().chain(names).chain(["leaf"]) {
            mkdirat(&folder, name, Mode::RWXU)?;
            folder = openat(&folder, name, flags, Mode::empty())?;
        }
        Ok(tree)
    }
}

impl Drop for DeepTree<'_> {
    fn drop(&mut self) {
        // The standard library would need a descriptor for each level.
        let _ = shell(self.0, "rm -rf deep");
    }
}
