//! Buffers the newest part of a job's output, addressed by offset.

use std::collections::VecDeque;

use airlock_protocol::CHUNK;
use airlock_protocol::guest::Output;
use bytes::{Buf, Bytes};

/// Small writes are coalesced, so that each doesn't cost a whole chunk.
const MAX_COALESCED_SIZE: usize = 4096;
/// This bounds the overhead of a process that alternates between stdout and stderr byte by byte.
const MAX_CHUNKS: usize = 16_384;

pub struct OutputLog {
    capacity: usize,
    chunks: VecDeque<Output>,
    end: u64,
}

impl OutputLog {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, chunks: VecDeque::new(), end: 0 }
    }

    pub fn start(&self) -> u64 {
        self.chunks.front().map_or(self.end, |chunk| chunk.offset)
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// Returns whether `len` more bytes fit without dropping any at or after `keep_from`.
    pub fn has_room(&self, len: usize, keep_from: u64) -> bool {
        let chunk_free = self.chunks.len() < MAX_CHUNKS || self.chunks[1].offset <= keep_from;
        chunk_free && self.end.saturating_sub(keep_from) as usize + len <= self.capacity
    }

    /// Appends, and drops the oldest bytes that no longer fit.
    pub fn push(&mut self, stderr: bool, data: Bytes) {
        let offset = self.end;
        self.end += data.len() as u64;
        match self.chunks.back_mut() {
            Some(last) if last.stderr == stderr && last.data.len() + data.len() <= MAX_COALESCED_SIZE => {
                last.data = [&last.data[..], &data].concat().into();
            }
            _ => self.chunks.push_back(Output { offset, data, stderr }),
        }
        if self.chunks.len() > MAX_CHUNKS {
            self.chunks.pop_front();
        }
        let start = self.end.saturating_sub(self.capacity as u64);
        while let Some(first) = self.chunks.front_mut().filter(|first| first.offset < start) {
            let excess = (start - first.offset) as usize;
            if excess >= first.data.len() {
                self.chunks.pop_front();
            } else {
                first.data.advance(excess);
                first.offset = start;
            }
        }
    }

    /// Returns the bytes from `offset` to the end of their chunk, or as many as one message takes.
    pub fn read(&self, offset: u64) -> Option<Output> {
        let chunk =
            &self.chunks[self.chunks.partition_point(|chunk| chunk.offset <= offset).checked_sub(1)?];
        let skip = (offset - chunk.offset) as usize;
        (skip < chunk.data.len()).then(|| Output {
            offset,
            data: chunk.data.slice(skip..chunk.data.len().min(skip + CHUNK)),
            stderr: chunk.stderr,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_holds_exactly_the_newest_bytes(
            writes in prop::collection::vec((any::<bool>(), prop::collection::vec(any::<u8>(), 1..50)), 0..40),
        ) {
            let mut log = OutputLog::new(100);
            let mut written = Vec::new();
            for (stderr, data) in writes {
                let keep_from = log.start();
                let fits = log.has_room(data.len(), keep_from);
                written.extend(data.iter().map(|&byte| (stderr, byte)));
                log.push(stderr, data.into());
                prop_assert_eq!(fits, log.start() == keep_from);
            }
            let mut offset = log.start();
            let mut read = Vec::new();
            while let Some(chunk) = log.read(offset) {
                offset += chunk.data.len() as u64;
                read.extend(chunk.data.iter().map(|&byte| (chunk.stderr, byte)));
            }
            prop_assert_eq!(&read[..], &written[written.len().saturating_sub(100)..]);
        }
    }
}
