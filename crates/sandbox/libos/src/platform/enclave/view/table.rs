//! The signed entries, by path, with those that every signed enclave has.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Bound;

use limen_protocol::enclave::Term;
use limen_protocol::view::{Contents, Entry};
use limen_volume::ROOT;

use super::encrypted::Folder;
use super::terms;
use crate::lock::Booted;

/// The host is asked about these, but the library OS supplies their contents.
pub const ATTESTATION: &[u8] = b"/dev/attestation";

/// Unless the manifest says otherwise, an encrypted folder that ends with the run.
pub const TMP: &[u8] = b"/tmp";

/// The minor numbers of the devices that are served inside.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Null = 3,
    Zero = 5,
    Full = 7,
    Random = 8,
    Urandom = 9,
}

/// What a path leads to.
#[derive(Clone, Copy)]
pub enum Node {
    /// A folder that has only its signed entries.
    Folder,
    Pinned(Contents),
    Link(&'static [u8]),
    /// /proc/self/exe.
    Program,
    Device(Device),
    /// Whatever the host says, if anything.
    Host {
        is_writable: bool,
    },
    /// An inode of an encrypted folder.
    Encrypted(&'static Folder, u64),
}

/// Each node with its inode number. The root's path is empty.
static TABLE: Booted<BTreeMap<&'static [u8], (Node, u64)>> = Booted::new();

/// The encrypted folders. The first is the temporary one, which need not have a path.
static FOLDERS: Booted<Vec<&'static Folder>> = Booted::new();

/// The folder above a path. The root is above itself.
pub fn parent(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)]
}

pub fn init() {
    let decode = |record| Entry::decode(record).expect("has a malformed term");
    let mut entries: BTreeMap<_, _> = terms::find(Term::Entry).map(decode).collect();
    if let Some(root) = entries.remove(&b"/"[..]) {
        entries.insert(b"", root);
    }
    for path in ["", "/dev", "/proc", "/proc/self", "/tmp"] {
        entries.entry(path.as_bytes()).or_insert(Entry::Parent);
    }
    let mut nodes = BTreeMap::new();
    let mut folders = alloc::vec![&*Box::leak(Box::new(Folder::temporary(TMP)))];
    // A path sorts after the folder above it.
    for (path, entry) in entries {
        let node = match (entry, nodes.get(parent(path))) {
            (Entry::Parent, _) if path == TMP => Node::Encrypted(folders[0], ROOT),
            (Entry::Parent, Some(&above @ Node::Host { .. })) => above,
            (Entry::Parent | Entry::Folder, _) => Node::Folder,
            (Entry::File(contents), _) => Node::Pinned(contents),
            (Entry::Link(target), _) => Node::Link(target),
            (Entry::ReadOnly, _) => Node::Host { is_writable: false },
            (Entry::ReadWrite, _) => Node::Host { is_writable: true },
            (Entry::Encrypted, _) => {
                let folder = Box::leak(Box::new(Folder::new(path)));
                folders.push(folder);
                Node::Encrypted(folder, ROOT)
            }
        };
        nodes.insert(path, node);
    }
    nodes.extend([
        (&b"/dev/null"[..], Node::Device(Device::Null)),
        (b"/dev/zero", Node::Device(Device::Zero)),
        (b"/dev/full", Node::Device(Device::Full)),
        (b"/dev/random", Node::Device(Device::Random)),
        (b"/dev/urandom", Node::Device(Device::Urandom)),
        (b"/proc/self/exe", Node::Program),
        (ATTESTATION, Node::Host { is_writable: true }),
    ]);
    FOLDERS.set(folders);
    let numbered = nodes.into_iter().zip(1..);
    TABLE.set(
        numbered
            .map(|((path, node), number)| (path, (node, number)))
            .collect(),
    );
}

pub fn get(path: &[u8]) -> Option<Node> {
    TABLE.get(path).map(|it| it.0)
}

pub fn number(path: &[u8]) -> u64 {
    TABLE.get(path).map_or(0, |it| it.1)
}

/// A path's own node, or that of the nearest folder above it that has one.
pub fn covering(mut path: &[u8]) -> Node {
    loop {
        match get(path) {
            Some(node) => return node,
            None => path = parent(path),
        }
    }
}

/// The name, the node and the number of each entry in a folder.
pub fn children(folder: &[u8]) -> Vec<(&'static [u8], Node, u64)> {
    let prefix = [folder, b"/"].concat();
    let below = TABLE.range::<[u8], _>((Bound::Included(&prefix[..]), Bound::Unbounded));
    let below = below.map_while(|(path, it)| Some((path.strip_prefix(&prefix[..])?, it.0, it.1)));
    below.filter(|it| !it.0.contains(&b'/')).collect()
}

/// The encrypted folders.
pub fn folders() -> impl Iterator<Item = &'static Folder> {
    (0..).map_while(|index| FOLDERS.get(index).copied())
}

/// The one that ends with the run.
pub fn temporary() -> &'static Folder {
    FOLDERS[0]
}
