//! The run's processes, by the pids that the program knows.

use super::View;

impl View {
    /// The pid that the program knows this process by.
    pub fn own_pid(&self) -> i32 {
        self.ids.shown(self.sandbox_pid)
    }

    /// The host's pid of the program's process `pid`, if that is one of the run's.
    pub fn sandbox_of(&self, pid: i32) -> Option<i32> {
        let real = Some(self.ids.real(pid)).filter(|&real| self.ids.shown(real) == pid)?;
        (real == self.sandbox_pid || self.ids.member(real).is_some()).then_some(real)
    }

    pub(super) fn processes(&self) -> Vec<i32> {
        let mut all: Vec<_> = self
            .ids
            .members()
            .into_iter()
            .map(|it| self.ids.shown(it.0))
            .collect();
        all.sort_unstable();
        all
    }
}
