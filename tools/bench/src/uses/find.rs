//! The walk of `limen find`, which tests the start of each file as the paper's search does.

use std::fs;

use anyhow::{Result, ensure};
use limen_anycall::{Engine, Routine, Stats, Step, Walker};
use tempfile::TempDir;

use super::{Job, Round, folder_in_memory};
use crate::clock::time;

const FOLDERS: u32 = 20;
const FILES_A_FOLDER: u32 = 100;
const MAGIC: &str = "#!/bin/sh";

pub struct Find {
    tree: TempDir,
    /// How many events the first walk had.
    events: Option<usize>,
}

impl Find {
    /// The first file of each folder matches.
    pub fn new() -> Result<Self> {
        let tree = folder_in_memory()?;
        for folder in 0..FOLDERS {
            let folder = tree.path().join(format!("folder-{folder}"));
            fs::create_dir(&folder)?;
            for file in 0..FILES_A_FOLDER {
                let text = if file == 0 {
                    MAGIC
                } else {
                    "/* Not a script. */"
                };
                fs::write(folder.join(format!("file-{file}")), text)?;
            }
        }
        Ok(Self { tree, events: None })
    }
}

impl Job for Find {
    fn name(&self) -> String {
        "find".into()
    }

    fn unit(&self) -> &'static str {
        "a file"
    }

    fn routine(&self) -> &'static Routine {
        let [_, walk] = limen_anycall::built_in_routines();
        walk
    }

    fn round(&mut self, engine: Engine) -> Result<Round> {
        let walker = Walker::new().magic(MAGIC, 0).engine(engine);
        let (mut stats, mut events) = (Stats::default(), 0);
        let cost = time(|| {
            stats = walker.walk(self.tree.path(), |_| {
                events += 1;
                Step::Continue
            })?;
            Ok(())
        })?;
        ensure!(
            *self.events.get_or_insert(events) == events,
            "the engines disagree"
        );
        Ok(Round {
            cost,
            units: (FOLDERS * FILES_A_FOLDER).into(),
            crossings: stats.crossings as f64,
        })
    }
}
