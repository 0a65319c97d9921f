//! What the program may reach. It is fixed for the run, and decided on
//! descriptors: a path is resolved once, and the call acts on what was found.

use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::fs::file::{FileRef, Mounts};
use crate::fs::setup::Setup;
use crate::fs::tmp::{MoveLog, PrivateTmp};
use crate::fs::tree::Tree;
use crate::fs::unix::UnixSockets;
use crate::learn::{Recorder, Use};
use crate::net::Network;
use crate::overlay::Store;
use crate::{Grants, lock};

/// What all of a run's processes share.
pub struct Policy {
    pub tree: Tree,
    pub mounts: Mounts,
    pub network: Network,
    pub unix: UnixSockets,
    /// Set if what would be denied is to be allowed and noted.
    pub recorder: Option<Recorder>,
    /// The nodes of /dev/tty and /dev/pts, through which the program's own terminals are opened.
    pub terminals: [Option<usize>; 2],
    /// The caller's working directory.
    pub start: FileRef,
    pub(crate) moves: Option<MoveLog>,
}

impl Policy {
    /// Also gives what holds the private folders, unless the real ones are granted.
    pub fn new(
        grants: &Grants,
        program: &Path,
        recorder: Option<Recorder>,
    ) -> Result<(Self, Option<PrivateTmp>)> {
        let Setup {
            tree,
            unix,
            terminals,
            cwd,
            tmp,
            store,
        } = Setup::new(grants, program)?;
        let start = cwd.map_or_else(|| tree.unnamed_cwd(), |node| tree.cwd(node));
        let start = start.context("cannot open the working directory")?;
        let moves = tmp.as_ref().map(PrivateTmp::move_log).transpose();
        let moves = moves.context("cannot make the private folders")?;
        store.into_iter().for_each(Store::keep_locked);
        let policy = Self {
            tree,
            mounts: Mounts::default(),
            network: Network::new(grants),
            unix,
            recorder,
            terminals,
            start,
            moves,
        };
        Ok((policy, tmp))
    }

    /// Notes a use if the run learns, and says whether it does.
    pub fn learns(&self, what: Use, text: &[u8]) -> bool {
        self.recorder
            .as_ref()
            .inspect(|it| it.note(what, text))
            .is_some()
    }

    /// The descriptors of the files that it holds open.
    pub fn held(&self) -> impl Iterator<Item = &Arc<std::os::fd::OwnedFd>> {
        self.tree.held().chain([&self.start]).map(|file| &file.fd)
    }

    /// All the descriptors that it holds.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let recorder = self.recorder.iter().map(|it| it.file.as_raw_fd());
        self.held()
            .map(|fd| fd.as_raw_fd())
            .chain(recorder)
            .chain(self.moves.iter().map(|log| log.0.as_raw_fd()))
            .chain(
                self.tree
                    .overlays
                    .iter()
                    .flat_map(|it| it.layers.descriptors()),
            )
            .chain(crate::broker::descriptor())
            .collect()
    }

    /// Keeps other threads out of its locks, so that a fork finds them free.
    pub fn lock_for_fork(&self) -> impl Sized {
        let recorder = self.recorder.as_ref().map(|it| lock(&it.noted));
        let network = (lock(&self.network.senders), lock(&self.network.admitted));
        (lock(&self.mounts.0), network, recorder)
    }
}
