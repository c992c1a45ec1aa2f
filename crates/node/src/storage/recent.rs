//! A small memory.

use std::collections::HashMap;
use std::hash::Hash;

/// Keeps about the last `SIZE` entries that were used, and never more than twice that.
#[derive(Debug)]
pub(super) struct Recent<K, V, const SIZE: usize> {
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
}

impl<K, V, const SIZE: usize> Default for Recent<K, V, SIZE> {
    fn default() -> Self {
        Self { newer: HashMap::new(), older: HashMap::new() }
    }
}

impl<K: Eq + Hash, V, const SIZE: usize> Recent<K, V, SIZE> {
    pub fn get(&mut self, key: &K) -> Option<&V> {
        if let Some((key, value)) = self.older.remove_entry(key) {
            self.insert(key, value);
        }
        self.newer.get(key)
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.older.remove(&key);
        if self.newer.len() >= SIZE {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(key, value);
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.newer.keys().chain(self.older.keys())
    }
}

#[cfg(test)]
mod tests {
    use aenv_types::BlobId;

    use super::*;

    #[test]
    fn what_is_used_outlasts_what_is_not() {
        let (mut recent, [used, unused]) =
            (Recent::<_, u8, 4>::default(), [(); 2].map(|()| BlobId::random()));
        recent.insert(used.clone(), 1);
        recent.insert(unused.clone(), 2);
        for _ in 0..20 {
            recent.insert(BlobId::random(), 0);
            assert_eq!(recent.get(&used), Some(&1));
        }
        assert_eq!(recent.get(&unused), None);
    }
}
