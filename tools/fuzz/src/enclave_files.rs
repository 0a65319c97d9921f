//! An enclave's files: an encrypted folder's volume and catalog, and the list of what is signed.

use std::cell::RefCell;
use std::sync::LazyLock;

use limen_protocol::view::Entry;
use limen_sgx::View;
use limen_volume::{BLOCK, Catalog, Errno, Host, Kind, Options, OwnerKey, ROOT, Result, Volume};

use crate::input::Input;

const KEY: OwnerKey = OwnerKey([7; 32]);
const OPTIONS: Options = Options {
    cache: 8,
    is_writable: true,
};
const FILES: [(&[u8], usize); 3] = [(b"empty", 0), (b"small", 100), (b"large", 3 * BLOCK + 1)];

struct Memory<'a>(&'a RefCell<Vec<u8>>);

fn size(number: u64) -> usize {
    number.try_into().unwrap()
}

impl Host for Memory<'_> {
    fn read(&mut self, offset: u64, to: &mut [u8]) -> Result<usize, Errno> {
        let bytes = self.0.borrow();
        let rest = bytes.get(size(offset)..).unwrap_or_default();
        let count = rest.len().min(to.len());
        to[..count].copy_from_slice(&rest[..count]);
        Ok(count)
    }

    fn write(&mut self, offset: u64, from: &[u8]) -> Result<(), Errno> {
        self.0.borrow_mut()[size(offset)..][..from.len()].copy_from_slice(from);
        Ok(())
    }

    fn size(&mut self) -> Result<u64, Errno> {
        Ok(self.0.borrow().len() as u64)
    }

    fn grow(&mut self, offset: u64, len: u64) -> Result<(), Errno> {
        self.shrink(offset + len)
    }

    fn shrink(&mut self, len: u64) -> Result<(), Errno> {
        self.0.borrow_mut().resize(size(len), 0);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Errno> {
        Ok(())
    }

    fn random(&mut self) -> [u8; 32] {
        [1; 32]
    }

    fn now(&mut self) -> i64 {
        0
    }
}

/// A volume that holds [`FILES`], a folder and links, and its catalog.
static SAMPLE: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    let bytes = RefCell::default();
    let mut volume = Volume::create(Memory(&bytes), &KEY, OPTIONS).unwrap();
    let folder = volume.make(ROOT, b"folder", Kind::Folder, 0o755).unwrap();
    volume.symlink(folder, b"link", b"../small").unwrap();
    for (name, len) in FILES {
        let number = volume.make(ROOT, name, Kind::File, 0o644).unwrap();
        volume.write(number, 0, &vec![name[0]; len]).unwrap();
        volume.link(number, folder, name).unwrap();
    }
    volume.finish().unwrap();
    [bytes.take(), volume.catalog().snapshot()]
});

fn read_back(bytes: Vec<u8>) -> Result<()> {
    let bytes = RefCell::new(bytes);
    let mut volume = Volume::open(Memory(&bytes), &KEY, OPTIONS)?;
    assert!(volume.catalog().snapshot() == SAMPLE[1]);
    for (name, len) in FILES {
        let (number, mut found) = (
            volume.catalog().lookup(ROOT, name).unwrap(),
            vec![0; len + 1],
        );
        assert_eq!(volume.read(number, 0, &mut found)?, len);
        assert!(found[..len].iter().all(|&byte| byte == name[0]));
    }
    Ok(())
}

/// The input is a list of changes to a volume. It must then give an error, or all that it held.
pub fn volume(input: &[u8]) -> bool {
    let (mut input, mut bytes) = (Input(input), SAMPLE[0].clone());
    while !input.is_empty() && bytes.len() >= BLOCK {
        let [kind, value, first, second] = input.take();
        let [from, to] = [first, second].map(|it| usize::from(it) % (bytes.len() / BLOCK) * BLOCK);
        let within = usize::from(u16::from_le_bytes(input.take())) % BLOCK;
        match kind % 4 {
            0 => bytes[to + within] ^= value,
            1 => bytes.truncate(to + within),
            2 => bytes.resize(bytes.len().max(to + 2 * within), value),
            // To put one superblock in the other's place can be to roll back.
            _ if to < 2 * BLOCK && from < 2 * BLOCK => {}
            _ => bytes.copy_within(from..from + BLOCK, to),
        }
    }
    read_back(bytes).is_ok()
}

pub fn volume_seeds() -> Vec<Vec<u8>> {
    vec![vec![0; 6], vec![2, 0, 0, 5, 0, 8, 3, 0, 4, 4, 0, 0]]
}

/// Whoever has a key can write any catalog. One that is accepted must be a tree with plain names.
pub fn catalog(log: &[u8]) -> bool {
    let Ok(catalog) = Catalog::parse(log) else {
        return false;
    };
    let (mut folders, mut seen) = (vec![ROOT], 0);
    while let Some(folder) = folders.pop() {
        for (name, number) in catalog.entries(folder).unwrap() {
            seen += 1;
            assert!(
                seen < log.len() && !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/')
            );
            if catalog.attributes(number).unwrap().kind == Kind::Folder {
                assert_eq!(catalog.parent(number), Ok(folder));
                folders.push(number);
            }
        }
    }
    let snapshot = catalog.snapshot();
    assert!(Catalog::parse(&snapshot).unwrap().snapshot() == snapshot);
    true
}

pub fn catalog_seeds() -> Vec<Vec<u8>> {
    vec![SAMPLE[1].clone()]
}

fn parse_list(bytes: &[u8]) -> Option<View> {
    View::parse(
        bytes
            .split(|byte| b"\r\n".contains(byte))
            .filter(|it| !it.is_empty()),
    )
}

/// A `.pins` file's lines: they read back the same, and so do the records that the enclave gets.
pub fn pins(bytes: &[u8]) -> bool {
    let encoded = |entry: &Entry<Vec<u8>>| {
        let mut record = Vec::new();
        entry.encode(b"/path", |part| record.extend_from_slice(part));
        record
    };
    let Some(view) = parse_list(bytes) else {
        return false;
    };
    assert_eq!(parse_list(&view.list()).as_ref(), Some(&view));
    for record in view.entries.values().map(encoded) {
        let ((path, entry), mut again) = (Entry::decode(&record).unwrap(), Vec::new());
        entry.encode(path, |part| again.extend_from_slice(part));
        assert_eq!(again, record);
    }
    true
}

pub fn pins_seeds() -> Vec<Vec<u8>> {
    let file = format!("{},12,315619200,x  /usr/bin/a b\n", "5a".repeat(32));
    let rest = "link,757372  /bin\nparent  /usr\nfolder  /usr/bin\nro  /a\nrw  /b\nencrypted  /c\ndirectory  /\n";
    vec![(file + rest).into()]
}
