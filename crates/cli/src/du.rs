//! `limen du`: the space that trees take, counted and printed as GNU du does.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::error::ErrorKind;
use limen_anycall::{Action, Entry, Event, FileType, Step};

use crate::report::{Options, Report};

/// The unit in which sizes are printed.
#[derive(Clone)]
struct BlockSize {
    bytes: u64,
    /// Follows each size. GNU du has one if the unit was given without a number, as in `-BM`.
    suffix: String,
}

fn parse_block_size(text: &str) -> Result<BlockSize, &'static str> {
    const LETTERS: &str = "KMGTPE";
    let parse = |text: &str| {
        let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        // As in C, and so in GNU's tools, a leading zero makes it octal.
        let radix = if digits.starts_with('0') { 8 } else { 10 };
        let count = u64::from_str_radix(digits, radix).ok();
        let mut unit = text[digits.len()..].chars();
        let Some(letter) = unit.next().map(|it| it.to_ascii_uppercase()) else {
            return Some((count?, String::new()));
        };
        let (base, suffix) = match (letter, unit.as_str()) {
            (_, ending @ ("" | "iB")) => (1024_u64, format!("{letter}{ending}")),
            ('K', "B") => (1000, "kB".into()),
            (_, "B") => (1000, format!("{letter}B")),
            _ => return None,
        };
        let scale = base.pow(u32::try_from(LETTERS.find(letter)?).ok()? + 1);
        match digits {
            "" => Some((scale, suffix)),
            _ => Some((count?.checked_mul(scale)?, String::new())),
        }
    };
    match parse(text.trim()) {
        Some((bytes @ 1.., suffix)) => Ok(BlockSize { bytes, suffix }),
        _ => Err("a block size is a positive number, a unit such as K, M, MB or GiB, or both"),
    }
}

/// The flags that choose the unit. The last one counts.
const UNITS: [&str; 4] = ["block_size", "kibibytes", "mebibytes", "human_readable"];

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  limen du -sh /usr --stats",
    disable_help_flag = true,
    args_override_self = true
)]
pub struct Args {
    /// Trees to add up
    #[arg(value_name = "DIR", default_value = ".", value_parser = OsStringValueParser::new().map(PathBuf::from))]
    roots: Vec<PathBuf>,
    /// Print only the total of each DIR
    #[arg(short, long, conflicts_with = "all")]
    summarize: bool,
    /// Print files too, and not only folders
    #[arg(short, long)]
    all: bool,
    /// Print nothing more than N levels below each DIR
    #[arg(short = 'd', long, value_name = "N")]
    max_depth: Option<usize>,
    /// Print sizes in units of this many bytes, rounded up
    #[arg(short = 'B', long, value_name = "SIZE", default_value = "1K", value_parser = parse_block_size, overrides_with_all = UNITS)]
    block_size: BlockSize,
    /// The same as -B 1K
    #[arg(short, overrides_with_all = UNITS)]
    kibibytes: bool,
    /// The same as -B 1M
    #[arg(short, overrides_with_all = UNITS)]
    mebibytes: bool,
    /// Print sizes like 4.0K and 1.5G
    #[arg(short, long, overrides_with_all = UNITS)]
    human_readable: bool,
    /// End with the total of all DIRs
    #[arg(short = 'c', long)]
    total: bool,
    #[command(flatten)]
    options: Options,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: (),
}

/// Rounds up, to one decimal below 10.
fn human(bytes: u128) -> String {
    let units = "KMGTPEZY"
        .chars()
        .zip((1..).map(|power| 1_u128 << (10 * power)));
    let mut units = units.skip_while(|&(_, unit)| bytes.div_ceil(unit) >= 1024);
    match units.next() {
        Some((letter, unit)) if bytes >= 1024 => match (bytes * 10).div_ceil(unit) {
            tenths @ ..100 => format!("{}.{}{letter}", tenths / 10, tenths % 10),
            _ => format!("{}{letter}", bytes.div_ceil(unit)),
        },
        _ => bytes.to_string(),
    }
}

struct Usage<'a> {
    args: &'a Args,
    report: Report<'a>,
    /// The bytes so far in each folder from the root down.
    totals: Vec<u128>,
    /// The bytes of the roots that are finished.
    sum: u128,
    /// What may come up again: files with several links, the roots, and the folders of several roots.
    seen: HashSet<(u64, u64)>,
    /// The roots' own identities, of which one may turn up inside another.
    roots: HashSet<(u64, u64)>,
    device: u64,
    /// The folder being entered was counted before.
    skipping: bool,
}

