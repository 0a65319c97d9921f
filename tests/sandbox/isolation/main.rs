//! The sandbox holds: against a program that makes raw calls, against one that
//! has taken over the library OS, and when any of its processes dies.
//!
//! Every file, listener, terminal and process that is aimed at is the test's own.

mod buffering;
mod children;
mod direct;
mod files;
mod forger;
mod garbage;
mod gate;
mod guest;
mod liar;
mod nested;
mod network;
mod processes;
mod site;
mod terminal;
