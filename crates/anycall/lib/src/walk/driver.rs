//! One walk. The routine does the walking; this side takes its records, and steps in
//! where a tree is deeper than the descriptors allowed.

use std::ffi::CStr;

use rustix::process::{Resource, getrlimit};

use super::cursor::{self, Cursor};
use super::magic::Magic;
use super::state::{self, State};
use super::{Action, Event, FileType, MAX_OPEN, MIN_OPEN, Step, Walker, deferred, routine};
use crate::routine::Resumer;
use crate::{Batch, Engine, Error, Stats, Target, batch};

pub fn walk(
    walker: &Walker,
    root: &CStr,
    visitor: impl FnMut(Event) -> Step,
) -> Result<Stats, Error> {
    let engine = batch::resolve(walker.engine, routine())?;
    let mut walk = Walk {
        walker,
        state: State::new(),
        cursor: Cursor::new(visitor),
        resumer: Resumer::new(batch::routines_engine(engine)),
        batch: Batch::new(match engine {
            Engine::Uring => engine,
            _ => Engine::Native,
        })?,
        // io_uring hands each stat to another thread, so only a search has a choice to make.
        may_race: engine == Engine::Auto && walker.magic.is_some() && walker.max_open > MIN_OPEN,
        stats: Stats::default(),
    };
    walk.start(root, engine);
    while walk.state.depth() > 0 && !walk.cursor.stopped {
        walk.advance()?;
    }
    walk.stats += walk.batch.stats();
    Ok(walk.stats)
}

struct Walk<'a, V> {
    walker: &'a Walker,
    state: Box<State>,
    cursor: Cursor<V>,
    resumer: Resumer,
    /// For the root, and for what the routine defers.
    batch: Batch,
    /// Whether io_uring is still to be tried.
    may_race: bool,
    stats: Stats,
}

