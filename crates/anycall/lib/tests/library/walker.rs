//! A walk has the events that a recursive `read_dir` would.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use limen_anycall::{Engine, Event, FileType, MAX_MAGIC, MAX_OPEN, MIN_OPEN, Step, Walker};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;

use crate::support::{descriptors, files, under_signals};

on_every_engine!(
    settings,
    pruning,
    stopping,
    max_open,
    last_descriptors,
    moved_folders,
    signals,
    wrong_settings,
);

/// Deeper than [`MAX_OPEN`], and with more records than one run of the routine holds.
fn tree(seed: u64) -> TempDir {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut paths: Vec<_> = (0..45).map(|depth| "d/".repeat(depth) + "file").collect();
    for index in 0..700 {
        let folders: String = (0..rng.usize(..5))
            .map(|_| rng.choice(["a/", "b/", "d/"]).unwrap())
            .collect();
        paths.push(format!("{folders}{index:0>230}"));
    }
    files(paths)
}

#[derive(Clone, Copy)]
struct Settings {
    stat: bool,
    /// Files hold their paths, so this finds those under `d`.
    magic: bool,
    max_depth: usize,
    max_open: usize,
    /// The name of the folders to prune.
    prune: &'static str,
}

const ALL: Settings = Settings {
    stat: false,
    magic: false,
    max_depth: usize::MAX,
    max_open: MAX_OPEN,
    prune: "none",
};

fn describe(event: &Event) -> String {
    let (kind, entry) = match event {
        Event::Enter(entry) => ("enter".into(), entry),
        Event::Leave(entry) => ("leave".into(), entry),
        Event::Other(entry) => ("other".into(), entry),
        Event::Failed(entry, action, error) => (format!("{action:?} {:?}", error.kind()), entry),
    };
    let (path, inode) = (entry.path.display(), entry.stat.map(|stat| stat.st_ino));
    format!(
        "{kind} {path} {} {:?} {inode:?}",
        entry.depth, entry.file_type
    )
}

impl Settings {
    fn plain_walk(self, path: &Path, depth: usize, events: &mut Vec<String>) {
        let metadata = path.symlink_metadata().unwrap();
        let inode = (self.stat || metadata.is_dir()).then(|| metadata.ino());
        let file_type = if metadata.is_dir() {
            FileType::Directory
        } else {
            FileType::Regular
        };
        let event = |kind| format!("{kind} {} {depth} {file_type:?} {inode:?}", path.display());
        if metadata.is_dir() && depth < self.max_depth {
            events.push(event("enter"));
            if !path.ends_with(self.prune) {
                let entries = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
                for entry in entries.collect::<Vec<_>>() {
                    self.plain_walk(&entry, depth + 1, events);
                }
            }
            events.push(event("leave"));
        } else if !self.magic || fs::read(path).is_ok_and(|text| text.starts_with(b"d/")) {
            events.push(event("other"));
        }
    }

    fn expected(self, root: &Path) -> Vec<String> {
        let mut events = Vec::new();
        self.plain_walk(root, 0, &mut events);
        events
    }

    fn walk(
        self,
        engine: Engine,
        root: &Path,
        mut watch: impl FnMut(&Event) -> Step,
    ) -> Vec<String> {
        let mut walker = Walker::new()
            .engine(engine)
            .stat(self.stat)
            .max_depth(self.max_depth)
            .max_open(self.max_open);
        if self.magic {
            walker = walker.magic("d/", 0);
        }
        let mut events = Vec::new();
        let walk = walker.walk(root, |event| {
            events.push(describe(&event));
            match (watch(&event), event) {
                (Step::Continue, Event::Enter(folder)) if folder.path.ends_with(self.prune) => {
                    Step::Prune
                }
                (step, _) => step,
            }
        });
        walk.unwrap();
        events
    }

    #[track_caller]
    fn check(self, engine: Engine, root: &Path) {
        same(
            &self.walk(engine, root, |_| Step::Continue),
            &self.expected(root),
        );
    }
}

#[track_caller]
fn same(got: &[String], expected: &[String]) {
    got.iter()
        .zip(expected)
        .for_each(|(got, expected)| assert_eq!(got, expected));
    assert_eq!(got.len(), expected.len());
}

fn settings(engine: Engine) {
    let tree = tree(1);
    for (stat, magic) in [(false, false), (true, false), (false, true), (true, true)] {
        for max_depth in [0, 1, 3, usize::MAX] {
            Settings {
                stat,
                magic,
                max_depth,
                ..ALL
            }
            .check(engine, tree.path());
        }
    }
}

fn pruning(engine: Engine) {
    let tree = tree(2);
    for prune in ["a", "d", "d/d/d/d/d/d"] {
        for (magic, max_open) in [(false, MIN_OPEN), (false, MAX_OPEN), (true, 3)] {
            Settings {
                magic,
                max_open,
                prune,
                ..ALL
            }
            .check(engine, tree.path());
        }
    }
    Settings { prune: "d", ..ALL }.check(engine, &tree.path().join("d"));
}

fn stopping(engine: Engine) {
    let tree = tree(3);
    let expected = ALL.expected(tree.path());
    for last in [1, 2, 500, expected.len()] {
        let mut count = 0;
        let events = ALL.walk(engine, tree.path(), |_| {
            count += 1;
            if count == last {
                Step::Stop
            } else {
                Step::Continue
            }
        });
        same(&events, &expected[..last]);
    }
}

