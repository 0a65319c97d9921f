//! The lists of mounts. They have those that the program's files are on, and say nothing of
//! where a mount comes from.

use super::View;
use crate::fs::file::Access;
use crate::fs::tree::ROOT;

/// Undoes the kernel's octal escapes of white space and backslashes.
fn unescape(name: &str) -> String {
    [
        ("\\040", " "),
        ("\\011", "\t"),
        ("\\012", "\n"),
        ("\\134", "\\"),
    ]
    .iter()
    .fold(name.into(), |name, (escape, text)| {
        name.replace(escape, text)
    })
}

impl View {
    /// Whether a mount point is in a grant or on the way to one. It touches no file system.
    fn shows_mount(&self, point: &str) -> bool {
        let (tree, mut at) = (&self.policy.tree, ROOT);
        for name in point.split('/').filter(|name| !name.is_empty()) {
            let folder = &tree.node(at).file;
            match tree.child(at, unescape(name).as_bytes()) {
                Some(child) => at = child,
                None => return folder.access >= Access::Read && tree.hidden_by(folder).is_none(),
            }
        }
        let file = &tree.node(at).file;
        file.is_visible() && tree.hidden_by(file).is_none()
    }

    /// A line of `mountinfo` for the host's one, if the mount is shown.
    pub(super) fn mount_info(&self, line: &str) -> Option<String> {
        let (mount, file_system) = line.split_once(" - ")?;
        let [id, parent, device, _root, point, options, ..] =
            mount.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (kind, mode) = (file_system.split(' ').next()?, options.get(..2)?);
        self.shows_mount(point)
            .then(|| format!("{id} {parent} {device} / {point} {options} - {kind} {kind} {mode}"))
    }

    /// Likewise a line of `mounts`.
    pub(super) fn mount(&self, line: &str) -> Option<String> {
        const GENERAL: [&str; 8] = [
            "ro",
            "rw",
            "nosuid",
            "nodev",
            "noexec",
            "noatime",
            "nodiratime",
            "relatime",
        ];
        let [_source, point, kind, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        // A file system's own options can name folders, servers and users.
        let options: Vec<_> = options
            .split(',')
            .filter(|it| GENERAL.contains(it))
            .collect();
        self.shows_mount(point)
            .then(|| format!("{kind} {point} {kind} {} 0 0", options.join(",")))
    }
}
