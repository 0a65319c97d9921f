//! The files that a run is granted, held open from its start, and the folders that it has its own of.

pub mod file;
mod leftovers;
mod links;
pub mod path_map;
pub mod plain;
mod rules;
pub(crate) mod setup;
pub(crate) mod special;
pub mod terminals;
pub mod tmp;
pub mod tree;
pub mod unix;
pub mod usage;
