//! The prediction service. `<limen/sbpf/predictor.h>` has the model and its rules.

use std::path::Path;
use std::sync::Arc;

use crate::fork::Fd;
use crate::region::Shape;
use crate::vm::Loaded;
use crate::{Access, Code, Error, Kind, Layout, Program, Region, Result, Vm, model_file};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/predictor.bpf.o"));

/// The name of a model's map. It has the version of [`model_file`], for the same reasons.
pub(crate) const LABEL: &str = "sbpf_model_1";
pub(crate) const LAYOUT: Layout = Layout::Bytes(model_file::MODEL_SIZE);

/// `struct query` of the programs.
const QUERY_SIZE: usize = 8 + 8 * Predictor::MAX_FEATURES;

#[repr(align(8))]
struct Query([u8; QUERY_SIZE]);

impl Query {
    #[inline]
    fn new(features: &[u64], yes: bool) -> Result<Self> {
        let count = match u8::try_from(features.len()) {
            Ok(count) if (1..=Predictor::MAX_FEATURES).contains(&features.len()) => count,
            _ => return Err(bad_count(features.len())),
        };
        let mut query = [0; QUERY_SIZE];
        let header = u64::from(count) | (u64::from(yes) << 32);
        query[..8].copy_from_slice(&header.to_le_bytes());
        for (place, feature) in query[8..].chunks_exact_mut(8).zip(features) {
            place.copy_from_slice(&feature.to_le_bytes());
        }
        Ok(Self(query))
    }
}

#[cold]
fn bad_count(count: usize) -> Error {
    let most = Predictor::MAX_FEATURES;
    let message = format!("a prediction takes 1 to {most} features, not {count}");
    Error::new(Kind::Invalid, message)
}

/// A hashed perceptron in a region. Threads and kernel programs may all use it at once, and so
/// may other processes once it has [a name](Self::publish).
///
/// A feature is any number, and its place in the list matters.
pub struct Predictor {
    predict: Program,
    update: Program,
    reset: Program,
}

impl Predictor {
    /// The most features in one call.
    pub const MAX_FEATURES: usize = 16;

    /// Makes a model that knows nothing.
    pub fn new(vm: Vm) -> Result<Self> {
        let Vm::Blessed(_) = vm else {
            return Self::on_map(Shape::of(LAYOUT)?.create(LABEL)?, Access::ReadWrite);
        };
        let code = |name| Code::from_elf(OBJECT, name);
        let predict = Program::open(vm, LAYOUT, &code("predict")?, QUERY_SIZE)?;
        Ok(Self {
            update: Program::load(predict.region(), &code("update")?, QUERY_SIZE)?,
            reset: Program::load(predict.region(), &code("reset")?, QUERY_SIZE)?,
            predict,
        })
    }

    /// The model in `map`, which has the shape of [`LAYOUT`], in the built-in VM.
    pub(crate) fn on_map(map: Fd, access: Access) -> Result<Self> {
        let region = Region::new(map, None, Shape::of(LAYOUT)?, access, Loaded::built_in())?;
        let region = Arc::new(region);
        let own = |name| {
            let code = Code::from_elf(OBJECT, name)?;
            // SAFETY: the programs are constants of this library, which the verifier accepts for
            // these two sizes whenever a model is made.
            unsafe { Program::own(&region, &code, QUERY_SIZE) }
        };
        Ok(Self {
            predict: own("predict")?,
            update: own("update")?,
            reset: own("reset")?,
        })
    }

    /// The region, a `struct sbpf_model`, to load kernel programs against.
    pub fn region(&self) -> &Arc<Region> {
        self.predict.region()
    }

    /// Returns a score: yes from 0 up, and the further from 0, the surer.
    #[inline]
    pub fn predict(&self, features: &[u64]) -> Result<i64> {
        let mut query = Query::new(features, false)?;
        let score = if self.region().is_writable() {
            self.predict.run(&mut query.0)?
        } else {
            self.predict.run_on_copy(&mut query.0)?
        };
        Ok(i64::from_ne_bytes(score.to_ne_bytes()))
    }

    /// Learns that the right answer was `yes`. Returns false if it was sure of that already.
    #[inline]
    pub fn update(&self, features: &[u64], yes: bool) -> Result<bool> {
        Ok(self.update.run(&mut Query::new(features, yes)?.0)? != 0)
    }

    /// The same by system call, as a service inside the kernel would need it. This takes
    /// `CAP_BPF` when the model is opened.
    pub fn update_in_kernel(&self, features: &[u64], yes: bool) -> Result<bool> {
        Ok(self
            .update
            .run_in_kernel(&mut Query::new(features, yes)?.0)?
            != 0)
    }

    /// Forgets what was learned about `features`.
    pub fn reset(&self, features: &[u64]) -> Result<()> {
        self.reset
            .run(&mut Query::new(features, false)?.0)
            .map(drop)
    }

    /// Forgets everything.
    pub fn reset_all(&self) -> Result<()> {
        self.region().restore(&vec![0; model_file::MODEL_SIZE])
    }

    /// Writes the model to `path`. An old file there stays until the new one is whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        model_file::write(path.as_ref(), &self.region().snapshot()?)
    }

    /// Replaces the model with a saved one. After an error it is unchanged.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        self.region().restore(&model_file::read(path.as_ref())?)
    }
}
