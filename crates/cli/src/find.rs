//! `limen find`: the regular files that have given bytes at a given offset.

use std::ffi::{CString, OsStr, OsString};
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::{OsStringValueParser, TypedValueParser};
use limen_anycall::{Action, Batch, Event, MAX_MAGIC, Step, Target, Walker};

use crate::report::{Options, Report, escaped};

/// Paths from stdin are tested this many at a time.
const CHUNK: usize = 4096;

/// The kernel takes no longer path, so a line is not kept beyond this.
const MAX_LINE: usize = libc::PATH_MAX as usize + 8;

#[derive(Clone)]
struct Bytes(Vec<u8>);

fn magic(bytes: Vec<u8>) -> Result<Bytes, String> {
    match bytes.len() {
        1..=MAX_MAGIC => Ok(Bytes(bytes)),
        length => Err(format!(
            "a magic value has 1 to {MAX_MAGIC} bytes, not {length}"
        )),
    }
}

fn parse_hex(text: &str) -> Result<Bytes, String> {
    let words = text.split(|c: char| c.is_whitespace() || c == ':' || c == ',');
    let mut bytes = Vec::new();
    for word in words.map(|word| {
        word.strip_prefix("0x")
            .or(word.strip_prefix("0X"))
            .unwrap_or(word)
    }) {
        if let Some(bad) = word.chars().find(|c| !c.is_ascii_hexdigit()) {
            return Err(format!("{bad:?} is not a hexadecimal digit"));
        }
        if word.len() % 2 != 0 {
            return Err("each byte needs two digits".into());
        }
        bytes.extend(
            (0..word.len())
                .step_by(2)
                .filter_map(|at| u8::from_str_radix(&word[at..at + 2], 16).ok()),
        );
    }
    magic(bytes)
}

fn parse_offset(text: &str) -> Result<u64, String> {
    let offset = match text.trim().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.trim().parse(),
    };
    let limit = i64::MAX.unsigned_abs() - MAX_MAGIC as u64;
    offset
        .ok()
        .filter(|&offset| offset <= limit)
        .ok_or(format!("an offset is a number of bytes from 0 to {limit}"))
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  limen find /usr/bin --magic '#!/bin/sh'\n  git ls-files -z | limen find - -0 --magic-hex 89504e47"
)]
#[command(group = clap::ArgGroup::new("value").required(true))]
pub struct Args {
    /// Trees to search. `-`, or nothing, reads paths from stdin: one a line, or with -0 ended by NUL
    #[arg(value_name = "DIR", default_value = "-", hide_default_value = true, value_parser = OsStringValueParser::new().map(PathBuf::from))]
    roots: Vec<PathBuf>,
    /// The bytes to look for
    #[arg(long, value_name = "TEXT", group = "value", allow_hyphen_values = true)]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| magic(text.into_vec())))]
    magic: Option<Bytes>,
    /// The same in hexadecimal, as 7f454c46 or '7f 45 4c 46'
    #[arg(long, value_name = "HEX", group = "value", value_parser = parse_hex)]
    magic_hex: Option<Bytes>,
    /// Where in a file the bytes are
    #[arg(long, value_name = "N", default_value = "0", value_parser = parse_offset)]
    offset: u64,
    /// Skip folders with this name
    #[arg(long, value_name = "NAME")]
    prune: Vec<OsString>,
    /// Look no more than N levels below each DIR
    #[arg(long, value_name = "N")]
    max_depth: Option<usize>,
    #[command(flatten)]
    options: Options,
}

/// Reads up to `separator`, keeping at most [`MAX_LINE`] bytes. `None` is the end.
fn read_line(input: &mut impl BufRead, separator: u8) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    if input
        .take(MAX_LINE as u64)
        .read_until(separator, &mut line)?
        == 0
    {
        return Ok(None);
    }
    if line.last() == Some(&separator) {
        line.pop();
    } else if line.len() == MAX_LINE {
        input.skip_until(separator)?;
    }
    Ok(Some(line))
}

/// A typed line without what an editor or a slip adds: a BOM, a CR, spaces around it.
fn trimmed(line: &[u8]) -> &[u8] {
    line.strip_prefix(b"\xef\xbb\xbf")
        .unwrap_or(line)
        .trim_ascii()
}

struct List<'a, 'b> {
    walker: &'a Walker,
    batch: Batch,
    report: &'a mut Report<'b>,
    /// Whether the paths are lines, which a person may have typed.
    typed: bool,
}