impl<V: FnMut(Event) -> Step> Walk<'_, V> {
    /// Deals with the root as the routine does with any other entry.
    fn start(&mut self, root: &CStr, engine: Engine) {
        let (walker, state, name) = (self.walker, &mut self.state, root.to_bytes());
        let target = [Target::new(root)];
        let stat = match self
            .batch
            .stat(&target, libc::AT_SYMLINK_NOFOLLOW)
            .remove(0)
        {
            Ok(stat) => stat,
            Err(error) => {
                return self.cursor.other(
                    name,
                    FileType::Unknown,
                    None,
                    Some((Action::Stat, error)),
                );
            }
        };
        let file_type = FileType::of(&stat);

        let wanted = match &walker.magic {
            _ if file_type == FileType::Directory && walker.max_depth > 0 => {
                match cursor::open_folder(rustix::fs::CWD, name, &mut self.stats) {
                    Ok(folder) => {
                        configure(state, walker, engine, stat.st_dev);
                        state.start_at(0, folder);
                        return self.cursor.enter(name, &stat);
                    }
                    Err(error) => Err((Action::Open, error)),
                }
            }
            Some(magic) if file_type == FileType::Regular => magic
                .test(&mut self.batch, &target, libc::O_NOFOLLOW)
                .remove(0)
                .map_err(|error| (Action::Read, error)),
            magic => Ok(magic.is_none()),
        };
        if !matches!(wanted, Ok(false)) {
            self.cursor
                .other(name, file_type, Some(&stat), wanted.err());
        }
    }

    /// Runs the routine once, unless it is in a pruned folder, and does what it asks for.
    fn advance(&mut self) -> Result<(), Error> {
        if let Some(depth) = self.cursor.pruned_depth() {
            while self.state.depth() > depth + 1 {
                self.cursor.leave(None);
                let folder = self.state.pop();
                self.stats.close(folder);
            }
            self.cursor.leave(None);
            self.ascend();
            return Ok(());
        }

        let before = self.state.position();
        self.state.records_size = 0;
        // SAFETY: the state is the routine's `struct walk`, and owns what that opens and closes.
        let run = unsafe { routine().call(self.resumer.engine, [&raw mut *self.state as i64]) }?;
        self.stats += run.stats();
        self.deliver();
        if self.walker.engine == Engine::Auto {
            self.reconsider(run.engine() == Engine::Kernel);
        }

        match run.value {
            state::UNMAPPED => return self.resumer.unmapped(),
            state::LEFT => self.ascend(),
            state::TOO_MANY_OPEN => {
                let (depth, folder, resume) = self.state.evict();
                self.cursor.closing(depth, resume);
                self.stats.close(folder);
            }
            _ => {
                return self
                    .resumer
                    .returned(self.state.records_size > 0 || self.state.position() != before);
            }
        }
        Ok(())
    }

    /// Decides under [`Engine::Auto`] who reads the files in the next run: the routine or a batch.
    fn reconsider(&mut self, in_kernel: bool) {
        let state = &mut self.state;
        if in_kernel {
            state.max_steps = i64::MAX;
        }
        if in_kernel || self.batch.reads_plainly() {
            state.flags &= !(state::DEFER | state::DEFER_CLOSE);
            state.max_open = self.walker.max_open;
        }
        if self.may_race && !in_kernel && self.stats.syscalls >= batch::CALLS_BEFORE_RACE {
            self.may_race = false;
            if has_spare_descriptors() {
                self.batch.start_race();
                state.flags |= state::DEFER | state::DEFER_CLOSE;
                // Plain calls need a descriptor when the routine has opened all that it may.
                state.max_open -= 1;
            }
        }
    }

    /// Closes the innermost folder, which the cursor has left, and has its parent open.
    fn ascend(&mut self) {
        let mut child = self.state.pop();
        while self.state.open() == 0 && self.state.depth() > 0 {
            let depth = self.state.depth() - 1;
            self.state.pop();
            match self.cursor.reopen(child.take(), &mut self.stats) {
                Ok(folder) => self.state.start_at(depth, folder),
                Err(error) => self.cursor.leave(Some(error)),
            }
        }
        self.stats.close(child);
    }

    /// Passes the records on, after doing what the routine has deferred.
    fn deliver(&mut self) {
        if self.state.flags & state::DEFER == 0 {
            return self
                .state
                .records()
                .for_each(|record| self.cursor.take(&record));
        }
        let unclosed = self.state.take_unclosed();
        let mut records: Vec<_> = self.state.records().collect();
        if let Some(magic) = &self.walker.magic {
            deferred::search(&mut records, &mut self.batch, magic);
        }
        if self.walker.stat {
            deferred::stat(&mut records, &mut self.batch);
        }
        // SAFETY: the routine has left these folders, and the state has handed them over.
        unsafe { deferred::close(&records, &mut self.batch, unclosed) };
        records.iter().for_each(|record| self.cursor.take(record));
    }
}

/// Whether the highest descriptors, which go last, are free: enough for a walk and its rings.
fn has_spare_descriptors() -> bool {
    let limit = getrlimit(Resource::Nofile).current;
    let mut fd = limit
        .and_then(|limit| limit.try_into().ok())
        .unwrap_or(i32::MAX);
    let mut highest = [(); MAX_OPEN + 2].map(|()| {
        fd -= 1;
        libc::pollfd {
            fd,
            events: 0,
            revents: 0,
        }
    });
    // SAFETY: the pointer and the count are the array's.
    unsafe { libc::poll(highest.as_mut_ptr(), highest.len() as libc::nfds_t, 0) };
    highest.iter().all(|fd| fd.revents == libc::POLLNVAL)
}

fn configure(state: &mut State, walker: &Walker, engine: Engine, device: u64) {
    let uring = engine == Engine::Uring;
    let flags = [
        (walker.stat, state::WANT_STAT),
        (walker.magic.is_some(), state::WANT_MAGIC),
        (walker.one_file_system, state::ONE_FILE_SYSTEM),
        (uring, state::DEFER),
        (uring && has_spare_descriptors(), state::DEFER_CLOSE),
    ];
    state.flags = flags
        .iter()
        .filter(|(set, _)| *set)
        .map(|(_, flag)| flag)
        .sum();
    (state.max_open, state.max_depth, state.device) = (walker.max_open, walker.max_depth, device);
    state.max_steps = match engine {
        Engine::Auto => batch::TWIN_STEPS.into(),
        _ => i64::MAX,
    };
    if let Some(Magic { bytes, offset }) = &walker.magic {
        state.magic[..bytes.len()].copy_from_slice(bytes);
        (state.magic_size, state.magic_offset) = (bytes.len(), *offset);
    }
}
