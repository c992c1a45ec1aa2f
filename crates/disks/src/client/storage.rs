//! Calls about blobs. The daemon finishes one that is cancelled.

use std::ffi::OsString;
use std::path::Path;

use aenv_layers::Descriptor;
use aenv_store::{Listed, RemoteBlob, Usage};
use aenv_types::BlobId;
use aenv_types::peers::{Membership, Peer, Portion};

use super::connection::Connection;
use super::{Disks, DisksError, Result};
use crate::protocol::{Reply, Request};
use crate::storage::{Answer, Call};

/// A recording of which chunks of some blobs are read, by anyone. Dropping it abandons it.
#[derive(Debug)]
pub struct Trace(Connection);

impl Trace {
    /// Stores the chunks read so far, and those that opening the layers reads, as the small blob
    /// `into`. It is not synced.
    pub async fn finish(mut self, into: &BlobId) -> Result<()> {
        self.0.call(&Request::Storage(Call::FinishTrace(into.clone()))).await?.map(drop)
    }
}

/// The daemon may have another working directory.
fn absolute(path: &Path) -> OsString {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned()).into()
}

impl Disks {
    /// Makes blobs survive a loss of power, and gives them checksums. Uploaded ones need neither.
    pub async fn sync(&self, blobs: &[BlobId]) -> Result<()> {
        self.perform(Call::Sync(blobs.to_vec())).await
    }

    /// Returns once the shared store has these blobs, and their local files are gone.
    pub async fn upload(&self, blobs: &[BlobId]) -> Result<()> {
        self.perform(Call::Upload(blobs.to_vec())).await
    }

    /// Uploads blobs like [`Disks::upload`], but keeps the local files and goes on reading them.
    pub async fn upload_copy(&self, blobs: &[BlobId]) -> Result<()> {
        self.perform(Call::UploadCopy(blobs.to_vec())).await
    }

    /// Reads a blob made by [`Store::put`](aenv_store::Store::put), wherever it is now.
    pub async fn read_small(&self, blob: &BlobId) -> Result<Vec<u8>> {
        self.read(Call::ReadSmall(blob.clone())).await
    }

    /// [Forgets](Disks::forget) blobs, ends their uploads, and deletes them here, in the cache and
    /// in the shared store. One that is nowhere counts as deleted.
    pub async fn remove(&self, blobs: &[BlobId]) -> Result<()> {
        self.perform(Call::Remove(blobs.to_vec())).await
    }

    /// Deletes the copies in the shared store and the cache, and leaves local files.
    pub async fn remove_stored(&self, blobs: &[BlobId]) -> Result<()> {
        self.perform(Call::RemoveStored(blobs.to_vec())).await
    }

    /// Lists every blob, whether it is local or in the shared store.
    pub async fn list(&self) -> Result<Vec<Listed>> {
        self.listed(Call::List).await
    }

    /// Lists the local blobs. It makes no request, so it does not say which are also uploaded.
    pub async fn list_local(&self) -> Result<Vec<Listed>> {
        self.listed(Call::ListLocal).await
    }

