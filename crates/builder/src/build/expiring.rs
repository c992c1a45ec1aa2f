//! A map whose entries are dropped an hour after their last use.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use aenv_snapshots::CONTEXTS_KEPT_FOR;
use parking_lot::Mutex;
use tokio::time::Instant;

type Entries<K, V> = Mutex<HashMap<K, (Instant, V)>>;

#[derive(Debug)]
pub(crate) struct Expiring<K, V>(Arc<Entries<K, V>>);

impl<K, V> Default for Expiring<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Eq + Hash + Clone + Send + 'static, V: Clone + Send + 'static> Expiring<K, V> {
    pub fn insert(&self, key: K, value: V) {
        let until = Instant::now() + CONTEXTS_KEPT_FOR;
        self.0.lock().insert(key.clone(), (until, value));
        let entries = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            tokio::time::sleep_until(until).await;
            let Some(entries) = entries.upgrade() else { return };
            let mut entries = entries.lock();
            if entries.get(&key).is_some_and(|(latest, _)| *latest == until) {
                entries.remove(&key);
            }
        });
    }

    pub fn touch(&self, key: &K) -> Option<V> {
        let value = self.0.lock().get(key)?.1.clone();
        self.insert(key.clone(), value.clone());
        Some(value)
    }

    pub fn remove(&self, unwanted: impl Fn(&K) -> bool) {
        self.0.lock().retain(|key, _| !unwanted(key));
    }
}
