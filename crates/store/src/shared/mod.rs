//! The shared store: packed blobs in S3 or a directory, reached with bounded retries.

mod directory;
mod mark;
mod objects;
mod s3;
mod trial;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use aenv_types::BlobId;

use self::directory::Directory;
pub(crate) use self::mark::refuse_if_recorded;
pub(crate) use self::objects::{Got, Object, Part};
use self::objects::{ObjectError, Objects, Try};
use self::s3::S3;
use crate::local::Local;
use crate::network::Network;
use crate::peers::{Home, Peers};
use crate::{Fault, Location, OpenError, Result, SharedStore, StoreError, Variables};

/// Not `blobs`, so that a local store that is named by mistake loses nothing.
const BLOBS: &str = "packed";
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const DELETES_AT_ONCE: usize = 500;

#[derive(Debug)]
pub(crate) struct Shared {
    objects: parking_lot::RwLock<Arc<dyn Objects>>,
    config: SharedStore,
    network: Arc<Network>,
    /// Whether this process has seen that the store is its owner's.
    ours: AtomicBool,
}

fn name(id: &BlobId) -> String {
    format!("{BLOBS}/{id}")
}

fn connect(config: &SharedStore) -> Result<Arc<dyn Objects>, OpenError> {
    let unusable = |reason| OpenError::Shared { location: config.location.clone(), reason };
    Ok(match &config.location {
        Location::Directory(path) => Arc::new(Directory(path.as_path().into())),
        Location::S3 { bucket, prefix } => {
            Arc::new(S3::new(bucket, prefix, config).map_err(unusable)?)
        }
    })
}

impl Shared {
    pub(crate) fn open(
        config: &SharedStore,
        local: &Local,
        network: Arc<Network>,
    ) -> Result<Self, OpenError> {
        let objects = connect(config)?.into();
        let shared = Self { objects, config: config.clone(), network, ours: false.into() };
        shared.claim(local)?;
        Ok(shared)
    }

    pub(crate) fn use_variables(&self, variables: Variables) -> Result<(), OpenError> {
        let config = SharedStore { variables: Some(variables), ..self.config.clone() };
        let objects = connect(&config)?;
        *self.objects.write() = objects;
        // They may lead to another service.
        self.ours.store(false, Ordering::Relaxed);
        Ok(())
    }

    fn objects(&self) -> Arc<dyn Objects> {
        Arc::clone(&self.objects.read())
    }

    pub(crate) fn get(&self, id: &BlobId, part: &Part) -> Result<Got> {
        let name = name(id);
        let once = async || {
            match self.objects().get(&name, part.clone()).await {
                // Only a store that is really there can say that it lacks a blob.
                Err(ObjectError::NotFound) => self.confirm_mark().await?,
                got => return got,
            }
            // It may have come back between those two requests.
            self.objects().get(&name, part.clone()).await
        };
        // A connection that has gone silent is given up in time to try another.
        match self.retrying(self.config.patience / 3, once) {
            Ok(got) => {
                self.network.fetched.add(got.bytes.len());
                Ok(got)
            }
            Err(ObjectError::NotFound) => Err(StoreError::Missing(id.clone())),
            Err(error) => Err(self.blob_error("fetch", id, error)),
        }
    }

    pub(crate) fn peers(&self) -> &Peers {
        &self.network.peers
    }

    /// See [`Home::read`]. The wait is short enough to leave most of a reader's patience.
    pub(crate) fn read_peer<T>(
        &self,
        home: Home<'_>,
        length: usize,
        check: impl FnOnce(Vec<u8>) -> Option<T>,
    ) -> Option<T> {
        home.read(&self.network, self.config.patience / 10, length, check)
    }

    pub(crate) fn delete(&self, ids: &[BlobId]) -> Result<()> {
        // MinIO's answer to a request that names an object twice cannot be parsed.
        let mut ids = ids.to_vec();
        ids.sort_unstable();
        ids.dedup();
        let deleted = ids.chunks(DELETES_AT_ONCE).try_for_each(|ids| {
            self.change(|| self.objects().delete(ids.iter().map(name).collect()))
        });
        deleted.map_err(|error| self.error("delete blobs", error))
    }

    pub(crate) fn list(&self) -> Result<Vec<(BlobId, Object)>> {
        // One try is many requests, each of which has its own limit.
        let list = || self.retrying(self.config.patience * 20, || self.objects().list(BLOBS));
        let objects = self.ensure_ours().and_then(|()| list());
        let objects = objects.map_err(|error| self.error("list blobs", error))?.into_iter();
        Ok(objects.filter_map(|object| Some((object.name.parse().ok()?, object))).collect())
    }

    /// Makes a request that only the store's owner may.
    fn change<T>(&self, request: impl Fn() -> Try<T>) -> Result<T, ObjectError> {
        self.ensure_ours()?;
        self.retrying(self.config.patience, request)
    }

    /// Tries until the patience is used up. The first try is given up after `first_limit`.
    fn retrying<T, F: Future<Output = Result<T, ObjectError>>>(
        &self,
        first_limit: Duration,
        once: impl Fn() -> F,
    ) -> Result<T, ObjectError> {
        let patience = self.config.patience;
        let deadline = Instant::now() + patience;
        let tries = async {
            let (mut limit, mut pause, mut cause) = (first_limit, FIRST_PAUSE, None);
            loop {
                self.network.requests.add(1);
                match tokio::time::timeout(limit, once()).await {
                    Ok(Err(ObjectError::Failed(reason))) => cause = Some(reason),
                    Ok(outcome) => return outcome,
                    Err(_) => {}
                }
                limit = deadline.saturating_duration_since(Instant::now() + pause);
                if limit.is_zero() {
                    let silent = || format!("it did not answer within {patience:?}");
                    return Err(ObjectError::Failed(cause.unwrap_or_else(silent)));
                }
                // Nodes that were told to slow down together should not all come back together.
                let [spread] = aenv_types::random_bytes();
                tokio::time::sleep(pause * (256 + u32::from(spread)) / 512).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        };
        self.network.block_on(tries).map_err(ObjectError::Failed)?
    }

    fn explain(&self, error: ObjectError) -> (Fault, String) {
        let (fault, state) = match error {
            ObjectError::Full(_) => (Fault::Full, "full"),
            _ => (Fault::Unavailable, "unavailable"),
        };
        (fault, format!("the shared store {} is {state}: {error}", self.config.location))
    }

    fn error(&self, action: &'static str, error: ObjectError) -> StoreError {
        let (fault, reason) = self.explain(error);
        StoreError::Shared { action, fault, reason }
    }

    fn blob_error(&self, action: &'static str, id: &BlobId, error: ObjectError) -> StoreError {
        let (fault, reason) = self.explain(error);
        StoreError::Remote { action, id: id.clone(), fault, reason }
    }
}
