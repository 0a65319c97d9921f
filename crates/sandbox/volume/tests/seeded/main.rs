//! A volume against a plain model of a folder, under crashes and under a host that alters it.
//! `tests/sandbox/sgx/encrypted.rs` compares one in an enclave with a folder of Linux's.

mod disk;

use std::collections::BTreeMap;

use aes_gcm_siv::{AeadInPlace, Aes256GcmSiv, KeyInit};
use fastrand::Rng;
use hkdf::Hkdf;
use limen_volume::{
    BLOCK, Errno, Error, KeySource, Keys, Kind, MAX_SIZE, Options, OwnerKey, ROOT, Rename, Result,
    Volume,
};
use sha2::Sha256;

use crate::disk::Disk;

const KEY: OwnerKey = OwnerKey([7; 32]);
const OPTIONS: Options = Options {
    cache: 24,
    is_writable: true,
};

/// Files by name.
type Model = BTreeMap<Vec<u8>, Vec<u8>>;

fn open(disk: &Disk) -> Result<Volume<Disk>> {
    Volume::open(disk.clone(), &KEY, OPTIONS)
}

fn create(seed: u64) -> (Disk, Volume<Disk>) {
    let disk = Disk::new(seed, &[]);
    (disk.clone(), Volume::create(disk, &KEY, OPTIONS).unwrap())
}

fn contents(volume: &mut Volume<Disk>) -> Result<Model> {
    let entries = volume.catalog().entries(ROOT)?;
    let entries: Vec<_> = entries.map(|(name, it)| (name.to_vec(), it)).collect();
    let read = |(name, number)| {
        let size = volume.catalog().attributes(number)?.size;
        let mut bytes = vec![0xee; usize::try_from(size).unwrap()];
        assert_eq!(volume.read(number, 0, &mut bytes)?, bytes.len());
        Ok((name, bytes))
    };
    entries.into_iter().map(read).collect()
}

fn put(volume: &mut Volume<Disk>, name: &str, bytes: &[u8]) -> Result<u64> {
    let number = volume.make(ROOT, name.as_bytes(), Kind::File, 0o600)?;
    for (part, at) in bytes.chunks(1 << 16).zip((0..).step_by(1 << 16)) {
        volume.write(number, at, part)?;
    }
    Ok(number)
}

/// Mostly near the sizes at which a tree gets higher.
fn position(rng: &mut Rng) -> usize {
    let edge = [0, 0, 1, 1, 2, 5, 5, 102][rng.usize(..8)] * BLOCK;
    (edge + [0, 1, rng.usize(..9000)][rng.usize(..3)]).saturating_sub(rng.usize(..2))
}

/// Makes one random change, in the model first.
fn change(rng: &mut Rng, volume: &mut Volume<Disk>, model: &mut Model) -> Result<()> {
    let [name, other] = [(); 2].map(|()| format!("secret name {}", rng.u8(..5)).into_bytes());
    let Some(bytes) = model.get_mut(&name) else {
        model.insert(name.clone(), Vec::new());
        return volume.make(ROOT, &name, Kind::File, 0o600).map(drop);
    };
    let (number, at) = (volume.catalog().lookup(ROOT, &name)?, position(rng));
    match rng.u8(..10) {
        0 => {
            model.remove(&name);
            volume.remove(ROOT, &name, false)
        }
        1 => {
            let moved = model.remove(&name).unwrap();
            model.insert(other.clone(), moved);
            volume.rename((ROOT, &name), (ROOT, &other), Rename::Replace)
        }
        2 | 3 => {
            bytes.resize(at, 0);
            volume.resize(number, at as u64)
        }
        4 => {
            let mut found = vec![0; rng.usize(..3 * BLOCK)];
            let count = volume.read(number, at as u64, &mut found)?;
            let expected = bytes.iter().skip(at).take(found.len());
            assert!(found[..count].iter().eq(expected));
            Ok(())
        }
        _ => {
            let len = [rng.usize(1..100), BLOCK, rng.usize(1..5 * BLOCK)][rng.usize(..3)];
            let mut new = b"secret text ".repeat(len / 12 + 1)[..len].to_vec();
            new[0] = rng.u8(..);
            bytes.resize(bytes.len().max(at + len), 0);
            bytes[at..][..len].copy_from_slice(&new);
            volume.write(number, at as u64, &new)
        }
    }
}

