//! Finding the scripts among a program's arguments. The library OS keeps machine code that is not
//! pinned from running, but to it a script is only a file that the program reads.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use limen_policy::quoted;

use crate::pins::head;
use crate::view::{Entry, View};

const EXTENSIONS: &str = "awk bash cjs jar js ksh lua mjs php pl pm ps1 py pyc pyz r rb scm sed sh \
                          sql tcl ts wasm zsh";
/// Programs whose first operand is a script, without the digits of their versions.
const INTERPRETERS: &str = "ash bash bun dash deno guile ksh lua luajit node nodejs perl php pypy \
                            python Rscript ruby sh tclsh zsh";
/// Programs, and the options with which their operands are data.
const INSTEAD_OF_SCRIPT: [(&str, &str); 3] = [
    ("ash bash dash ksh sh zsh", "-c"),
    ("pypy python", "-c -m"),
    (
        "lua luajit node nodejs perl Rscript ruby",
        "-e --eval --print",
    ),
];
/// Programs, and the words after which they take a script.
const BEFORE_SCRIPT: [(&str, &str); 5] = [
    ("awk gawk jq make mawk sed", "-f --file --from-file"),
    ("sqlite", "-init --init .read"),
    ("node nodejs", "-r --require --import"),
    ("ash bash dash ksh sh zsh", ". source"),
    ("java", "-jar -cp -classpath"),
];

fn has(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|it| it == word)
}

/// A program's name without its folder and version.
fn family(program: &str) -> &str {
    let name = program.rsplit('/').next().unwrap_or(program);
    name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.')
}

/// The real path, as far as the signer has it.
fn real(path: &Path) -> PathBuf {
    View::default()
        .add_way(path)
        .unwrap_or_else(|_| path.into())
}

fn is_separator(it: char) -> bool {
    it.is_whitespace() || "='\";,()".contains(it)
}

/// The words that may be paths: each argument, and the parts of `--option=PATH` and of commands.
fn words(arguments: &[String]) -> Vec<&str> {
    let mut words = Vec::new();
    for argument in arguments {
        words.push(argument.as_str());
        if argument.contains(is_separator) {
            words.extend(argument.split(is_separator).filter(|it| !it.is_empty()));
        }
    }
    words
}

/// The real paths of the scripts that a command names.
fn find(directory: &Path, program: &Path, arguments: &[String]) -> Vec<PathBuf> {
    let (program, mut scripts) = (program.to_string_lossy(), Vec::new());
    let (mut runner, mut previous) = (family(&program), "");
    let mut expects_script = has(INTERPRETERS, runner);
    for word in words(arguments) {
        let path = real(&directory.join(word));
        let start = path
            .is_file()
            .then(|| head(&path).ok())
            .flatten()
            .unwrap_or_default();
        let extension = path
            .extension()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        let is_in = |table: &[(&str, &str)], word| {
            table.iter().any(|it| has(it.0, runner) && has(it.1, word))
        };
        if is_in(&INSTEAD_OF_SCRIPT, word) {
            expects_script = false;
        } else if start.starts_with(b"\x7fELF")
            || (runner == "env" && has(INTERPRETERS, family(word)))
        {
            // A program such as `env` is going to run this one.
            runner = family(word);
            expects_script = has(INTERPRETERS, runner);
        } else if start.starts_with(b"#!")
            || (has(EXTENSIONS, &extension) && (path.exists() || !word.contains(is_separator)))
            || (expects_script && path.exists())
            || is_in(&BEFORE_SCRIPT, previous)
        {
            expects_script = false;
            scripts.push(path);
        }
        previous = word;
    }
    scripts
}

/// Refuses a script that is not pinned. Gives the folders of pinned ones in which the host can
/// put other files, which an interpreter would take for the script's modules.
pub fn check(
    view: &View,
    directory: &Path,
    program: &Path,
    arguments: &[String],
) -> Result<Vec<PathBuf>> {
    let mut open_folders = Vec::new();
    for script in find(directory, program, arguments) {
        let is_fixed = matches!(
            view.covering(&script),
            Some(Entry::File(_) | Entry::Folder | Entry::Encrypted)
        );
        // A word that names nothing here, and nothing that the host could supply, is no path.
        ensure!(
            is_fixed || !(script.exists() || view.is_hosts(&script)),
            "enclave.arguments names the script {}, which is not pinned; add it to enclave.pin",
            quoted(&script)
        );
        let folder = script.parent().filter(|it| is_fixed && view.is_hosts(it));
        open_folders.extend(folder.map(Path::to_owned));
    }
    Ok(open_folders)
}
