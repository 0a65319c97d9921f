//! The SGX back ends, outside the sandbox. `docs/design/enclave.md` describes them.
//!
//! [`Terms`] and the image make a [`Layout`], which is measured and signed. Loading it is one
//! series of requests, to the kernel's driver or to an emulated one. Either gives a descriptor
//! that the runner, in the sandbox, maps and enters.

mod device;
mod emulated;
mod expected;
mod folder;
mod key_file;
mod layout;
mod list;
mod load;
mod owner;
mod pins;
mod scripts;
mod secrets;
mod service;
mod signature;
mod signed;
mod terms;
mod view;

pub use device::{DEVICE, open_device};
pub use expected::{require_measurement, require_signer};
pub use folder::{decrypt, encrypt, prepare_folder};
pub use key_file::read_key;
pub use layout::Layout;
pub use limen_protocol::plan::InjectedFault;
pub use load::{Cpu, Options, load};
pub use owner::{Claimant, split_answer};
pub use service::{PATIENCE, read_message, write_message};
pub use signature::{Key, mrsigner, sign};
pub use signed::{Signed, sign_manifest};
pub use terms::Terms;
pub use view::{Entry, View};

/// The library OS as an enclave: the same bytes run on SGX and under the emulator.
pub static IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/image"));
/// The sandbox process around it, a static executable.
static RUNNER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/runner"));

/// A SHA-256 hash.
pub type Hash = [u8; 32];

/// Two lower-case digits for each byte.
pub fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .fold(String::new(), |text, byte| text + &format!("{byte:02x}"))
}
