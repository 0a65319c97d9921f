//! Making and opening a volume, and the order of writes that lets it survive a crash.
//!
//! One superblock holds the last synced state. Each commit overwrites the other, and a sync swaps
//! their roles. A sync is one `fdatasync`, so the disk may get a superblock before its blocks. A
//! superblock is therefore marked as synced only afterwards, and without that mark it is believed
//! only if all its new blocks check out.

use alloc::collections::BTreeSet;
use alloc::vec;

use crate::catalog::{Catalog, Inode, Kind, ROOT};
use crate::store::{SUPERBLOCKS, Store, offset};
use crate::superblock::{self, Header, Keys, State};
use crate::tree::{Tree, blocks_for};
use crate::{BLOCK, Errno, Error, Host, Result};

/// Past so many blocks that only a sync can free, the volume syncs by itself.
const MAX_UNTIL_SYNC: usize = 16 << 10;
/// So many free blocks may stay at the end of a volume that is in use.
const SLACK: u64 = 8 << 10;

/// No volume ever has this many commits, so the count cannot wrap.
const MAX_GENERATION: u64 = 1 << 62;

/// How a volume is used.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The most decrypted blocks in memory.
    pub cache: usize,
    /// If not, the host's file is never written.
    pub is_writable: bool,
}

/// An open volume. Nobody else may write its file meanwhile.
pub struct Volume<H> {
    pub(crate) store: Store<H>,
    pub(crate) catalog: Catalog,
    /// The inodes whose trees may have blocks in memory.
    pub(crate) cached: BTreeSet<u64>,
    /// The catalog's stored log.
    log: Tree,
    header: Header,
    /// As of the last commit.
    state: State,
    /// The superblock that commits go to.
    slot: u32,
    options: Options,
    failure: Option<Error>,
    has_lost_commit: bool,
}

/// Loads a state's catalog, and finds the blocks that it uses.
fn load(store: &mut Store<impl Host>, state: &State, claims: bool) -> Result<(Tree, Catalog)> {
    store.reset();
    store.add_key(state.key);
    let mut log = Tree::new(state.catalog.0, state.catalog.1)?;
    if log.size() > offset(store.capacity) {
        return Err(crate::store::CUT);
    }
    let catalog = Catalog::parse(&log.read_all(store)?)?;
    log.evict(store)?;
    // Whoever has broken an older version can write any state. No key of theirs may come to be the
    // one for later generations.
    let are_ordered =
        catalog.old_keys.iter().all(|old| old.0 < state.key.0) && state.key.0 <= state.generation;
    if !are_ordered {
        return Err(Error::Damaged("its keys are out of order"));
    }
    catalog.old_keys.iter().for_each(|&key| store.add_key(key));
    if claims {
        let trees = catalog.inodes.values().map(|inode| &inode.tree);
        for tree in trees.chain([&log]) {
            tree.claim(store, state.synced)?;
        }
    }
    Ok((log, catalog))
}

impl<H: Host> Volume<H> {
    fn new(store: Store<H>, header: Header, state: State, options: Options) -> Self {
        Self {
            store,
            catalog: Catalog::default(),
            cached: BTreeSet::new(),
            log: Tree::default(),
            header,
            state,
            slot: 0,
            options,
            failure: None,
            has_lost_commit: false,
        }
    }

    /// Makes an empty volume in an empty file, and syncs it.
    pub fn create(mut host: H, keys: &dyn Keys, options: Options) -> Result<Self> {
        let header = Header::new(keys, keys.current(), host.random())?;
        let root = Inode {
            mode: Kind::Folder as u32 | 0o755,
            times: [host.now(); 3],
            names: 1,
            parent: ROOT,
            ..Inode::default()
        };
        let mut it = Self::new(Store::new(host)?, header, State::default(), options);
        it.catalog.inodes.insert(ROOT, root);
        it.catalog.last_number = ROOT;
        it.start_key()?;
        Ok(it)
    }

