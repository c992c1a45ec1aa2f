//! Work on a blob that is done once, however many ask for it meanwhile.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use aenv_types::BlobId;
use parking_lot::Mutex;

#[derive(Debug)]
pub(crate) struct Flights<T>(Mutex<HashMap<BlobId, Arc<OnceLock<T>>>>);

impl<T> Default for Flights<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Flights<T> {
    /// Does `work`, or waits for the result of a call that is already doing it.
    pub(crate) fn join(&self, id: &BlobId, work: impl FnOnce() -> T) -> T {
        let flight = Arc::clone(self.0.lock().entry(id.clone()).or_default());
        let result = flight.get_or_init(|| {
            let result = work();
            self.0.lock().remove(id);
            result
        });
        result.clone()
    }
}