impl Usage<'_> {
    /// The bytes that an entry adds, or `None` if it is to be left out.
    fn size_of_entry(&mut self, entry: &Entry) -> Option<u128> {
        let stat = entry.stat?;
        if entry.depth == 0 {
            self.device = stat.st_dev;
        }
        let id = (stat.st_dev, stat.st_ino);
        let is_folder = entry.file_type == FileType::Directory;
        // A bind mount can show a folder under two roots.
        let can_recur = self.roots.contains(&id)
            || if is_folder {
                self.args.roots.len() > 1
            } else {
                stat.st_nlink > 1
            };
        if (self.args.options.one_file_system && stat.st_dev != self.device)
            || (can_recur && !self.seen.insert(id))
        {
            return None;
        }
        Some(u128::from(stat.st_blocks.unsigned_abs()) * 512)
    }

    /// Adds a finished entry to its folder, and prints it if asked to.
    fn count(&mut self, entry: &Entry, bytes: u128) {
        *self.totals.last_mut().unwrap_or(&mut self.sum) += bytes;
        let args = self.args;
        let max_depth = if args.summarize {
            0
        } else {
            args.max_depth.unwrap_or(usize::MAX)
        };
        if entry.depth == 0
            || (entry.depth <= max_depth && (args.all || entry.file_type == FileType::Directory))
        {
            self.print(bytes, entry.path);
        }
    }

    fn print(&mut self, bytes: u128, path: &Path) {
        let BlockSize {
            bytes: unit,
            suffix,
        } = &self.args.block_size;
        let size = if self.args.human_readable {
            human(bytes)
        } else if self.args.mebibytes {
            bytes.div_ceil(1 << 20).to_string()
        } else {
            format!("{}{suffix}", bytes.div_ceil((*unit).into()))
        };
        self.report.line(&format!("{size}\t"), path);
    }

    fn visit(&mut self, event: Event) -> Step {
        let entry = match event {
            Event::Enter(folder) => {
                let Some(bytes) = self.size_of_entry(&folder) else {
                    self.skipping = true;
                    return Step::Prune;
                };
                self.totals.push(bytes);
                None
            }
            Event::Leave(folder) => {
                if !std::mem::take(&mut self.skipping) {
                    let bytes = self.totals.pop().unwrap_or(0);
                    self.count(&folder, bytes);
                }
                None
            }
            // A folder mounted inside itself has been counted already.
            Event::Failed(_, Action::Open, error) if error.raw_os_error() == Some(libc::ELOOP) => {
                None
            }
            Event::Failed(entry, action, error) => {
                self.report.failure(entry.path, action, &error);
                (action == Action::Open).then_some(entry)
            }
            Event::Other(entry) => Some(entry),
        };
        if let Some((entry, bytes)) =
            entry.and_then(|entry| Some((entry, self.size_of_entry(&entry)?)))
        {
            self.count(&entry, bytes);
        }
        self.report.step()
    }
}

/// GNU du keeps one of several slashes at the end.
fn with_one_slash(root: &Path) -> &Path {
    let mut bytes = root.as_os_str().as_bytes();
    while bytes.len() > 2 && bytes.ends_with(b"//") {
        bytes = &bytes[..bytes.len() - 1];
    }
    Path::new(OsStr::from_bytes(bytes))
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.max_depth.filter(|_| args.summarize) {
        Some(0) => eprintln!("limen du: -s is the same as -d 0"),
        Some(depth) => {
            let text = format!("-s cannot be used with -d {depth}\n");
            clap::Error::raw(ErrorKind::ArgumentConflict, text).exit();
        }
        None => {}
    }
    let walker = args.options.walker().stat(true);
    let mut usage = Usage {
        args: &args,
        report: Report::new("du", &args.options),
        totals: Vec::new(),
        sum: 0,
        seen: HashSet::new(),
        roots: args
            .roots
            .iter()
            .filter_map(|root| root.symlink_metadata().ok())
            .map(|root| (root.dev(), root.ino()))
            .collect(),
        device: 0,
        skipping: false,
    };
    for root in &args.roots {
        let stats = walker.walk(with_one_slash(root), |event| usage.visit(event));
        usage.report.stats += stats.with_context(|| format!("--engine {}", args.options.engine))?;
    }
    if args.total {
        usage.print(usage.sum, "total".as_ref());
    }
    Ok(usage.report.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn human_sizes_round_up() {
        let sizes = [
            0,
            1023,
            1024,
            1025,
            10_137,
            10_138,
            10_241,
            1_047_552,
            1_047_553,
            3 << 29,
        ];
        let texts = [
            "0", "1023", "1.0K", "1.1K", "9.9K", "10K", "11K", "1023K", "1.0M", "1.5G",
        ];
        assert_eq!(sizes.map(human), texts);
    }
}
