//! `limen run` as a developer types it: hosts by name, descriptors, hints, limits and profiles.

mod descriptors;
mod hints;
mod hosts;
mod limits;
mod manual;
mod profiles;
mod site;
