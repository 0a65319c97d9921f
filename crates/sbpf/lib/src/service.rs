//! The predictor as a service: models that unrelated processes open by name.

use std::path::Path;

use crate::bpffs::Name;
use crate::fork::Fd;
use crate::predictor::{LABEL, LAYOUT};
use crate::region::Shape;
use crate::{Access, Error, Kind, Predictor, Result, Vm, sys};

/// Opens the map of a model. The programs rely on its size, so nothing else may pass.
fn open_map(name: &Name, access: Access) -> Result<Fd> {
    let (fd, shape) = (name.get(access)?, Shape::of(LAYOUT)?);
    let is_model = sys::is_array(fd.get()?, LABEL, shape.value_size, shape.entries)
        .map_err(|error| Error::os(format!("cannot examine {:?}", name.path), &error))?;
    if !is_model {
        let message = format!("{:?} is not a model of this library's version", name.path);
        return Err(Error::new(Kind::Damaged, message));
    }
    Ok(fd)
}

/// A name with a slash is a path on a BPF file system. Any other is a file in
/// [`MODEL_FOLDER`](crate::MODEL_FOLDER), which is mounted when root first publishes there.
impl Predictor {
    /// Gives the model a name, with exactly the permissions `mode`. It then lasts until it is
    /// unlinked or the machine stops. If the name is taken, this fails with `EEXIST`.
    pub fn publish(&self, name: impl AsRef<Path>, mode: u32) -> Result<()> {
        let region = self.region();
        // The new file would be ours, and so would the permission to write.
        region.check_writable()?;
        if region.is_blessed() {
            let message = "a blessed model belongs to one process, and cannot have a name";
            return Err(Error::new(Kind::Invalid, message));
        }
        Name::new(name.as_ref())?.pin(region.raw_map()?, mode)
    }

    /// Opens the model that has this name. Its file's permissions decide, and no capability
    /// is needed.
    pub fn open(name: impl AsRef<Path>, access: Access) -> Result<Self> {
        let name = Name::new(name.as_ref())?;
        Self::on_map(open_map(&name, access)?, access).map_err(|error| match error.kind() {
            // Any writer can do that with BPF_MAP_FREEZE, and nothing undoes it.
            Kind::Os(libc::EPERM) => {
                let advice = "save it, remove it, and create it again from that file";
                Error::new(
                    error.kind(),
                    format!("the model {:?} is frozen: {advice}", name.path),
                )
            }
            _ => error,
        })
    }

    /// Opens the model for reading and writing. If there is none, this publishes a new one, which
    /// takes `CAP_BPF`. Processes that race all get the same model.
    pub fn open_or_create(name: impl AsRef<Path>, mode: u32) -> Result<Self> {
        match Self::open(&name, Access::ReadWrite) {
            Err(error) if error.kind() == Kind::Os(libc::ENOENT) => {}
            other => return other,
        }
        let model = Self::new(Vm::BuiltIn).map_err(|error| {
            let message = format!("there is no model {:?} yet: {error}", name.as_ref());
            Error::new(error.kind(), message)
        })?;
        match model.publish(&name, mode) {
            Err(error) if error.kind() == Kind::Os(libc::EEXIST) => {
                Self::open(name, Access::ReadWrite)
            }
            other => other.map(|()| model),
        }
    }

    /// Removes a model's name. Those who have the model open keep it.
    pub fn unlink(name: impl AsRef<Path>) -> Result<()> {
        let name = Name::new(name.as_ref())?;
        // As with any file, it is the folder's permissions that decide.
        match open_map(&name, Access::Read) {
            Err(error) if error.kind() == Kind::Damaged => Err(error),
            _ => name.unlink(),
        }
    }
}
