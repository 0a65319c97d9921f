//! Tests of the checker, and of VeriFence with the checker as the oracle.

mod asm;
mod callbacks;
mod cases;
mod generate;
mod globals;
mod inputs;
mod kernel;
mod model;
mod random;
mod sites;
mod subject;
mod switches;
mod sys;
