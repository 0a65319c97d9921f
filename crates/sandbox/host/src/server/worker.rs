//! A worker thread's loop: it makes the calls that can wait.

use rustix::io::Errno;

use crate::calls::Call;
use crate::delegate::Process;
use crate::delegate::workers::INTERRUPT;
use crate::fault::{Fault, fail};
use crate::sys;

pub fn work(process: &Process) {
    sys::mask_signals(libc::SIG_UNBLOCK, 1 << (INTERRUPT - 1));
    let thread = rustix::thread::gettid().as_raw_nonzero().get();
    while let Some(job) = process.workers.next() {
        let (queue, slot) = (&process.queues[job.queue], job.request.slot);
        let mut call = Call::new(process, job.request, job.handle);
        call.on_worker = true;
        let outcome = loop {
            let goes_on = queue.assign(slot, thread) && !process.is_ending();
            if !goes_on && call.is_cancellable() {
                break fail(Errno::INTR);
            }
            match call.dispatch() {
                // The signal may have been meant for an earlier call.
                Err(Fault::Errno(Errno::INTR)) if call.is_cancellable() => {}
                outcome => break outcome,
            }
        };
        // All of this comes before the reply, upon which the slot and a worker are needed again.
        drop(call);
        process.workers.finish(queue, slot);
        process.handles.end_loans(slot);
        match queue.reply(slot, outcome) {
            Ok(()) => process.wake_libos(),
            Err(fault) => process.fail_with(fault),
        }
    }
}
