//! Blobs that stand for blobs in registries.
//!
//! A link is immutable and may be uploaded, so it holds no login. The way to reach its target,
//! logins included, is in a local file that a later pull replaces.

use std::{fs, slice};

use aenv_registry::RemoteBlob;
use aenv_types::BlobId;

use super::Store;
use crate::blob::Source;
use crate::chunk::{CHUNK, in_memory};
use crate::envelope::Envelope;
use crate::remote::{Link, Origin, Remote};
use crate::{Blob, Result, StoreError};

fn json(target: &RemoteBlob) -> Vec<u8> {
    serde_json::to_vec(target).expect("a remote blob has a JSON form")
}

fn is_same(one: &RemoteBlob, other: &RemoteBlob) -> bool {
    (&one.digest, one.size) == (&other.digest, other.size)
}

impl Store {
    /// Makes `id` stand for `target`, durably. If it does already, `target` becomes the first way
    /// to reach those bytes, also for readers that have it open.
    pub fn link(&self, id: &BlobId, target: RemoteBlob) -> Result<()> {
        let blob = match self.open_blob(id) {
            Err(StoreError::Missing(_)) => self.create_link(id, &target)?,
            blob => blob?,
        };
        let _linking = self.0.linking.lock();
        let update = |link: &Link| {
            let old = Some(link.target()).filter(|old| is_same(old, &target))?;
            let target = target.with_fallbacks_from(&old);
            if target == *old {
                return Some(Ok(()));
            }
            let written = self.0.local.replace(&self.0.local.login(id), &json(&target));
            Some(written.map(|()| link.set_target(target)))
        };
        let other = || Err(std::io::Error::other("it already stands for other bytes"));
        let written = blob.with_link(update).flatten().unwrap_or_else(other);
        written.map_err(|error| StoreError::io("link", id, error))
    }

    fn create_link(&self, id: &BlobId, target: &RemoteBlob) -> Result<Blob> {
        let mut public = target.clone();
        public.repositories.iter_mut().for_each(|repository| repository.login = None);
        let bytes = Envelope::LINK.wrap(id, &json(&public));
        let write = || {
            if bytes.len() > CHUNK {
                return Err(std::io::Error::other("its description is too long"));
            }
            self.0.local.create(id, &bytes)
        };
        write().map_err(|error| StoreError::io("link", id, error))?;
        self.sync(slice::from_ref(id))?;
        self.open_blob(id)
    }

    /// What the blob stands for, if it is a link.
    pub fn linked(&self, id: &BlobId) -> Result<Option<RemoteBlob>> {
        Ok(self.open_blob(id)?.with_link(|link| RemoteBlob::clone(&link.target())))
    }

    /// The target of `own` if that is a link, or else `own`.
    pub(super) fn follow(&self, own: Blob) -> Result<Blob> {
        if own.size() > CHUNK as u64 {
            return Ok(own);
        }
        let (id, mut stored) = (own.id(), vec![0; in_memory(own.size())]);
        own.read(&mut stored, 0)?;
        if !Envelope::LINK.begins(&stored) {
            return Ok(own);
        }
        let bytes = Envelope::LINK.open(id, &stored).map_err(|why| StoreError::corrupt(id, why))?;
        let public = serde_json::from_slice(bytes).map_err(|why| StoreError::corrupt(id, why))?;
        let private = fs::read(self.0.local.login(id)).ok();
        let private = private.and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let target = private.filter(|private| is_same(private, &public)).unwrap_or(public);
        let remote =
            Remote::new(id, Origin::Link(Link::new(target, &self.0.network)), &self.0.cache);
        Ok(Blob::new(id, remote.size, own.stamp(), Source::Remote(remote)))
    }
}