/// Runs `work` when only `free` more descriptors can be opened.
fn with_free_descriptors<T>(free: usize, work: impl FnOnce() -> T) -> T {
    struct Restore(Rlimit);
    impl Drop for Restore {
        fn drop(&mut self) {
            setrlimit(Resource::Nofile, self.0).unwrap();
        }
    }
    // The free ones are the lowest, so their numbers do not give the shortage away.
    let restore = Restore(getrlimit(Resource::Nofile));
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(200),
            ..restore.0
        },
    )
    .unwrap();
    let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    taken.drain(..free);
    work()
}

fn max_open(engine: Engine) {
    let tree = tree(4);
    let before = descriptors(false).len();
    for max_open in [MIN_OPEN, 3, MAX_OPEN] {
        let settings = Settings {
            magic: true,
            max_open,
            ..ALL
        };
        let (expected, mut most) = (settings.expected(tree.path()), 0);
        let events = settings.walk(engine, tree.path(), |event| {
            if matches!(event, Event::Enter(folder) if folder.depth % 8 == 0) {
                most = most.max(descriptors(false).len() - before);
            }
            Step::Continue
        });
        same(&events, &expected);
        assert!((1..=max_open).contains(&most), "{most} of {max_open}");

        // Files are open only between events, where one too many would fail.
        let ring = usize::from(matches!(engine, Engine::Uring | Engine::Auto));
        let walk = || settings.walk(engine, tree.path(), |_| Step::Continue);
        same(&with_free_descriptors(max_open + ring, walk), &expected);
    }
}

fn last_descriptors(engine: Engine) {
    let tree = tree(5);
    let settings = Settings {
        stat: true,
        magic: true,
        ..ALL
    };
    let expected = settings.expected(tree.path());
    for free in [MIN_OPEN + usize::from(engine == Engine::Uring), 4, 10] {
        let walk = || settings.walk(engine, tree.path(), |_| Step::Continue);
        same(&with_free_descriptors(free, walk), &expected);
    }
}

/// With two descriptors the walk has to find each folder again, after it has moved.
fn moved_folders(engine: Engine) {
    let settings = Settings {
        max_open: MIN_OPEN,
        ..ALL
    };
    for (moved, lost) in [
        (&["root/a/b"][..], 0),
        (&["root/a"], 0),
        (&["root/a/b", "root/a"], 1),
    ] {
        let dir = files(["root/1", "root/a/b/c/d/e/f/g", "root/2", "outside/secret"]);
        let (root, at) = (dir.path().join("root"), |path: &str| dir.path().join(path));
        let expected = settings.expected(&root);
        let mut events = settings.walk(engine, &root, |event| {
            if matches!(event, Event::Enter(folder) if folder.path.ends_with("e")) {
                for path in moved {
                    fs::rename(at(path), at("outside").join(path.replace('/', "-"))).unwrap();
                }
            }
            Step::Continue
        });
        let failure = format!("List NotFound {} ", at("root/a").display());
        assert_eq!(events.len(), expected.len() + lost);
        events.retain(|event| !event.starts_with(&failure));
        same(&events, &expected);
    }
}

fn signals(engine: Engine) {
    let tree = tree(6);
    for max_open in [MIN_OPEN, MAX_OPEN, MAX_OPEN] {
        let settings = Settings {
            stat: true,
            magic: true,
            max_open,
            ..ALL
        };
        let events = under_signals(|| settings.walk(engine, tree.path(), |_| Step::Continue));
        same(&events, &settings.expected(tree.path()));
    }
}

fn wrong_settings(engine: Engine) {
    let walker = || Walker::new().engine(engine);
    for (walker, root) in [
        (walker().max_open(MIN_OPEN - 1), "."),
        (walker().max_open(MAX_OPEN + 1), "."),
        (walker().magic("", 0), "."),
        (walker().magic(vec![0; MAX_MAGIC + 1], 0), "."),
        (walker().magic("a", i64::MAX.unsigned_abs()), "."),
        (walker(), "a\0b"),
    ] {
        let error = walker.walk(root, |event| panic!("{event:?}")).unwrap_err();
        assert_eq!(error.errno(), libc::EINVAL, "{error}");
    }
}

#[test]
fn a_search_finds_what_is_not_cached() {
    crate::support::run_alone(crate::support::host_engines, search_uncached);
}

/// io_uring first tries what is in the cache, so each file has a page that is not.
fn search_uncached(engine: Engine) {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let paths: Vec<_> = (0..100)
        .map(|index| dir.path().join(index.to_string()))
        .collect();
    for (index, path) in paths.iter().enumerate() {
        // Across the end of the first page: the magic, another value, or the end of the file.
        let tail: &[u8] = [&b"magic"[..], b"magma", b"ma"][index % 3];
        fs::write(path, [&[0; 4094], tail].concat()).unwrap();
    }
    rustix::fs::syncfs(File::open(dir.path()).unwrap()).unwrap();
    let mut expected: Vec<_> = paths.iter().step_by(3).cloned().collect();
    expected.sort();

    for (path, from) in paths.iter().zip([0, 4096].into_iter().cycle()) {
        rustix::fs::fadvise(
            File::open(path).unwrap(),
            from,
            None,
            rustix::fs::Advice::DontNeed,
        )
        .unwrap();
    }
    let mut found = Vec::new();
    let walk = Walker::new()
        .engine(engine)
        .magic("magic", 4094)
        .walk(dir.path(), |event| {
            match event {
                Event::Other(file) => found.push(file.path.to_owned()),
                Event::Failed(..) => panic!("{event:?}"),
                Event::Enter(_) | Event::Leave(_) => {}
            }
            Step::Continue
        });
    walk.unwrap();
    found.sort();
    assert_eq!(found, expected, "{engine}");
}
