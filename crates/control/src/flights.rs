//! Work that all concurrent callers share, and that goes on when they have left.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_types::{Kind, Refusal, causes};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::Result;

type Outcome<T> = Shared<BoxFuture<'static, Result<T>>>;

#[derive(Clone, Debug)]
pub(crate) struct Flights<T>(Arc<Mutex<HashMap<String, Outcome<T>>>>);

impl<T: Clone + Send + Sync + 'static> Flights<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Gives the outcome of the work that is under way for `key`. If there is none, it starts `work`.
    pub fn join(&self, key: String, work: BoxFuture<'static, Result<T>>) -> Outcome<T> {
        let start = || {
            let (flights, key, task) = (self.clone(), key.clone(), tokio::spawn(work));
            let outcome = async move {
                let ended = task.await;
                flights.0.lock().remove(&key);
                ended.map_err(|panic| Refusal::new(Kind::Fault, causes(&panic)))?
            };
            let outcome = outcome.boxed().shared();
            // This removes the entry even if no caller is left to wait for it.
            tokio::spawn(outcome.clone());
            outcome
        };
        self.0.lock().entry(key.clone()).or_insert_with(start).clone()
    }
}
