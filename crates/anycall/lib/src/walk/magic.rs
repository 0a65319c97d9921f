//! The test of a file's bytes, where it is not the walking routine that makes it.

use std::io;

use crate::{Batch, Target};

#[derive(Debug, Clone)]
pub struct Magic {
    pub bytes: Vec<u8>,
    pub offset: u64,
}

impl Magic {
    /// Whether each of these regular files has the bytes.
    pub fn test(&self, batch: &mut Batch, files: &[Target], flags: i32) -> Vec<io::Result<bool>> {
        let size = self.bytes.len();
        let mut probes = vec![0; files.len() * size];
        let files: Vec<_> = files.iter().map(|file| file.regular()).collect();
        let counts = batch.read(&files, flags, self.offset, probes.chunks_exact_mut(size));
        let probes = counts.into_iter().zip(probes.chunks_exact(size));
        probes
            .map(|(count, probe)| Ok(count? == size && probe == self.bytes))
            .collect()
    }
}