    async fn listed(&self, call: Call) -> Result<Vec<Listed>> {
        match self.ask(call).await? {
            Answer::Listed(blobs) => Ok(blobs),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// Measures the space in use. It looks at every local blob, but not at the shared store.
    pub async fn usage(&self) -> Result<Usage> {
        match self.ask(Call::Usage).await? {
            Answer::Usage(usage) => Ok(usage),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// Reads the blob whole, past the cache, and checks it. For a link that includes its digest.
    pub async fn verify(&self, blob: &BlobId) -> Result<()> {
        self.perform(Call::Verify(blob.clone())).await
    }

    /// Makes the local layer `into`, which reads as `layers` do. `bottom` says that nothing will be
    /// below it. It is not synced.
    pub async fn merge(&self, layers: &[BlobId], into: &BlobId, bottom: bool) -> Result<()> {
        self.perform(Call::Merge { layers: layers.to_vec(), into: into.clone(), bottom }).await
    }

    /// Writes a blob's plain bytes, or for a link those of its target.
    pub async fn copy_out(&self, blob: &BlobId, path: &Path) -> Result<()> {
        self.perform(Call::CopyOut { blob: blob.clone(), path: absolute(path) }).await
    }

    /// Writes `layers`, bottom first, as a sparse file of `size` bytes.
    pub async fn flatten(&self, layers: &[BlobId], size: u64, path: &Path) -> Result<()> {
        self.perform(Call::Flatten { layers: layers.to_vec(), size, path: absolute(path) }).await
    }

    /// Writes the [merge](Disks::merge) of `layers` as a blob for other overlaybd programs, of a
    /// disk of at least `size` bytes. The same arguments give the same bytes.
    pub async fn export_overlaybd(
        &self,
        layers: &[BlobId],
        bottom: bool,
        size: u64,
        uuid: &BlobId,
        path: &Path,
    ) -> Result<Descriptor> {
        let (layers, uuid, path) = (layers.to_vec(), uuid.clone(), absolute(path));
        match self.ask(Call::Overlaybd { layers, bottom, size, uuid, path }).await? {
            Answer::Descriptor { size, digest } => Ok(Descriptor { size, digest }),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// Opens `layers`, and gives the size in bytes of the disk that they describe.
    pub async fn stack_size(&self, layers: &[BlobId]) -> Result<u64> {
        match self.ask(Call::StackSize(layers.to_vec())).await? {
            Answer::Size(size) => Ok(size),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// Makes `blob` stand for `target`, durably. If it does already, `target` becomes the first way
    /// to reach those bytes. Logins stay on this machine.
    pub async fn link(&self, blob: &BlobId, target: RemoteBlob) -> Result<()> {
        self.perform(Call::Link(blob.clone(), target)).await
    }

    /// Returns the remote blob that `blob` stands for, if it is a link.
    pub async fn linked(&self, blob: &BlobId) -> Result<Option<RemoteBlob>> {
        match self.ask(Call::Linked(blob.clone())).await? {
            Answer::Linked(target) => Ok(target),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// Starts recording which chunks of `blobs` are read. Pages that the kernel has cached for a
    /// [shared](Disks::shared) file are not read again, and so are not recorded.
    pub async fn start_trace(&self, blobs: &[BlobId]) -> Result<Trace> {
        let mut connection = self.pool.living().await.take().await?;
        connection.call(&Request::Storage(Call::StartTrace(blobs.to_vec()))).await??;
        Ok(Trace(connection))
    }

    /// Fetches what the cache lacks of the chunks in a trace, up to half of the cache.
    pub async fn prefetch(&self, trace: &BlobId) -> Result<()> {
        self.perform(Call::Prefetch(trace.clone())).await
    }

    /// Fetches what the cache lacks of whole blobs, unless they cannot all fit.
    pub async fn warm(&self, blobs: &[BlobId]) -> Result<()> {
        self.perform(Call::Warm(blobs.to_vec())).await
    }

    /// From now on the daemon shares the reading of the shared store with the `live` nodes.
    pub async fn set_peers(&self, membership: &Membership, live: &[Peer]) -> Result<()> {
        self.perform(Call::SetPeers(membership.clone(), live.to_vec())).await
    }

    /// Reads the portion of a blob that another node has asked for.
    pub async fn serve(&self, blob: BlobId, portion: Portion) -> Result<Vec<u8>> {
        self.read(Call::Serve(blob, portion)).await
    }

    /// Lists the blobs of which the cache has anything, or that have a login here.
    pub async fn cached(&self) -> Result<Vec<BlobId>> {
        match self.ask(Call::Cached).await? {
            Answer::Blobs(blobs) => Ok(blobs),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// Drops blobs from the cache, with their logins.
    pub async fn evict(&self, blobs: &[BlobId]) -> Result<()> {
        self.perform(Call::Evict(blobs.to_vec())).await
    }

    async fn read(&self, call: Call) -> Result<Vec<u8>> {
        match self.ask(call).await? {
            Answer::Bytes { bytes, .. } => Ok(bytes),
            _ => Err(DisksError::Unexpected),
        }
    }

    async fn perform(&self, call: Call) -> Result<()> {
        self.ask(call).await.map(drop)
    }

    async fn ask(&self, call: Call) -> Result<Answer> {
        match self.pool.call(&Request::Storage(call)).await? {
            Reply::Storage(answer) => Ok(answer),
            _ => Err(DisksError::Unexpected),
        }
    }
}