    /// Opens the newest whole state. If `keys` have another source by now, so has the volume
    /// afterwards, and the old source opens nothing that is written from then on.
    pub fn open(host: H, keys: &dyn Keys, options: Options) -> Result<Self> {
        let mut store = Store::new(host)?;
        let mut blocks = vec![0; SUPERBLOCKS as usize * BLOCK];
        store.read_exact(0, &mut blocks)?;
        let both = [&blocks[..BLOCK], &blocks[BLOCK..]].map(|it| superblock::open(it, keys));
        let mut both = match both {
            [Ok(first), Ok(second)] => [(0, first), (1, second)],
            [Err(Error::WrongKey), Ok(_)] | [Ok(_), Err(Error::WrongKey)] => {
                return Err(Error::Damaged("a superblock has changed"));
            }
            [Err(error), _] | [_, Err(error)] => return Err(error),
        };
        both.sort_unstable_by_key(|(_, (_, state))| state.generation);
        let [older, mut chosen] = both;
        let (newest, is_mixed) = (chosen.1.1, older.1.0.source != chosen.1.0.source);
        if newest.generation >= MAX_GENERATION || newest.synced > newest.generation {
            return Err(Error::Damaged("its generation is out of range"));
        }
        let is_synced = newest.synced == newest.generation;
        let mut loaded = load(&mut store, &newest, options.is_writable || !is_synced);
        let has_lost_commit = matches!(loaded, Err(Error::Damaged(_)))
            && !is_synced
            && older.1.1.generation == newest.synced;
        if has_lost_commit {
            chosen = older;
            chosen.1.1.synced = newest.synced;
            loaded = load(&mut store, &chosen.1.1, options.is_writable);
        }
        let (slot, (header, state)) = chosen;
        (store.generation, store.synced) = (newest.generation + 1, state.synced);
        let mut it = Self::new(store, header, state, options);
        (it.log, it.catalog) = loaded?;
        it.has_lost_commit = has_lost_commit;
        it.slot = slot ^ u32::from(state.synced == state.generation);
        if options.is_writable {
            // Only this state's blocks are known, so no other state may be needed any more.
            it.sync_commit()?;
            if it.header.source != keys.current() {
                it.header = Header::new(keys, keys.current(), it.store.host.random())?;
                it.catalog.old_keys.push(it.state.key);
                it.start_key()?;
            } else if has_lost_commit || is_mixed {
                it.write_state(false)?;
                it.sync_commit()?;
            }
        }
        Ok(it)
    }

    /// Draws a new key for blocks. The catalog holds the old ones, so it is rewritten under the
    /// new one; and then both superblocks are.
    fn start_key(&mut self) -> Result<()> {
        self.state.key = (self.store.generation, self.store.host.random());
        self.store.add_key(self.state.key);
        (self.store).reserve(blocks_for(self.catalog.snapshot_len()))?;
        for rewrites_log in [true, false] {
            self.write_state(rewrites_log)?;
            self.sync_commit()?;
        }
        Ok(())
    }

    /// Whether changes after the last sync were found incomplete at the opening, and dropped.
    pub fn has_lost_commit(&self) -> bool {
        self.has_lost_commit
    }

    /// Whether [`Self::commit`] has anything to do.
    pub fn has_changes(&self) -> bool {
        self.catalog.changes_len() != 0
    }

    /// Its names and attributes.
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// What [`Self::set_label`] has stored, or zeroes.
    pub fn label(&self) -> [u8; 32] {
        self.state.label
    }

    /// Stores something by which this volume can be told from others with the same key.
    pub fn set_label(&mut self, label: [u8; 32]) -> Result<()> {
        self.change(0, |it| {
            it.state.label = label;
            it.write_state(false)
        })
    }

