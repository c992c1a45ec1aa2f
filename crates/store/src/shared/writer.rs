//! Writing one object: in one request if it is small, or else in parts, a few at a time.

use std::collections::VecDeque;
use std::mem;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use aenv_types::BlobId;
use bytes::Bytes;

use super::objects::{Draft, ObjectError};
use super::{Shared, name};
use crate::Result;
use crate::chunk::in_memory;

const SMALLEST_PART: u64 = 8 << 20;
/// S3 takes 10,000, and a packed blob can be a little larger than the plain one.
const MOST_PARTS: u64 = 9000;
const PARTS_AT_ONCE: usize = 3;
const ABORT_LIMIT: Duration = Duration::from_secs(2);

pub(crate) struct Writer<'scope, 'env> {
    shared: &'env Shared,
    id: &'env BlobId,
    scope: &'scope Scope<'scope, 'env>,
    /// The size of every part but the last, as some services want them equal.
    part_size: usize,
    pending: Vec<u8>,
    draft: Option<Draft>,
    sending: VecDeque<ScopedJoinHandle<'scope, Result<String, ObjectError>>>,
    receipts: Vec<String>,
}

impl Shared {
    /// Stores what `write` writes, about `size` bytes at most. After a failure nothing is stored.
    pub(crate) fn put<T>(
        &self,
        id: &BlobId,
        size: u64,
        write: impl FnOnce(&mut Writer) -> Result<T>,
    ) -> Result<T> {
        let (outcome, draft) = thread::scope(|scope| {
            let mut writer = Writer {
                shared: self,
                id,
                scope,
                part_size: in_memory(SMALLEST_PART.max(size / MOST_PARTS)),
                pending: Vec::new(),
                draft: None,
                sending: VecDeque::new(),
                receipts: Vec::new(),
            };
            let outcome = write(&mut writer).and_then(|value| {
                writer.finish().map_err(|error| self.blob_error("upload", id, error))?;
                Ok(value)
            });
            (outcome, writer.draft)
        });
        if let (Err(_), Some(draft)) = (&outcome, draft) {
            let abort =
                async { tokio::time::timeout(ABORT_LIMIT, self.objects().abort(&draft)).await };
            // The first failure is the one to report.
            let _ = self.network.block_on(abort);
        }
        outcome
    }
}

impl Writer<'_, '_> {
    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.pending.extend_from_slice(bytes);
        while self.pending.len() > self.part_size {
            let rest = self.pending.split_off(self.part_size);
            let part = mem::replace(&mut self.pending, rest);
            self.send(part.into())
                .map_err(|error| self.shared.blob_error("upload", self.id, error))?;
        }
        Ok(())
    }

    fn send(&mut self, part: Bytes) -> Result<(), ObjectError> {
        let shared = self.shared;
        let begin = || shared.change(|| shared.objects().begin(&name(self.id)));
        let draft = self.draft.clone().map_or_else(begin, Ok)?;
        self.draft = Some(draft.clone());
        self.wait_until(PARTS_AT_ONCE - 1)?;
        let index = self.receipts.len() + self.sending.len();
        let offset = index as u64 * self.part_size as u64;
        let send = move || {
            let sent =
                shared.change(|| shared.objects().put_part(&draft, index, offset, part.clone()));
            sent.inspect(|_| shared.network.uploaded.add(part.len()))
        };
        let thread = thread::Builder::new().name("store-upload".into());
        let thread = thread.spawn_scoped(self.scope, send);
        self.sending.push_back(thread.map_err(|error| ObjectError::Failed(error.to_string()))?);
        Ok(())
    }

    /// Waits until at most this many parts are on their way.
    fn wait_until(&mut self, sending: usize) -> Result<(), ObjectError> {
        while self.sending.len() > sending
            && let Some(oldest) = self.sending.pop_front()
        {
            let receipt = oldest.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            self.receipts.push(receipt?);
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<(), ObjectError> {
        let (shared, last) = (self.shared, Bytes::from(mem::take(&mut self.pending)));
        let Some(draft) = self.draft.clone() else {
            shared.change(|| shared.objects().put(&name(self.id), last.clone()))?;
            shared.network.uploaded.add(last.len());
            return Ok(());
        };
        self.send(last)?;
        self.wait_until(0)?;
        shared.change(|| shared.objects().complete(&draft, self.receipts.clone()))
    }
}