/// Works until the disk stops, again and again. Gives how often a commit was found incomplete.
fn crash_repeatedly(seed: u64, loses_power: bool) -> u32 {
    let (rng, (disk, _)) = (&mut Rng::with_seed(seed), create(seed));
    // The states that may be found: the last that was promised, and all after it.
    let (mut allowed, mut lost) = (vec![Model::new()], 0);
    for _ in 0..8 {
        disk.0.borrow_mut().steps_left = rng.u64(..3);
        _ = open(&disk);
        disk.0.borrow_mut().steps_left = u64::MAX;
        let mut volume = open(&disk).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        let mut model = contents(&mut volume).unwrap();
        assert!(allowed.contains(&model), "seed {seed}");
        lost += u32::from(volume.has_lost_commit());
        allowed = vec![model.clone()];
        disk.0.borrow_mut().steps_left = rng.u64(..60);
        let mut step = || {
            change(rng, &mut volume, &mut model)?;
            let choice = rng.u8(..12);
            if choice < 4 {
                allowed.push(model.clone());
                [Volume::sync, Volume::finish, Volume::commit, Volume::commit]
                    [usize::from(choice)](&mut volume)?;
                if choice < 2 || !loses_power {
                    allowed = vec![model.clone()];
                }
            }
            Ok(())
        };
        let failure: Result<()> = std::iter::repeat_with(&mut step).collect();
        assert_eq!(failure, Err(Error::Host(Errno::EIO)), "seed {seed}");
        assert_eq!(volume.sync(), failure, "a failed volume stays so");
        if loses_power {
            disk.lose_power();
        }
    }
    lost
}

#[test]
fn a_kill_loses_nothing_that_was_committed() {
    let lost: u32 = (0..40).map(|seed| crash_repeatedly(seed, false)).sum();
    assert_eq!(lost, 0);
}

#[test]
fn a_loss_of_power_loses_nothing_that_was_synced() {
    let lost: u32 = (0..40).map(|seed| crash_repeatedly(seed, true)).sum();
    assert!(lost > 0, "no case made the volume fall back");
}

#[test]
fn an_altered_volume_gives_an_error_or_the_right_data() {
    let (mut detected, mut trials) = (0, 0);
    for seed in 0..8 {
        let (rng, (disk, mut volume)) = (&mut Rng::with_seed(seed), create(seed));
        let mut model = Model::new();
        let [old, new] = [(); 2].map(|()| {
            (0..40).for_each(|_| change(rng, &mut volume, &mut model).unwrap());
            volume.finish().unwrap();
            disk.bytes()
        });
        assert!(!new.windows(6).any(|it| it == b"secret"));
        for _ in 0..60 {
            let mut bytes = new.clone();
            let [a, b] = [(); 2].map(|()| BLOCK * rng.usize(..new.len() / BLOCK));
            let kind = rng.u8(..5);
            match kind {
                0 => bytes.truncate(rng.usize(..new.len())),
                1 => bytes[a + rng.usize(..BLOCK)] ^= 1 << rng.u8(..8),
                2 => bytes[a..a + BLOCK].fill(0),
                // To put an old superblock back is to roll back.
                _ if a < 2 * BLOCK => continue,
                3 => bytes.copy_within(b..b + BLOCK, a),
                _ if a < old.len() => bytes[a..a + BLOCK].copy_from_slice(&old[a..a + BLOCK]),
                _ => continue,
            }
            trials += 1;
            match open(&Disk::new(seed, &bytes)).and_then(|mut it| contents(&mut it)) {
                // The block was free.
                Ok(found) => assert!(found == model && kind != 0 && a >= 2 * BLOCK, "seed {seed}"),
                Err(_) => detected += 1,
            }
        }
    }
    assert!(2 * detected > trials);
}

#[test]
fn a_change_in_any_byte_of_a_superblock_is_refused() {
    let (disk, mut volume) = create(0);
    volume.finish().unwrap();
    let good = disk.bytes();
    for at in (0..520).chain(BLOCK..BLOCK + 520) {
        let mut bytes = good.clone();
        bytes[at] ^= 2;
        assert!(open(&Disk::new(0, &bytes)).is_err(), "{at}");
    }
    let wrong = Volume::open(disk, &OwnerKey([8; 32]), OPTIONS);
    assert!(matches!(wrong, Err(Error::WrongKey)));
}

#[test]
fn an_open_volume_cannot_be_rolled_back() {
    let (disk, mut volume) = create(0);
    let number = put(&mut volume, "a", &[1; 40 * BLOCK]).unwrap();
    volume.sync().unwrap();
    let old = disk.bytes();
    volume.write(number, 0, &[2; 40 * BLOCK]).unwrap();
    volume.sync().unwrap();
    disk.0.borrow_mut().bytes = old;
    assert!(matches!(contents(&mut volume), Err(Error::Damaged(_))));
}

/// A CPU's keys for an enclave of this security version.
struct Sealing(u16);

impl Keys for Sealing {
    fn current(&self) -> KeySource {
        let (cpu, enclave) = ([0; 16], self.0);
        KeySource::Sealed { cpu, enclave }
    }

    fn secret(&self, source: KeySource, _: &[u8; 32]) -> Result<Vec<u8>> {
        match source {
            KeySource::Sealed { enclave, .. } if enclave <= self.0 => {
                Ok(enclave.to_le_bytes().into())
            }
            _ => Err(Error::Key("newer")),
        }
    }
}

