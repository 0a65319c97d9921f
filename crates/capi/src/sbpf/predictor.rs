//! The prediction service for C.

use std::ffi::{c_char, c_int};
use std::path::Path;
use std::ptr;

use ::limen_sbpf::{Access, Predictor, Vm};
use libc::{EINVAL, O_CLOEXEC, O_CREAT, O_EXCL, O_RDONLY, O_RDWR, mode_t};

use super::{
    Failure, NULL, Result, array, create, free, handle, limen_predictor, limen_region,
    limen_sbpf_options, path, status,
};

fn wrap(model: Predictor) -> limen_predictor {
    let region = handle(model.region());
    limen_predictor(model, region)
}

fn open_named(name: &Path, flags: c_int, mode: mode_t) -> Result<Predictor> {
    const CREATE: c_int = O_RDWR | O_CREAT;
    const CREATE_NEW: c_int = CREATE | O_EXCL;
    // No model's descriptor outlasts an exec.
    match flags & !O_CLOEXEC {
        O_RDONLY => Ok(Predictor::open(name, Access::Read)?),
        O_RDWR => Ok(Predictor::open(name, Access::ReadWrite)?),
        CREATE => Ok(Predictor::open_or_create(name, mode)?),
        CREATE_NEW => {
            let model = Predictor::new(Vm::BuiltIn)?;
            model.publish(name, mode)?;
            Ok(model)
        }
        _ => Err(Failure::Call(
            EINVAL,
            "the flags are O_RDONLY, or O_RDWR with O_CREAT and O_EXCL as wanted",
        )),
    }
}

/// Makes a model that knows nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_predictor_open(
    options: *const limen_sbpf_options,
    model: *mut *mut limen_predictor,
) -> c_int {
    let make = |vm: Vm| Ok(wrap(Predictor::new(vm)?));
    // SAFETY: `create` checks for null, and the header requires `options` to start with its size
    // and `model` to have room for a pointer.
    unsafe { create(options, model, make) }
}

/// Opens the model that has this name, as far as its file's permissions allow, with no capability.
/// A name with a slash is a path on a BPF file system, and any other is in /run/limen/models.
///
/// `flags` is O_RDONLY or O_RDWR. With O_RDWR | O_CREAT, a missing model is made and published with
/// `mode`, which takes CAP_BPF; with O_EXCL too, it must be missing. `options->library` must be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_predictor_open_named(
    options: *const limen_sbpf_options,
    name: *const c_char,
    flags: c_int,
    mode: mode_t,
    model: *mut *mut limen_predictor,
) -> c_int {
    // SAFETY: `create` and `path` check for null. The header requires `options` to start with its
    // size, `name` to be a string, and `model` to have room for a pointer.
    unsafe {
        create(options, model, |vm| match vm {
            Vm::BuiltIn => open_named(path(name)?, flags, mode).map(wrap),
            Vm::Blessed(_) => Err(Failure::Call(EINVAL, "a named model takes the built-in VM")),
        })
    }
}

/// Gives the model a name, with exactly the permissions `mode`. It then lasts until it is unlinked
/// or the machine stops. -EEXIST says that the name is taken.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_predictor_publish(
    model: Option<&limen_predictor>,
    name: *const c_char,
    mode: mode_t,
) -> c_int {
    // SAFETY: `path` checks for null, and the header requires a string.
    status(|| unsafe {
        Ok(model
            .ok_or(NULL)?
            .0
            .publish(path(name)?, mode)
            .map(|()| 0)?)
    })
}

/// Removes a model's name. Those who have the model open keep it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_predictor_unlink(name: *const c_char) -> c_int {
    // SAFETY: `path` checks for null, and the header requires a string.
    status(|| unsafe { Ok(Predictor::unlink(path(name)?).map(|()| 0)?) })
}

/// Scores 1 to 16 features: yes from 0 up, and the further from 0, the surer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_predictor_predict(
    model: Option<&limen_predictor>,
    features: *const u64,
    count: usize,
    score: *mut i64,
) -> c_int {
    // SAFETY: both pointers are checked for null, and the header requires `count` features and room
    // for a score.
    status(|| unsafe {
        let value = model.ok_or(NULL)?.0.predict(array(features, count)?)?;
        ptr::NonNull::new(score).ok_or(NULL)?.write(value);
        Ok(0)
    })
}

/// Learns that the right answer was `yes`. Returns 1, or 0 if it was sure of that already.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_predictor_update(
    model: Option<&limen_predictor>,
    features: *const u64,
    count: usize,
    yes: bool,
) -> c_int {
    // SAFETY: `array` checks for null, and the header requires `count` features.
    status(|| unsafe {
        Ok(model
            .ok_or(NULL)?
            .0
            .update(array(features, count)?, yes)?
            .into())
    })
}

/// Forgets what was learned about these features.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_predictor_reset(
    model: Option<&limen_predictor>,
    features: *const u64,
    count: usize,
) -> c_int {
    // SAFETY: `array` checks for null, and the header requires `count` features.
    status(|| unsafe {
        Ok(model
            .ok_or(NULL)?
            .0
            .reset(array(features, count)?)
            .map(|()| 0)?)
    })
}

/// Forgets everything.
#[unsafe(no_mangle)]
pub extern "C" fn limen_predictor_reset_all(model: Option<&limen_predictor>) -> c_int {
    status(|| Ok(model.ok_or(NULL)?.0.reset_all().map(|()| 0)?))
}

/// Writes the model to `file`. An old one stays until the new one is whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_predictor_save(
    model: Option<&limen_predictor>,
    file: *const c_char,
) -> c_int {
    // SAFETY: `path` checks for null, and the header requires a string.
    status(|| unsafe { Ok(model.ok_or(NULL)?.0.save(path(file)?).map(|()| 0)?) })
}

/// Replaces the model with a saved one. After an error it is unchanged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_predictor_load(
    model: Option<&limen_predictor>,
    file: *const c_char,
) -> c_int {
    // SAFETY: `path` checks for null, and the header requires a string.
    status(|| unsafe { Ok(model.ok_or(NULL)?.0.load(path(file)?).map(|()| 0)?) })
}

/// Returns the model's region, to load kernel programs against.
#[unsafe(no_mangle)]
pub extern "C" fn limen_predictor_region(model: Option<&limen_predictor>) -> Option<&limen_region> {
    model.map(|model| &model.1)
}

/// Closes the model. Unless it has a name, it ends with its last user.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_predictor_close(model: *mut limen_predictor) {
    // SAFETY: the header requires `model` to be null, or to come from `limen_predictor_open` and
    // not be used again.
    unsafe { free(model) }
}
