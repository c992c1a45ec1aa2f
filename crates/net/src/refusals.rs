//! What the resolver, the proxy and the relay have not let through. The firewall has its own list.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aenv_types::history::{History, Refused, RefusedKind};
use aenv_types::now;

#[derive(Clone, Debug, Default)]
pub struct Refusals(Arc<Mutex<History>>);

impl Refusals {
    /// False if it is listed already, or the list is full.
    pub fn add(&self, kind: RefusedKind, to: &str) -> bool {
        let mut known = self.lock();
        let before = known.refused.len();
        known.refuse(Refused { at: now(), kind, to: to.to_owned() });
        known.refused.len() > before
    }

    pub fn all(&self) -> Vec<Refused> {
        self.lock().refused.clone()
    }

    fn lock(&self) -> MutexGuard<'_, History> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
