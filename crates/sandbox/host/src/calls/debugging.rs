//! Another process's memory, and the news that a process has left a core file.

use limen_policy::registry::Table;
use limen_protocol::layout::BUFFER;
use limen_protocol::procfs::{Part, gather};
use limen_protocol::request;
use rustix::io::{Errno, pread, pwrite};

use super::Call;
use crate::fault::{Result, fail};
use crate::keeper::Inspected;

/// How far from `address` these lines of `maps` allow an access without a gap. The file `mem`
/// would force its way further, even into the read-only table that the seccomp filter relies on.
fn reach(maps: &str, address: usize, writes: bool) -> usize {
    let (column, letter) = if writes { (1, b'w') } else { (0, b'r') };
    let allowed = |line: &str| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        (rest.as_bytes().get(column) == Some(&letter)).then_some(start?..end?)
    };
    let extend =
        |at, range: std::ops::Range<usize>| if range.contains(&at) { range.end } else { at };
    maps.lines().filter_map(allowed).fold(address, extend) - address
}

impl Call<'_> {
    /// Fails as Linux does for one who may not attach a debugger.
    fn need_debuggable(&self, pid: i32) -> Result<()> {
        let ((mut sandbox, card), mut flags) = (self.card(pid)?, Vec::new());
        Self::need_same_user(&mut sandbox, card).map_err(|_| Errno::PERM)?;
        gather(&mut sandbox, card, Part::Flags, &mut flags).ok_or(Errno::SRCH)?;
        if flags.first() != Some(&1) {
            return fail(Errno::PERM);
        }
        Ok(())
    }

    pub(super) fn copy_memory(&self, args: request::CopyMemory) -> Result<usize> {
        self.need_debuggable(args.pid)?;
        let memory = self.inspect(args.pid, Inspected::Debugged, 0)?.0;
        let mut maps = Vec::new();
        let mut file = std::fs::File::from(self.inspect(args.pid, Inspected::Maps, 0)?.0);
        std::io::Read::read_to_end(&mut file, &mut maps).map_err(|_| Errno::SRCH)?;
        let reach = reach(&String::from_utf8_lossy(&maps), args.address, args.writes);
        let (mut bytes, at) = (
            self.copy(0, args.len.min(BUFFER).min(reach)),
            args.address as u64,
        );
        if args.writes {
            return Ok(pwrite(memory, &bytes, at).unwrap_or(0));
        }
        let len = pread(memory, &mut bytes[..], at).unwrap_or(0);
        Ok(self.give(&bytes, len))
    }

    pub(super) fn core_file(&self, args: request::CoreFile) -> Result<usize> {
        if args.pid == 0 {
            Table::Cores.put(&self.view().own_pid().to_ne_bytes(), &[1], None)?;
            return Ok(1);
        }
        let key = args.pid.to_ne_bytes();
        let has_dumped = Table::Cores.get(&key).is_some_and(|it| it.0 == [1]);
        if has_dumped && args.is_gone {
            Table::Cores.put(&key, &[0], None)?;
        }
        Ok(has_dumped.into())
    }
}

#[cfg(test)]
mod tests {
    use super::reach;

    #[test]
    fn an_access_ends_at_a_gap_or_where_it_is_not_allowed() {
        let maps = "1000-2000 rw-p 0\n2000-3000 r--p 0\n4000-5000 rw-p 0\n";
        assert_eq!(reach(maps, 0x1800, true), 0x800);
        assert_eq!(reach(maps, 0x1800, false), 0x1800);
        assert_eq!(reach(maps, 0x3000, false), 0);
    }
}
