//! A small memory of blobs.

use std::collections::HashMap;

use aenv_types::BlobId;

/// Keeps about the last `SIZE` entries that were used, and never more than twice that.
#[derive(Debug)]
pub(super) struct Recent<V, const SIZE: usize> {
    newer: HashMap<BlobId, V>,
    older: HashMap<BlobId, V>,
}

impl<V, const SIZE: usize> Default for Recent<V, SIZE> {
    fn default() -> Self {
        Self { newer: HashMap::new(), older: HashMap::new() }
    }
}

impl<V, const SIZE: usize> Recent<V, SIZE> {
    pub fn get(&mut self, blob: &BlobId) -> Option<&V> {
        if let Some((blob, value)) = self.older.remove_entry(blob) {
            self.insert(blob, value);
        }
        self.newer.get(blob)
    }

    pub fn insert(&mut self, blob: BlobId, value: V) {
        self.older.remove(&blob);
        if self.newer.len() >= SIZE {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(blob, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_used_outlasts_what_is_not() {
        let (mut recent, [used, unused]) =
            (Recent::<u8, 4>::default(), [(); 2].map(|()| BlobId::random()));
        recent.insert(used.clone(), 1);
        recent.insert(unused.clone(), 2);
        for _ in 0..20 {
            recent.insert(BlobId::random(), 0);
            assert_eq!(recent.get(&used), Some(&1));
        }
        assert_eq!(recent.get(&unused), None);
    }
}
