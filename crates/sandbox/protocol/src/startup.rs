//! What a sandbox that makes direct calls starts with: its own descriptors, and a map of the paths
//! that it can look up by itself. The launcher writes these records before the sandbox exists.

use crate::bytes::Bytes;
use crate::reply::{Description, Reply};
use crate::{join, size, split};

/// What the library OS may do with the names in a folder that have no node of their own, or
/// with a node that is no folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node<'a> {
    /// Nothing is known of it: the delegate serves every path to it or through it.
    Opaque,
    /// A folder whose other names the delegate serves.
    Way,
    /// A folder that has the same names on the host. Landlock decides which may be opened.
    Host,
    /// A folder whose other names are all granted, and this descriptor of it.
    Anchor(i32),
    /// As `Anchor`, for a private folder that hides one of the host's.
    Private(i32),
    /// A regular file that has the same path on the host.
    File,
    /// As `File`, for /dev/null and its kin.
    Device,
    /// A symbolic link, and its text.
    Link(&'a [u8]),
    /// The top of an overlay.
    Overlay(Layers),
}

/// The descriptors of an overlay's trees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layers {
    /// What the program has written.
    pub upper: i32,
    /// The real names that it has copied, replaced or removed.
    pub base: i32,
    /// The real folder.
    pub lower: i32,
}

/// One fact for the start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    /// The program's descriptor `number` is the sandbox's `fd`.
    #[allow(missing_docs, reason = "the text covers them")]
    Descriptor {
        number: u32,
        fd: i32,
        is_terminal: bool,
        description: Description,
    },
    /// The next node of the map, with its name in the node at index `parent`. The first is `/`.
    #[allow(missing_docs, reason = "the text covers them")]
    Node {
        parent: usize,
        name: &'a [u8],
        node: Node<'a>,
    },
    /// The working directory is at this path, which has no link in it.
    WorkingDirectory(&'a [u8]),
    /// A folder that Landlock lets the sandbox open by `..` is the one that the program should see,
    /// unless the way there touches a folder that is `Moved`.
    GoesUp,
    /// A private folder, which the program sees elsewhere than the kernel does.
    #[allow(missing_docs, reason = "the text covers it")]
    Moved { inode: u64 },
}

/// A record starts with a tag, the lengths of its two texts, and six words.
type Header = [[u8; 8]; 8];

impl<'a> Record<'a> {
    /// Writes it at the start of `to` and gives its size, unless there is no room for it and for
    /// the zeroes that end the list.
    pub fn write(self, to: Bytes<'_>) -> Option<usize> {
        let word = |fd: i32| u64::from(fd.unsigned_abs());
        let (tag, words, first, second): (u64, _, &[u8], &[u8]) = match self {
            Self::Descriptor {
                number,
                fd,
                is_terminal,
                description,
            } => {
                let ([a, b, c, d], head) =
                    (description.encode().1, join(number, is_terminal.into()));
                (1, [head, word(fd), a, b, c, d], b"", b"")
            }
            Self::Node { parent, name, node } => {
                let (kind, fd, text): (u64, _, &[u8]) = match node {
                    Node::Opaque => (0, 0, b""),
                    Node::Way => (1, 0, b""),
                    Node::Host => (2, 0, b""),
                    Node::Anchor(fd) => (3, fd, b""),
                    Node::Private(fd) => (4, fd, b""),
                    Node::File => (5, 0, b""),
                    Node::Device => (7, 0, b""),
                    Node::Link(text) => (6, 0, text),
                    Node::Overlay(layers) => (8, layers.upper, b""),
                };
                let [base, lower] = match node {
                    Node::Overlay(layers) => [layers.base, layers.lower].map(word),
                    _ => [0; 2],
                };
                (
                    2,
                    [parent as u64, word(fd), kind, base, lower, 0],
                    name,
                    text,
                )
            }
            Self::WorkingDirectory(path) => (3, [0; 6], path, b""),
            Self::Moved { inode } => (5, [inode, 0, 0, 0, 0, 0], b"", b""),
            Self::GoesUp => (4, [0; 6], b"", b""),
        };
        let len = size_of::<Header>() + first.len() + second.len();
        if len + size_of::<Header>() > to.len() {
            return None;
        }
        let lens = join(first.len().try_into().ok()?, second.len().try_into().ok()?);
        to.write(0, [tag, lens].map(u64::to_le_bytes).as_flattened());
        to.write(16, words.map(u64::to_le_bytes).as_flattened());
        to.write(size_of::<Header>(), first);
        to.write(size_of::<Header>() + first.len(), second);
        Some(len)
    }

    /// Takes the next one off a private copy of the list.
    pub fn read(bytes: &mut &'a [u8]) -> Option<Self> {
        let mut header = Header::default();
        let (start, rest) = bytes.split_at_checked(size_of::<Header>())?;
        header.as_flattened_mut().copy_from_slice(start);
        let [tag, lens, head, fd, extra @ ..] = header.map(u64::from_le_bytes);
        let (first, rest) = rest.split_at_checked(split(lens).0 as usize)?;
        let (second, rest) = rest.split_at_checked(split(lens).1 as usize)?;
        let fd = i32::try_from(fd).ok()?;
        *bytes = rest;
        Some(match tag {
            1 => Self::Descriptor {
                number: split(head).0,
                fd,
                is_terminal: split(head).1 != 0,
                description: Description::decode(0, extra).ok()?,
            },
            2 => Self::Node {
                parent: size(head),
                name: first,
                node: match extra[0] {
                    1 => Node::Way,
                    2 => Node::Host,
                    3 => Node::Anchor(fd),
                    4 => Node::Private(fd),
                    5 => Node::File,
                    6 => Node::Link(second),
                    7 => Node::Device,
                    8 => Node::Overlay(Layers {
                        upper: fd,
                        base: extra[1].try_into().ok()?,
                        lower: extra[2].try_into().ok()?,
                    }),
                    _ => Node::Opaque,
                },
            },
            3 => Self::WorkingDirectory(first),
            4 => Self::GoesUp,
            5 => Self::Moved { inode: head },
            _ => return None,
        })
    }
}
