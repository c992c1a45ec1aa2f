//! The mark that names a shared store's owner. Garbage collection deletes every blob that one
//! catalog does not know, so two catalogs must never use the same store.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Shared;
use super::objects::{ObjectError, Part};
use crate::local::Local;
use crate::{Location, OpenError};

const MARK: &str = "aenv-store.json";
const FORMAT: u32 = 1;
const LONGEST_MARK: u64 = 4096;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Mark {
    format: u32,
    #[serde(default)]
    owner: String,
}

/// What the local directory remembers of the shared store that has its blobs.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    location: Location,
    owner: String,
}

fn record_path(local: &Local) -> PathBuf {
    local.root.join("shared.json")
}

fn read_record(local: &Local) -> Result<Option<Record>, OpenError> {
    let record = match std::fs::read(record_path(local)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    record.map(Some).map_err(|source| OpenError::Io { dir: record_path(local), source })
}

/// Without its shared store, a directory's uploaded blobs would all seem to be lost.
pub(crate) fn refuse_if_recorded(local: &Local) -> Result<(), OpenError> {
    read_record(local)?.map_or(Ok(()), |record| {
        Err(OpenError::Moved { earlier: record.location, record: record_path(local) })
    })
}

fn json(value: &impl Serialize) -> Result<Vec<u8>, String> {
    serde_json::to_vec(value).map_err(|error| error.to_string())
}

impl Shared {
    fn mark(&self) -> Mark {
        Mark { format: FORMAT, owner: self.config.owner.clone() }
    }

    /// Marks a new store as ours. One that is known needs no request, so it may be down.
    pub(super) fn claim(&self, local: &Local) -> Result<(), OpenError> {
        let location = &self.config.location;
        let unusable = |reason: String| OpenError::Shared { location: location.clone(), reason };
        let failed = |error: ObjectError| unusable(error.to_string());
        let record = Record { location: location.clone(), owner: self.config.owner.clone() };
        if read_record(local)?.as_ref() == Some(&record) {
            return Ok(());
        }
        let patience = self.config.patience;
        let read = || self.retrying(patience / 3, || self.read_mark()).map_err(failed);
        let mut found = read()?;
        if found.is_none() {
            refuse_if_recorded(local)?;
            if self.config.in_use {
                let reason = format!("it has no {MARK}, so it is not the one that other nodes use");
                return Err(unusable(reason));
            }
            if matches!(location, Location::S3 { .. }) {
                self.try_out().map_err(unusable)?;
            }
            let mark = Bytes::from(json(&self.mark()).map_err(unusable)?);
            let initialise = || self.objects().initialise(MARK, mark.clone());
            self.retrying(patience, initialise).map_err(failed)?;
            found = read()?;
        }
        if found.ok_or_else(|| failed(ObjectError::NotFound))? != self.mark() {
            return Err(OpenError::Owner(location.clone()));
        }
        self.ours.store(true, Ordering::Relaxed);
        let written = local.replace(&record_path(local), &json(&record).map_err(unusable)?);
        written.map_err(|source| OpenError::Io { dir: local.root.clone(), source })
    }

    async fn read_mark(&self) -> Result<Option<Mark>, ObjectError> {
        let got = match self.objects().get(MARK, Part::End(LONGEST_MARK)).await {
            Err(ObjectError::NotFound) => return Ok(None),
            got => got?,
        };
        match serde_json::from_slice(&got.bytes) {
            Ok(mark @ Mark { format: FORMAT, .. }) => Ok(Some(mark)),
            Ok(Mark { format, .. }) => Err(ObjectError::Refused(format!(
                "it has format `{format}`, and this aenv knows only `{FORMAT}`"
            ))),
            Err(error) => Err(ObjectError::Refused(format!("its {MARK} is damaged: {error}"))),
        }
    }

    pub(super) async fn confirm_mark(&self) -> Result<(), ObjectError> {
        let gone = || format!("its {MARK} is gone, so it may have been deleted or unmounted");
        if self.read_mark().await?.ok_or_else(|| ObjectError::Failed(gone()))? != self.mark() {
            let reason = "it belongs to another data directory or cluster";
            return Err(ObjectError::Refused(reason.into()));
        }
        Ok(())
    }

    pub(super) fn ensure_ours(&self) -> Result<(), ObjectError> {
        if !self.ours.load(Ordering::Relaxed) {
            self.retrying(self.config.patience / 3, || self.confirm_mark())?;
            self.ours.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}
