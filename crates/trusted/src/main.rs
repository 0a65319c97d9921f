//! The trusted half.
#![no_std]
#![no_main]
