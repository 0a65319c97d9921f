//! `limen run` as a developer types it: hosts by name, descriptors, hints and limits.

mod descriptors;
mod hints;
mod hosts;
mod limits;
mod site;
