//! Clients that keep a server busy while a test does something to it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use limen_test::running::eventually;

pub const CLIENTS: usize = 4;

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    steps: [AtomicUsize; CLIENTS],
}

/// Dropping it stops the clients.
pub struct Load {
    shared: Arc<Shared>,
    clients: Vec<JoinHandle<()>>,
}

impl Load {
    /// `client` makes each client from its number. That is called with 0, 1, 2 and so on.
    pub fn start<C: FnMut(usize) + Send + 'static>(client: impl Fn(usize) -> C) -> Self {
        let shared = Arc::<Shared>::default();
        let spawn = |index| {
            let (shared, mut step) = (Arc::clone(&shared), client(index));
            thread::spawn(move || {
                while !shared.stop.load(SeqCst) {
                    step(shared.steps[index].load(SeqCst));
                    shared.steps[index].fetch_add(1, SeqCst);
                    // So that a slow test does not end up with a vast log to check.
                    thread::sleep(Duration::from_micros(200));
                }
            })
        };
        let clients = (0..CLIENTS).map(spawn).collect();
        Self { shared, clients }
    }

    /// How many steps each client has completed.
    pub fn steps(&self) -> [usize; CLIENTS] {
        self.shared.steps.each_ref().map(|steps| steps.load(SeqCst))
    }

    /// Waits until each has completed that many more.
    #[track_caller]
    pub fn advance(&self, more: usize) {
        let goals = self.steps().map(|steps| steps + more);
        let reached = eventually(|| {
            assert!(
                !self.clients.iter().any(JoinHandle::is_finished),
                "a client failed"
            );
            let mut pairs = self.steps().into_iter().zip(goals);
            pairs.all(|(steps, goal)| steps >= goal).then_some(())
        });
        reached.expect("the server has stalled");
    }

    #[track_caller]
    pub fn finish(mut self) -> [usize; CLIENTS] {
        self.shared.stop.store(true, SeqCst);
        for client in self.clients.drain(..) {
            assert!(client.join().is_ok(), "a client failed");
        }
        self.steps()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
    }
}
