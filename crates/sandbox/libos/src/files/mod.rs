//! Descriptors, the files behind them, and their buffers.

pub mod epoll;
pub mod file;
pub mod inode;
pub mod input;
pub mod output;
pub mod pair;
pub mod ready;
pub mod sharing;
pub mod signalfd;
pub mod table;
pub mod virtual_file;
