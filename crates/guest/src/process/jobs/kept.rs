//! What is kept of one stream of a command: its beginning and its end.

use std::collections::VecDeque;

pub struct Kept {
    limit: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    pub written: usize,
}

impl Kept {
    pub fn new(limit: usize) -> Self {
        Self { limit, head: Vec::new(), tail: VecDeque::new(), written: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (most_head, most_tail) = (self.limit.div_ceil(2), self.limit / 2);
        self.written += bytes.len();
        let (head, tail) = bytes.split_at(bytes.len().min(most_head - self.head.len()));
        self.head.extend(head);
        let tail = &tail[tail.len().saturating_sub(most_tail)..];
        self.tail.drain(..(self.tail.len() + tail.len()).saturating_sub(most_tail));
        self.tail.extend(tail);
    }

    /// Up to `most` bytes from the first that is kept at or after `offset`, and where that is. The
    /// tail is given only once it is final, so that what a reader gets does not depend on its pace.
    pub fn read(&self, offset: usize, most: usize, ended: bool) -> (usize, Vec<u8>) {
        if offset < self.head.len() || !ended {
            let rest = self.head.get(offset..).unwrap_or_default();
            return (offset, rest[..rest.len().min(most)].to_vec());
        }
        let start = self.written - self.tail.len();
        let offset = offset.max(start);
        (offset, self.tail.iter().skip(offset - start).take(most).copied().collect())
    }

    pub fn size(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    pub fn forget(&mut self) {
        *self = Self { written: self.written, ..Self::new(0) };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_reader_gets_the_two_ends_at_any_pace(
            writes in prop::collection::vec((prop::collection::vec(any::<u8>(), 0..20), any::<bool>()), 0..12),
            limit in 0..80usize,
            most in 1..30usize,
        ) {
            let (mut kept, mut offset, mut got, mut all) = (Kept::new(limit), 0, Vec::new(), Vec::new());
            let mut read = |kept: &Kept, ended| {
                let (from, bytes) = kept.read(offset, most, ended);
                offset = from + bytes.len();
                got.extend(bytes);
                offset
            };
            for (bytes, reads) in writes {
                kept.push(&bytes);
                all.extend(bytes);
                if reads {
                    read(&kept, false);
                }
            }
            while read(&kept, true) < all.len() {}
            if all.len() > limit {
                all.drain(limit.div_ceil(2)..all.len() - limit / 2);
            }
            prop_assert_eq!(got, all);
        }
    }
}
