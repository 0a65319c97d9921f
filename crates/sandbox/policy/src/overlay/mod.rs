//! `--overlay`: a copy-on-write view of a folder, kept in a store until it is applied.
//!
//! The real folder is the *lower* layer, and what the program has written is the *upper* one.
//! A third tree, the *base*, has an entry for each lower name that has been copied up, replaced
//! or removed. So a name is looked up in three steps:
//!
//! 1. If the upper layer has it, that is the file. A folder that both layers have is *merged*.
//! 2. If not, and the base has it, it has been removed.
//! 3. Otherwise it is the lower layer's.
//!
//! No name is special, and no extended attribute or device is needed. A folder is removed or
//! moved only once all its lower entries are in the base, so none has to be marked opaque.
//! A copy goes into the upper layer before its entry goes into the base, and leaves after it,
//! so that no crash makes a file seem removed.

mod apply;
mod changes;
mod copy;
mod copy_up;
mod layers;
mod stamp;
mod store;
mod xattrs;

pub use changes::{Change, Review};
pub use layers::{Layer, Overlay, Position, Side};
pub use store::{Layers, Store};

/// The path of a layer's top folder. All others are like `./a/b`.
pub const TOP: &[u8] = b".";

/// Adds names to a path within a layer. None of them may be `..`.
pub fn join(path: &[u8], names: &[u8]) -> Vec<u8> {
    let mut path = path.to_vec();
    for name in names.split(|&byte| byte == b'/') {
        if !matches!(name, b"" | b".") {
            path.push(b'/');
            path.extend(name);
        }
    }
    path
}

/// A path's folder and last name. The top is its own folder.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (TOP, TOP),
    }
}

/// Whether `path` is `folder` or lies below it.
pub fn is_within(path: &[u8], folder: &[u8]) -> bool {
    matches!(path.strip_prefix(folder), Some([] | [b'/', ..]))
}
