//! GNU find and du as oracles: the same bytes, the same status, as many complaints.

use std::path::Path;
use std::process::Command;

use crate::command::{Run, command, limen, text};
use crate::tree::MAGIC;

/// A comparison in one folder, on each of some engines.
pub struct Gnu<'a> {
    dir: &'a Path,
    engines: &'a [&'a str],
    restrict: &'a dyn Fn(&mut Command),
}

impl<'a> Gnu<'a> {
    pub fn new(dir: &'a Path, engines: &'a [&'a str]) -> Self {
        Self {
            dir,
            engines,
            restrict: &|_| {},
        }
    }

    /// Prepares the commands of both sides.
    pub fn restricted(self, restrict: &'a dyn Fn(&mut Command)) -> Self {
        Self { restrict, ..self }
    }

    /// Returns the status, and the number of results.
    #[track_caller]
    pub fn compare(&self, ours: &[&str], theirs: &[&str]) -> (i32, usize) {
        let mut oracle = command(ours[0], self.dir, theirs);
        (self.restrict)(&mut oracle);
        let expected = oracle.output().unwrap();
        let status = expected.status.code().unwrap();
        let lines = |bytes: &[u8]| -> Vec<_> {
            bytes.split(|&byte| byte == 0).map(<[u8]>::to_vec).collect()
        };
        let wanted = lines(&expected.stdout);

        for engine in self.engines {
            let mut command = limen(self.dir, engine, ours);
            (self.restrict)(&mut command);
            let output = command.exits(status);
            let got = lines(&output.stdout);
            if let Some((got, wanted)) = got.iter().zip(&wanted).find(|(a, b)| a != b) {
                let (got, wanted) = (got.escape_ascii(), wanted.escape_ascii());
                panic!("{command:?} prints\n{got}\nwhere GNU prints\n{wanted}");
            }
            assert_eq!(got.len(), wanted.len(), "{command:?}");
            let (ours, theirs) = (text(&output.stderr), text(&expected.stderr));
            assert_eq!(
                ours.lines().count(),
                theirs.lines().count(),
                "{ours}{theirs}"
            );
        }
        (status, wanted.len() - 1)
    }

    /// Searches for the magic, with flags that each side spells its own way.
    #[track_caller]
    pub fn find_with(&self, roots: &[&str], ours: &[&str], theirs: &[&str]) -> (i32, usize) {
        self.compare(
            &[&["find", "-0", "--magic", MAGIC], roots, ours].concat(),
            &[roots, theirs, &["-type", "f", "-name", "*.hit", "-print0"]].concat(),
        )
    }

    #[track_caller]
    pub fn find(&self, roots: &[&str]) -> (i32, usize) {
        self.find_with(roots, &[], &[])
    }

    #[track_caller]
    pub fn du(&self, args: &[&str]) -> (i32, usize) {
        self.compare(&[&["du", "-0"], args].concat(), &[&["-0"], args].concat())
    }

    /// Both tools, with du showing every byte of every file. Returns what `find` does.
    #[track_caller]
    pub fn both(&self, roots: &[&str]) -> (i32, usize) {
        self.du(&[&["-aB1"], roots].concat());
        self.find(roots)
    }
}
