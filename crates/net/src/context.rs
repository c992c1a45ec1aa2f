//! What the resolver, the proxy and the relay of one guest share.

use std::sync::Arc;

use aenv_types::disturbance::{Disturbance, Kind, Log};
use aenv_types::history::{History, Refused, RefusedKind};
use aenv_types::{Time, now};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::mirrors::Mirrors;
use crate::policy::Policy;

#[derive(Debug)]
pub struct GuestContext {
    pub policy: watch::Receiver<Arc<Policy>>,
    pub mirrors: Arc<Mirrors>,
    /// The guest's refusals and disturbances. The firewall keeps its own list of refusals.
    pub notes: Mutex<(History, Log)>,
}

impl GuestContext {
    pub fn note_refusal(&self, kind: RefusedKind, to: &str) {
        self.notes.lock().0.refuse(Refused { at: now(), kind, to: to.to_owned() });
    }

    pub fn refused(&self) -> Vec<Refused> {
        self.notes.lock().0.refused.clone()
    }

    pub fn note_disturbance(&self, kind: Kind, detail: String) {
        self.notes.lock().1.note(kind, detail);
    }

    pub fn disturbances(&self, since: Time) -> Vec<Disturbance> {
        self.notes.lock().1.since(since).collect()
    }
}
