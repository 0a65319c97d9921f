//! A host's file in memory, which can be killed, lose power, or fill up.

use std::cell::RefCell;
use std::rc::Rc;

use fastrand::Rng;
use limen_volume::{Errno, Host};

const SECTOR: usize = 512;

#[derive(Clone)]
pub struct State {
    /// What a reader sees.
    pub bytes: Vec<u8>,
    /// What the last sync saw, and the sectors that were written since, in order.
    durable: Vec<u8>,
    written: Vec<(usize, Vec<u8>)>,
    /// So many more writes and syncs succeed. The next one is cut short.
    pub steps_left: u64,
    pub limit: usize,
    pub syncs: u64,
    rng: Rng,
}

#[derive(Clone)]
pub struct Disk(pub Rc<RefCell<State>>);

fn size(number: u64) -> usize {
    number.try_into().unwrap()
}

impl Disk {
    pub fn new(seed: u64, bytes: &[u8]) -> Self {
        Self(Rc::new(RefCell::new(State {
            bytes: bytes.into(),
            durable: bytes.into(),
            written: Vec::new(),
            steps_left: u64::MAX,
            limit: usize::MAX,
            syncs: 0,
            rng: Rng::with_seed(seed),
        })))
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.borrow().bytes.clone()
    }

    /// Keeps any of the writes since the last sync.
    pub fn lose_power(&self) {
        let it = &mut *self.0.borrow_mut();
        let chance = [0.0, 0.5, 0.9, 0.99][it.rng.usize(..4)];
        if it.rng.bool() {
            it.durable.resize(it.bytes.len(), 0);
        }
        for (at, sector) in it.written.drain(..) {
            if it.rng.f64() < chance && at < it.durable.len() {
                it.durable[at..][..SECTOR].copy_from_slice(&sector);
            }
        }
        it.bytes = it.durable.clone();
    }
}

impl State {
    fn step(&mut self) -> Result<(), Errno> {
        self.steps_left = self.steps_left.checked_sub(1).ok_or(Errno::EIO)?;
        Ok(())
    }
}

impl Host for Disk {
    fn read(&mut self, offset: u64, to: &mut [u8]) -> Result<usize, Errno> {
        let it = self.0.borrow();
        let rest = it.bytes.get(size(offset)..).unwrap_or_default();
        let count = rest.len().min(to.len());
        to[..count].copy_from_slice(&rest[..count]);
        Ok(count)
    }

    fn write(&mut self, offset: u64, from: &[u8]) -> Result<(), Errno> {
        let it = &mut *self.0.borrow_mut();
        let (result, all) = (it.step(), from.len() / SECTOR);
        let count = result.map_or(it.rng.usize(..all), |()| all);
        for (sector, at) in from
            .chunks(SECTOR)
            .zip((size(offset)..).step_by(SECTOR))
            .take(count)
        {
            // This panics past the space that was reserved.
            it.bytes[at..][..SECTOR].copy_from_slice(sector);
            it.written.push((at, sector.into()));
        }
        result
    }

    fn size(&mut self) -> Result<u64, Errno> {
        Ok(self.0.borrow().bytes.len() as u64)
    }

    fn grow(&mut self, offset: u64, len: u64) -> Result<(), Errno> {
        let (mut it, end) = (self.0.borrow_mut(), size(offset + len));
        if end > it.limit {
            return Err(Errno::ENOSPC);
        }
        it.bytes.resize(end, 0);
        Ok(())
    }

    fn shrink(&mut self, len: u64) -> Result<(), Errno> {
        self.0.borrow_mut().bytes.truncate(size(len));
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Errno> {
        let it = &mut *self.0.borrow_mut();
        it.step()?;
        it.durable.clone_from(&it.bytes);
        it.written.clear();
        it.syncs += 1;
        Ok(())
    }

    fn random(&mut self) -> [u8; 32] {
        std::array::from_fn(|_| self.0.borrow_mut().rng.u8(..))
    }

    fn now(&mut self) -> i64 {
        1
    }
}