impl List<'_, '_> {
    fn test(&mut self, paths: &[CString]) -> Result<()> {
        let targets: Vec<_> = paths.iter().map(|path| Target::new(path)).collect();
        for (path, mut result) in paths
            .iter()
            .zip(self.walker.test(&mut self.batch, &targets)?)
        {
            let mut name = path.to_bytes();
            // A file that has exactly this name comes first.
            if self.typed
                && trimmed(name) != name
                && result
                    .as_ref()
                    .is_err_and(|e| e.kind() == io::ErrorKind::NotFound)
            {
                name = trimmed(name);
                if name.is_empty() {
                    continue;
                }
                result = self
                    .walker
                    .test(&mut self.batch, &[Target::new(&CString::new(name)?)])?
                    .remove(0);
            }
            let name = Path::new(OsStr::from_bytes(name));
            match result {
                Ok(true) => self.report.line("", name),
                Ok(false) => {}
                Err(error) => self.report.failure(name, Action::Read, &error),
            }
        }
        Ok(())
    }

    fn search(&mut self, input: &mut impl BufRead, separator: u8) -> Result<()> {
        let mut paths = Vec::new();
        while let Some(line) =
            read_line(input, separator).context("cannot read the paths from stdin")?
        {
            match CString::new(line) {
                Ok(path) if path.is_empty() => {}
                Ok(path) => paths.push(path),
                Err(error) => {
                    let start = error.nul_position();
                    let start = escaped(&error.into_vec()[..start]);
                    self.report.complain(&format!("a NUL byte follows '{start}' on stdin: use -0 for such lists, and UTF-8 for text"));
                }
            }
            if paths.len() == CHUNK {
                self.test(&std::mem::take(&mut paths))?;
                if self.report.step() == Step::Stop {
                    break;
                }
            }
        }
        self.test(&paths)
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Bytes(bytes) = args.magic.or(args.magic_hex).context("no magic value")?;
    let options = &args.options;
    let walker = options
        .walker()
        .magic(bytes, args.offset)
        .max_depth(args.max_depth.unwrap_or(usize::MAX));
    let no_engine = || format!("--engine {}", options.engine);
    let mut report = Report::new("find", options);

    for root in &args.roots {
        let stats = if root.as_os_str() == "-" {
            let batch = Batch::new(options.engine).with_context(no_engine)?;
            let separator = options.separator();
            let mut list = List {
                walker: &walker,
                batch,
                report: &mut report,
                typed: separator == b'\n',
            };
            list.search(&mut io::stdin().lock(), separator)?;
            list.batch.stats()
        } else {
            let is_pruned = |path: &Path| {
                path.file_name()
                    .is_some_and(|name| args.prune.iter().any(|pruned| pruned == name))
            };
            let walk = walker.walk(root, |event| {
                match event {
                    Event::Enter(folder) if is_pruned(folder.path) => return Step::Prune,
                    Event::Failed(folder, Action::Open, _) if is_pruned(folder.path) => {}
                    Event::Failed(entry, action, error) => {
                        report.failure(entry.path, action, &error)
                    }
                    Event::Other(file) => report.line("", file.path),
                    Event::Enter(_) | Event::Leave(_) => {}
                }
                report.step()
            });
            walk.with_context(no_engine)?
        };
        report.stats += stats;
    }
    Ok(report.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hex_is_taken_as_people_write_it() {
        for text in [
            "7f454c46",
            "7F 45 4C 46",
            "0x7f454c46",
            "0x7f, 0x45, 0x4c, 0x46",
            " 7f:45:4c:46\r\n",
        ] {
            assert_eq!(parse_hex(text).unwrap().0, b"\x7fELF", "{text:?}");
        }
        for text in ["", "7", "7 f", "zz", "+1", "é1"] {
            assert!(parse_hex(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn an_endless_line_takes_bounded_memory() {
        let text = [vec![b'a'; 10 * MAX_LINE], b"\nnext".to_vec()].concat();
        let mut input = &text[..];
        assert_eq!(
            read_line(&mut input, b'\n').unwrap().unwrap().len(),
            MAX_LINE
        );
        assert_eq!(read_line(&mut input, b'\n').unwrap().unwrap(), b"next");
        assert_eq!(read_line(&mut input, b'\n').unwrap(), None);
    }
}
