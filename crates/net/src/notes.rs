//! What the resolver, the proxy and the relay have noted about one guest. The firewall keeps its
//! own list of refusals.

use std::sync::Arc;

use aenv_types::disturbance::{Disturbance, Kind, Log};
use aenv_types::history::{History, Refused, RefusedKind};
use aenv_types::{Time, now};
use parking_lot::{Mutex, MutexGuard};

#[derive(Clone, Debug, Default)]
pub struct Notes(Arc<Mutex<(History, Log)>>);

impl Notes {
    pub fn refuse(&self, kind: RefusedKind, to: &str) {
        self.lock().0.refuse(Refused { at: now(), kind, to: to.to_owned() });
    }

    pub fn refused(&self) -> Vec<Refused> {
        self.lock().0.refused.clone()
    }

    pub fn disturb(&self, kind: Kind, detail: String) {
        self.lock().1.note(kind, detail);
    }

    pub fn disturbances(&self, since: Time) -> Vec<Disturbance> {
        self.lock().1.since(since).collect()
    }

    fn lock(&self) -> MutexGuard<'_, (History, Log)> {
        self.0.lock()
    }
}
