//! Per-thread slots, with the plain system call as the oracle.

use std::ffi::CString;
use std::path::Path;
use std::{io, mem, thread};

use limen_sbpf::{Kind, Layout, Program, Slots, Vm};

use crate::support::{case, fails, library, with_only};

/// The bytes of the result, or an errno.
fn outcome(call: impl FnOnce(&mut libc::statfs) -> Result<(), i32>) -> Result<[u8; 120], i32> {
    // SAFETY: it is all integers, without padding.
    unsafe {
        let mut result = mem::transmute::<[u8; 120], libc::statfs>([0xff; 120]);
        call(&mut result).map(|()| mem::transmute(result))
    }
}

fn through(slots: &Slots, path: &str) -> Result<[u8; 120], i32> {
    outcome(|result| {
        slots
            .statfs(Path::new(path), result)
            .map_err(|error| error.errno())
    })
}

fn plain(path: &str) -> Result<[u8; 120], i32> {
    let path = CString::new(path).unwrap();
    outcome(|result| {
        // SAFETY: a C string and a buffer.
        match unsafe { libc::statfs(path.as_ptr(), result) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error().raw_os_error().unwrap()),
        }
    })
}

#[test]
fn slots_take_a_blessing() {
    let refused = Program::open(Vm::BuiltIn, Layout::Slots(1), &case("count_in_slots"), 0);
    fails(refused, Kind::Invalid, "blessed");
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_statfs_agrees_with_the_plain_call() {
    let library = library();
    let slots = with_only(true, || Slots::new(&library, 1)).unwrap();
    for path in ["/proc", "/sys", "", "/missing", "/dev/null/x"] {
        assert_eq!(through(&slots, path), plain(path), "{path}");
    }
    for len in (5..300).chain(4050..4100).chain([70_000]).rev() {
        let path = "/".repeat(len - 4) + "proc";
        assert_eq!(through(&slots, &path), plain(&path), "{len}");
    }
    // A thread may go back and forth between regions.
    let other = Slots::new(&library, 1).unwrap();
    for (slots, path) in [(&other, "/sys"), (&slots, "/proc"), (&other, "/proc")] {
        assert_eq!(through(slots, path), plain(path));
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_each_thread_has_its_own_until_it_ends() {
    let slots = Slots::new(&library(), 2).unwrap();
    let refused = Program::load(slots.region(), &case("past_the_region"), 0);
    fails(refused, Kind::BadProgram, "value_size=8192 off=8192");
    let count = Program::load(slots.region(), &case("count_in_slots"), 0).unwrap();
    let in_thread =
        |work: &(dyn Fn() + Sync)| thread::scope(|scope| scope.spawn(work).join().unwrap());

    assert_eq!(count.run(&mut []), Ok(1));
    for _ in 0..10 {
        in_thread(&|| {
            assert_eq!(count.run_in_kernel(&mut []), Ok(1));
            assert_eq!(count.run(&mut []), Ok(2));
            assert_eq!(through(&slots, "/sys"), plain("/sys"));
            in_thread(&|| drop(fails(count.run(&mut []), Kind::NoSlots, "2 threads")));
        });
    }
    assert_eq!(count.run_in_kernel(&mut []), Ok(2));
}
