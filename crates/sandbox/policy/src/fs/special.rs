//! The mounts of processes, devices and terminals. A grant gives less of those than a Landlock rule
//! would, so no rule of a sandbox may cover one.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{fstat, major, minor};

const KINDS: [&[u8]; 3] = [b"proc", b"devtmpfs", b"devpts"];

/// Each one's device number and mount point, as mountinfo writes them.
pub struct SpecialMounts(Vec<[Vec<u8>; 2]>);

/// A path as mountinfo writes it, with a slash at its end.
fn spelled(path: &[u8]) -> Vec<u8> {
    let spell = |&byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![byte],
    };
    let path = path.strip_suffix(b"/").unwrap_or(path);
    path.iter().flat_map(spell).chain([b'/']).collect()
}

impl SpecialMounts {
    pub fn read() -> io::Result<Self> {
        let special = |line: &[u8]| {
            let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
            let kind = fields.iter().skip_while(|&&it| it != b"-").nth(1)?;
            let (device, point) = (fields.get(2)?, fields.get(4)?);
            // A container's /dev is an ordinary tmpfs.
            (KINDS.contains(kind) || *point == b"/dev")
                .then(|| [device.to_vec(), [*point, b"/"].concat()])
        };
        let text = std::fs::read("/proc/self/mountinfo")?;
        Ok(Self(
            text.split(|&byte| byte == b'\n')
                .filter_map(special)
                .collect(),
        ))
    }

    /// Whether a folder is on one or above one, or may be.
    pub fn are_within(&self, folder: &OwnedFd) -> bool {
        let path = std::fs::read_link(format!("/proc/self/fd/{}", folder.as_raw_fd()));
        let (Ok(path), Ok(status)) = (path, fstat(folder)) else {
            return true;
        };
        let path = spelled(path.as_os_str().as_bytes());
        let own = format!("{}:{}", major(status.st_dev), minor(status.st_dev));
        (self.0.iter()).any(|[device, point]| device == own.as_bytes() || point.starts_with(&path))
    }
}
