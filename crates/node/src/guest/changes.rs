//! Gives a guest that is no VM the disks that a VM would have had, for a capture without its memory.

use std::time::Duration;

use aenv_disks::Export;
use aenv_image::ChangesWriter;
use aenv_types::agent::{CHANGES_PATH, drive_bytes};
use aenv_types::now;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Request;

use super::agent::failed;
use super::route::whole;
use super::{AgentError, CaptureError, Guest};

/// A guest may have written many gigabytes, and may also send bytes for ever.
const LIMIT: Duration = Duration::from_secs(1800);
const SILENCE_LIMIT: Duration = Duration::from_secs(120);

impl Guest {
    /// Returns a copy of each disk with the guest's changes written on it, the root first, or `None`
    /// for a disk that it cannot have changed. The guest's own disks stay as they were at its boot.
    pub(super) async fn write_changes(&mut self) -> Result<Vec<Option<Export>>, CaptureError> {
        self.is_frozen = true;
        let root = self.machine.disk_bytes();
        let mut copies = vec![Some(self.rewrite(0, &self.files.disk, root, Some(root)).await?)];
        for (at, (drive, export)) in self.drives.iter().zip(&self.files.drives).enumerate() {
            copies.push(match drive.writable && !drive.layers.is_empty() {
                true => Some(self.rewrite(1 + at, export, drive_bytes(at), None).await?),
                false => None,
            });
        }
        Ok(copies)
    }

    async fn rewrite(
        &self,
        disk: usize,
        tree: &Export,
        size: u64,
        grown: Option<u64>,
    ) -> Result<Export, CaptureError> {
        // Nothing writes to a tree, so this only lists its layers.
        let layers = tree.seal().await.map_err(CaptureError::Disk)?;
        let copy =
            self.host.config.disks.changes(&layers, size).await.map_err(CaptureError::Disk)?;
        let (mut writer, began) = (ChangesWriter::start(copy.path(), grown).await?, now());
        let sent = tokio::select! {
            biased;
            end = self.stopped() => Err(AgentError::Ended(end)),
            () = tokio::time::sleep(LIMIT) => Err(AgentError::Silent(LIMIT)),
            sent = self.send_changes(disk, &mut writer) => sent,
        };
        if let Err(error) = sent {
            return Err(CaptureError::Flush(self.judge(error, began).await));
        }
        writer.finish().await?;
        Ok(copy)
    }

    async fn send_changes(
        &self,
        disk: usize,
        writer: &mut ChangesWriter,
    ) -> Result<(), AgentError> {
        let request = Request::get(format!("{CHANGES_PATH}?disk={disk}")).body(whole(Bytes::new()));
        let reply = unless_silent(self.route.send_to_agent(request.map_err(failed)?)).await?;
        let (head, mut body) = reply.map_err(failed)?.into_parts();
        if !head.status.is_success() {
            return Err(AgentError::Failed(head.status.to_string()));
        }
        while let Some(frame) = unless_silent(body.frame()).await? {
            let bytes = frame.map_err(failed)?.into_data().unwrap_or_default();
            if writer.write(&bytes).await.is_err() {
                break;
            }
        }
        Ok(())
    }
}

async fn unless_silent<T>(work: impl Future<Output = T>) -> Result<T, AgentError> {
    tokio::time::timeout(SILENCE_LIMIT, work).await.map_err(|_| AgentError::Silent(SILENCE_LIMIT))
}
