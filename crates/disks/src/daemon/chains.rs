//! Opens lists of blobs as stacks, and keeps the most recent ones open.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use aenv_layers::{Layer, Stack};
use aenv_store::{Stamp, Store, StoreError, gather};
use aenv_types::BlobId;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::source::open_layer;

const MAX_CHAINS: usize = 256;
/// The most that the cached chains may weigh, in bytes of index.
const MAX_WEIGHT: usize = 128 << 20;
/// What each layer adds to that, which holds the cache to 4,096 layers.
const LAYER_WEIGHT: usize = MAX_WEIGHT / 4096;

/// Names one version of a blob. With the stamp in each key, no cache can hide that a blob has
/// been deleted, cut or replaced.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct BlobKey {
    pub(super) id: BlobId,
    pub(super) stamp: Stamp,
}

/// A stack and the blobs of its layers. It is cheap to clone.
#[derive(Clone, Debug, Default)]
pub(super) struct Chain {
    pub(super) keys: Arc<[BlobKey]>,
    pub(super) stack: Stack,
}

impl Chain {
    pub(super) fn ids(&self) -> Vec<BlobId> {
        self.keys.iter().map(|key| key.id.clone()).collect()
    }

    pub(super) fn involves(&self, blobs: &HashSet<&BlobId>) -> bool {
        self.keys.iter().any(|key| blobs.contains(&key.id))
    }

    fn weight(&self) -> usize {
        self.stack.index_bytes() + self.stack.depth() * LAYER_WEIGHT
    }
}

#[derive(Debug, Default)]
struct Cache {
    /// By their highest blob, least recently used first.
    chains: LinkedHashMap<BlobId, Chain>,
    weight: usize,
    /// So that a layer is open once however many chains have it, cached or not.
    layers: HashMap<BlobKey, Weak<Layer>>,
    /// The size at which `layers` is next cleared of the closed ones.
    prune_at: usize,
}

#[derive(Debug)]
pub(super) struct Chains {
    store: Store,
    /// Never held across I/O.
    cache: Mutex<Cache>,
}

impl Chains {
    pub(super) fn new(store: Store) -> Self {
        Self { store, cache: Mutex::default() }
    }

    pub(super) fn keys(&self, ids: &[BlobId]) -> Result<Arc<[BlobKey]>, StoreError> {
        ids.iter().map(|id| Ok(BlobKey { id: id.clone(), stamp: self.store.stamp(id)? })).collect()
    }

    pub(super) fn open(&self, keys: Arc<[BlobKey]>) -> Result<Chain, StoreError> {
        let ancestor = self.longest_cached(&keys);
        if ancestor.keys.len() == keys.len() {
            return Ok(ancestor);
        }
        let layers = gather(&keys[ancestor.keys.len()..], |key| self.layer(key))?;
        let stack = layers.into_iter().fold(ancestor.stack, |stack, layer| stack.with(layer));
        let chain = Chain { keys, stack };
        self.remember(&chain);
        Ok(chain)
    }

    fn longest_cached(&self, keys: &[BlobKey]) -> Chain {
        let mut cache = self.cache.lock();
        let cached = (1..=keys.len()).rev().find_map(|depth| {
            let chain = cache.chains.to_back(&keys[depth - 1].id)?;
            (*chain.keys == keys[..depth]).then(|| chain.clone())
        });
        cached.unwrap_or_default()
    }

    fn layer(&self, key: &BlobKey) -> Result<Arc<Layer>, StoreError> {
        if let Some(layer) = self.cache.lock().layers.get(key).and_then(Weak::upgrade) {
            return Ok(layer);
        }
        Ok(Arc::new(open_layer(self.store.open_blob(&key.id)?)?))
    }

    pub(super) fn remember(&self, chain: &Chain) {
        let Some(highest) = chain.keys.last() else { return };
        // Declared before the guard, so that files are closed after the lock is released.
        let mut evicted = Vec::new();
        let mut cache = self.cache.lock();
        for (key, layer) in chain.keys.iter().zip(chain.stack.layers()) {
            if cache.layers.get(key).is_none_or(|known| known.strong_count() == 0) {
                cache.layers.insert(key.clone(), Arc::downgrade(layer));
            }
        }
        if cache.layers.len() > cache.prune_at {
            cache.layers.retain(|_, layer| layer.strong_count() > 0);
            cache.prune_at = 2 * cache.layers.len();
        }

        evicted.extend(cache.chains.insert(highest.id.clone(), chain.clone()));
        cache.weight = cache.weight + chain.weight() - evicted.first().map_or(0, Chain::weight);
        while (cache.chains.len() > MAX_CHAINS || cache.weight > MAX_WEIGHT)
            && let Some((_, oldest)) = cache.chains.pop_front()
        {
            cache.weight -= oldest.weight();
            evicted.push(oldest);
        }
    }

    pub(super) fn forget(&self, blobs: &HashSet<&BlobId>) {
        let mut evicted = Vec::new();
        let mut cache = self.cache.lock();
        cache.chains.retain(|_, chain| {
            let keep = !chain.involves(blobs);
            if !keep {
                evicted.push(chain.clone());
            }
            keep
        });
        cache.weight -= evicted.iter().map(Chain::weight).sum::<usize>();
        // An export that is still being released keeps its layers open.
        cache.layers.retain(|key, _| !blobs.contains(&key.id));
    }
}
