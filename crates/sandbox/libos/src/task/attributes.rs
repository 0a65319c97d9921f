//! What a new thread inherits from the one that makes it.

use limen_protocol::scheduling::Scheduling;

/// Linux's default, in nanoseconds.
const TIMER_SLACK: usize = 50_000;

#[derive(Clone)]
pub struct Attributes {
    /// Set while the process's threads differ in it. Otherwise the host has it.
    pub scheduling: Option<alloc::rc::Rc<Scheduling>>,
    pub timer_slack: usize,
    default_timer_slack: usize,
}

impl Default for Attributes {
    fn default() -> Self {
        Self {
            scheduling: None,
            timer_slack: TIMER_SLACK,
            default_timer_slack: TIMER_SLACK,
        }
    }
}

impl Attributes {
    /// For a new thread or process.
    pub fn inherited(&self) -> Self {
        Self {
            default_timer_slack: self.timer_slack,
            ..self.clone()
        }
    }

    pub fn set_timer_slack(&mut self, slack: usize) {
        self.timer_slack = match slack {
            0 => self.default_timer_slack,
            _ => slack,
        };
    }
}