#[test]
fn an_upgrade_keeps_the_data_even_if_killed_and_shuts_older_versions_out() {
    for steps in 0..14 {
        let disk = Disk::new(steps, &[]);
        let open = |version| Volume::open(disk.clone(), &Sealing(version), OPTIONS);
        Volume::create(disk.clone(), &Sealing(0), OPTIONS).unwrap();
        for version in 1..4 {
            disk.0.borrow_mut().steps_left = steps;
            _ = open(version);
            disk.lose_power();
            disk.0.borrow_mut().steps_left = u64::MAX;
            let mut volume = open(version).unwrap();
            assert_eq!(contents(&mut volume).unwrap().len() + 1, version.into());
            assert_eq!(open(version - 1).err(), Some(Error::Key("newer")));
            let kept = [0, BLOCK].map(|at| disk.bytes()[at + 14]);
            assert_eq!(
                kept.map(u16::from),
                [version; 2],
                "both superblocks are rewritten"
            );
            put(&mut volume, &version.to_string(), &[1; 3 * BLOCK]).unwrap();
            volume.sync().unwrap();
        }
    }
}

/// Sets a number in the state of both superblocks, as one who has their key can.
fn forge(bytes: &mut [u8], secret: &[u8], at: usize, value: u64) {
    for block in bytes.chunks_mut(BLOCK).take(2) {
        let (public, rest) = block[..512].split_at_mut(76);
        let (state, tag) = rest.split_at_mut(420);
        let mut key = [0; 32];
        let hkdf = Hkdf::<Sha256>::new(Some(&public[32..64]), secret);
        hkdf.expand(b"limen volume 1 superblock", &mut key).unwrap();
        let (cipher, nonce, header) = (
            Aes256GcmSiv::new(&key.into()),
            public[64..].into(),
            &public[..64],
        );
        cipher
            .decrypt_in_place_detached(nonce, header, state, (&*tag).into())
            .unwrap();
        state[at..at + 8].copy_from_slice(&value.to_le_bytes());
        tag.copy_from_slice(
            &cipher
                .encrypt_in_place_detached(nonce, header, state)
                .unwrap(),
        );
    }
}

/// It also holds the superblock to the layout that the manual gives.
#[test]
fn an_older_version_cannot_choose_the_key_of_a_newer_one() {
    let disk = Disk::new(0, &[]);
    Volume::create(disk.clone(), &Sealing(0), OPTIONS).unwrap();
    Volume::open(disk.clone(), &Sealing(1), OPTIONS).unwrap();
    // The generation, the synced one, and the first that has the key; and last a part of the label.
    for (at, value) in [(0, u64::MAX), (8, 100), (16, 100), (16, 1), (0, 0), (56, 1)] {
        let mut bytes = disk.bytes();
        forge(&mut bytes, &1u16.to_le_bytes(), at, value);
        let opened = Volume::open(Disk::new(0, &bytes), &Sealing(2), OPTIONS);
        assert_eq!(
            matches!(opened, Err(Error::Damaged(_))),
            at != 56,
            "{at}, {value}"
        );
    }
}

#[test]
fn a_full_disk_fails_the_write_and_can_be_emptied() {
    let (disk, mut volume) = create(0);
    disk.0.borrow_mut().limit = 2 << 20;
    put(&mut volume, "kept", b"kept").unwrap();
    for _ in 0..3 {
        let full = put(&mut volume, "large", &vec![1; 4 << 20]);
        assert_eq!(full, Err(Errno::ENOSPC.into()));
        volume.sync().unwrap();
        assert!(contents(&mut volume).unwrap()[&b"large"[..]].len() > 1 << 20);
        volume.remove(ROOT, b"large", false).unwrap();
    }
    volume.finish().unwrap();
    assert!(disk.bytes().len() < 16 * BLOCK);
    assert_eq!(contents(&mut open(&disk).unwrap()).unwrap().len(), 1);
}

#[test]
fn rewriting_takes_one_sync_each_and_no_more_space() {
    let (disk, mut volume) = create(0);
    let number = put(&mut volume, "a", &[1; 8 * BLOCK]).unwrap();
    let before = disk.0.borrow().syncs;
    for round in 0..500 {
        volume.write(number, round % 8 * 4096, &[2; BLOCK]).unwrap();
        volume.sync().unwrap();
        volume.sync().unwrap();
    }
    assert_eq!(disk.0.borrow().syncs - before, 500);
    volume.finish().unwrap();
    assert!(disk.bytes().len() < 24 * BLOCK);
}

#[test]
fn a_sparse_file_reaches_the_largest_size() {
    let (disk, mut volume) = create(0);
    let number = put(&mut volume, "a", b"first").unwrap();
    assert_eq!(
        volume.write(number, MAX_SIZE, b"x"),
        Err(Errno::EFBIG.into())
    );
    volume.write(number, MAX_SIZE - 4, b"last").unwrap();
    volume.finish().unwrap();
    let (mut volume, mut bytes) = (open(&disk).unwrap(), [1; 8]);
    assert_eq!(volume.read(number, MAX_SIZE - 6, &mut bytes), Ok(6));
    assert_eq!(&bytes[..6], b"\0\0last");
    let found = [1, 4096, MAX_SIZE].map(|at| volume.next_data(number, at).unwrap());
    assert_eq!(found, [Some(1), Some(MAX_SIZE - 4096), None]);
    volume.resize(number, 3).unwrap();
    assert_eq!(contents(&mut volume).unwrap()[&b"a"[..]], b"fir");
}