    /// Runs `work` unless the volume has failed, and then keeps memory and space within bounds.
    pub(crate) fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(failure) = self.failure {
            return Err(failure);
        }
        let result = work(self).and_then(|value| self.enforce_limits().map(|()| value));
        if let Err(failure @ (Error::Host(_) | Error::Damaged(_))) = result {
            self.failure = Some(failure);
        }
        result
    }

    /// Runs `work`, which changes at most `blocks` blocks and a few entries, if there is room.
    pub(crate) fn change<T>(
        &mut self,
        blocks: u64,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.guarded(|it| {
            if !it.options.is_writable {
                return Err(Errno::EROFS.into());
            }
            let needed = |it: &Self| blocks + blocks_for(it.catalog.changes_len() + BLOCK as u64);
            if it.store.reserve(needed(it)).is_err() {
                it.sync_all()?;
                it.store.reserve(needed(it))?;
            }
            work(it)
        })
    }

    fn enforce_limits(&mut self) -> Result<()> {
        if self.store.cached > self.options.cache {
            for number in core::mem::take(&mut self.cached) {
                if let Some(inode) = self.catalog.inodes.get_mut(&number) {
                    inode.tree.evict(&mut self.store)?;
                }
            }
            self.log.evict(&mut self.store)?;
            self.store.flush()?;
        }
        if self.store.until_sync.len() > MAX_UNTIL_SYNC {
            self.sync_all()?;
        }
        Ok(())
    }

    fn write_superblock(&mut self) -> Result<()> {
        let bytes = self.header.seal(&self.state, self.store.next_nonce());
        (self.store.host.write(offset(self.slot), &bytes)).map_err(Error::Host)
    }

    /// One commit: all changed blocks, the catalog, and last the superblock.
    fn write_state(&mut self, rewrites_log: bool) -> Result<()> {
        let (store, catalog) = (&mut self.store, &mut self.catalog);
        for number in &catalog.changed {
            if let Some(inode) = catalog.inodes.get_mut(number).filter(|it| it.names > 0) {
                inode.tree.write_back(store)?;
            }
        }
        let mut records = catalog.take_changes();
        if rewrites_log {
            records = catalog.snapshot();
            self.log.resize(store, 0)?;
        }
        self.log.write(store, self.log.size(), &records)?;
        self.log.write_back(store)?;
        store.flush()?;
        self.state.catalog = (self.log.size(), self.log.top());
        (self.state.generation, self.state.synced) = (store.generation, store.synced);
        self.write_superblock()?;
        self.store.note_commit();
        Ok(())
    }

    fn commit_changes(&mut self) -> Result<()> {
        if !self.has_changes() {
            return Ok(());
        }
        let shortest = self.catalog.snapshot_len();
        let is_long =
            self.log.size() + self.catalog.changes_len() > (2 * shortest).max(BLOCK as u64);
        let rewrites_log = is_long && self.store.reserve(blocks_for(shortest)).is_ok();
        self.write_state(rewrites_log)
    }

    /// Gets the last commit onto the disk. No stored state may have changed since.
    fn sync_commit(&mut self) -> Result<()> {
        if self.state.synced != self.state.generation {
            self.store.host.sync().map_err(Error::Host)?;
            self.state.synced = self.state.generation;
            self.write_superblock()?;
            self.store.note_sync();
            self.slot ^= 1;
        }
        Ok(())
    }

    fn sync_all(&mut self) -> Result<()> {
        self.commit_changes()?;
        self.sync_commit()?;
        // Even with nothing to commit, the last close of a removed file may have released blocks.
        self.store.note_sync();
        if self.store.dirty == 0 {
            self.store.trim(SLACK)?;
        }
        Ok(())
    }

    /// Hands all changes to the host, so that they survive a kill.
    pub fn commit(&mut self) -> Result<()> {
        self.guarded(Self::commit_changes)
    }

    /// Gets all changes onto the disk, so that they survive a loss of power.
    pub fn sync(&mut self) -> Result<()> {
        if !self.options.is_writable {
            return Ok(());
        }
        self.guarded(Self::sync_all)
    }

    /// Syncs, and gives the host the free space at the end. The volume can still be used.
    pub fn finish(&mut self) -> Result<()> {
        self.sync()?;
        self.guarded(|it| {
            if !it.options.is_writable || it.store.dirty != 0 {
                return Ok(());
            }
            // The catalog was written while the blocks of removed files were still taken.
            let (space, needed) = (&it.store.space, blocks_for(it.catalog.snapshot_len()));
            if space.end() > 2 * space.used + needed {
                it.write_state(true)?;
                it.sync_commit()?;
            }
            it.store.trim(0)
        })
    }
}
