//! `limen load`: load routines once, for every user.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use limen_load::{Folder, OWN_PREFIX, Preloaded, Stored};
use serde_json::json;

use crate::report::escaped;

/// How much of a hash is shown, and the least that names a routine.
const SHORT_HASH: usize = 12;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo limen load
  sudo limen load total_size.o
  limen load --list
  sudo limen load --unload total_size")]
pub struct Args {
    /// Objects from `limen cc`, or programs and shared libraries that have routines linked in
    /// [default: Limen's own routines]. --unload also takes a name or a hash from --list
    #[arg(value_name = "OBJECT")]
    objects: Vec<PathBuf>,
    /// Show what is loaded. This takes no privilege
    #[arg(long, conflicts_with_all = ["objects", "unload"])]
    list: bool,
    /// Print the list as JSON
    #[arg(long, requires = "list")]
    json: bool,
    /// Unload. Programs that are running keep their routines
    #[arg(long)]
    unload: bool,
    /// Unload every routine
    #[arg(long, requires = "unload", conflicts_with = "objects")]
    all: bool,
}

fn say(before: &str, name: &str, hash: &str) -> Result<()> {
    let line = escaped(format!("{before}{name} {hash:.SHORT_HASH$}").as_bytes());
    writeln!(io::stdout(), "{line}").context("cannot write the list")
}

fn is_among(routine: &Stored, loaded: &[Preloaded]) -> bool {
    let hash = routine.hash();
    loaded.iter().any(|loaded| loaded.hash == hash)
}

fn list(as_json: bool) -> Result<()> {
    let loaded = limen_load::preloaded()?;
    if !as_json {
        return loaded.iter().try_for_each(|it| say("", &it.name, &it.hash));
    }
    let routines = loaded
        .iter()
        .map(|it| json!({ "name": it.name, "hash": it.hash }));
    let list = json!({ "routines": routines.collect::<Vec<_>>() });
    writeln!(io::stdout(), "{list}").context("cannot write the list")
}

fn load(objects: &[PathBuf]) -> Result<()> {
    // A wrong argument is found before anything is loaded.
    let mut routines = Vec::new();
    for object in objects {
        routines.extend(limen_load::routines_in(object)?);
    }
    if objects.is_empty() {
        routines = limen_load::own_routines()?;
    }
    for routine in routines {
        let name = routine.name();
        let is_new = limen_load::load(&routine).with_context(|| format!("cannot load {name}()"))?;
        let before = if is_new { "loaded " } else { "already loaded " };
        say(before, name, &routine.hash())?;
    }
    Ok(())
}

/// The loaded routines that an argument of `--unload` stands for.
fn named(word: &Path, loaded: &[Preloaded]) -> Result<Vec<Preloaded>> {
    let text = word.to_string_lossy();
    let is_named = |it: &&Preloaded| {
        it.name == text || (text.len() >= SHORT_HASH && it.hash.starts_with(&*text))
    };
    let mut found: Vec<_> = loaded.iter().filter(is_named).cloned().collect();
    if found.is_empty() && word.exists() {
        let routines = limen_load::routines_in(word)?;
        let hashes: Vec<_> = routines.iter().map(Stored::hash).collect();
        let in_file = loaded.iter().filter(|it| hashes.contains(&it.hash));
        found.extend(in_file.cloned());
    }
    ensure!(
        !found.is_empty(),
        "{word:?} names no routine that is loaded; `limen load --list` shows those"
    );
    Ok(found)
}

fn unload(args: &Args) -> Result<()> {
    let folder = Folder::open()?;
    let loaded = limen_load::preloaded()?;
    let mut chosen = Vec::new();
    for word in &args.objects {
        chosen.extend(named(word, &loaded)?);
    }
    // By name, so that those of an earlier release go too.
    let by_default = |it: &Preloaded| args.objects.is_empty() && it.name.starts_with(OWN_PREFIX);
    let Some(folder) = folder else {
        return Ok(());
    };
    for routine in &loaded {
        if args.all || by_default(routine) || chosen.contains(routine) {
            folder.unload(routine)?;
            say("unloaded ", &routine.name, &routine.hash)?;
        }
    }
    Ok(())
}

/// For `limen doctor`: whether this build's own routines are loaded for everyone.
pub fn finding() -> Result<String> {
    let (own, loaded) = (limen_load::own_routines()?, limen_load::preloaded()?);
    let missing = own.iter().filter(|routine| !is_among(routine, &loaded));
    let missing: Vec<_> = missing.map(Stored::name).collect();
    ensure!(
        missing.is_empty(),
        "not loaded for everyone: this build's {}",
        missing.join(", ")
    );
    Ok("Limen's own routines are loaded for everyone".into())
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.list {
        list(args.json)?;
    } else if args.unload {
        unload(args)?;
    } else {
        load(&args.objects)?;
    }
    Ok(ExitCode::SUCCESS)
}
