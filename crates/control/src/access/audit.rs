//! The audit log. A request only queues its entry, and one task writes the queue in batches.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use aenv_catalog::{AuditFilter, Catalog, Page, PageRequest};
use aenv_types::access::{AuditEntry, Caller, Need};
use aenv_types::causes;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::rate::Bucket;
use super::{Gate, require};
use crate::Result;

/// How many entries may wait while the database is slow or down.
const MOST_QUEUED: usize = 65_536;
/// A batch holds SQLite's one writer, which a start needs too.
const MOST_IN_BATCH: usize = 256;
const GATHER_FOR: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const TRIM_EVERY: Duration = Duration::from_secs(60);
/// Anybody can send a wrong key, and must not fill the queue that way.
const STRANGERS_PER_SECOND: u32 = 20;

#[derive(Debug)]
enum Message {
    Entry(Box<AuditEntry>),
    Flush(oneshot::Sender<()>),
}

#[derive(Debug)]
pub(super) struct Audit {
    queue: mpsc::Sender<Message>,
    dropped: AtomicU64,
    strangers: Mutex<Bucket>,
}

impl Audit {
    pub fn start(catalog: Catalog, kept: u32) -> Self {
        let (queue, messages) = mpsc::channel(MOST_QUEUED);
        tokio::spawn(write(catalog, messages, kept));
        Self { queue, dropped: AtomicU64::new(0), strangers: Mutex::default() }
    }

    fn record(&self, entry: AuditEntry) {
        let may_pass = entry.status != Some(401) || {
            let mut strangers = self.strangers.lock();
            strangers.take(STRANGERS_PER_SECOND, Instant::now())
        };
        match self.queue.try_reserve().ok().filter(|_| may_pass) {
            Some(place) => {
                let dropped_before = self.dropped.swap(0, Ordering::Relaxed);
                place.send(Message::Entry(AuditEntry { dropped_before, ..entry }.into()));
            }
            None => drop(self.dropped.fetch_add(1, Ordering::Relaxed)),
        }
    }

    pub async fn flush(&self) {
        let (done, written) = oneshot::channel();
        let _ = self.queue.send(Message::Flush(done)).await;
        let _ = written.await;
    }
}

async fn write(catalog: Catalog, mut messages: mpsc::Receiver<Message>, kept: u32) {
    let (mut grown, mut trimmed) = (BTreeSet::new(), None::<Instant>);
    while let Some((batch, waiter)) = gather(&mut messages).await {
        while let Err(error) = catalog.audit.append(&batch).await {
            tracing::warn!("cannot write the audit log, and will try again: {}", causes(&error));
            tokio::time::sleep(RETRY_AFTER).await;
        }
        grown.extend(batch.into_iter().map(|entry| entry.team));
        if !grown.is_empty() && trimmed.is_none_or(|at| at.elapsed() > TRIM_EVERY) {
            for team in std::mem::take(&mut grown) {
                if let Err(error) = catalog.audit.trim(team.as_ref(), kept).await {
                    tracing::warn!("cannot trim the audit log: {}", causes(&error));
                }
            }
            trimmed = Some(Instant::now());
        }
        drop(waiter);
    }
}

/// A batch, and whoever waits for it to be written.
async fn gather(
    messages: &mut mpsc::Receiver<Message>,
) -> Option<(Vec<AuditEntry>, Option<oneshot::Sender<()>>)> {
    let (mut batch, mut next) = (Vec::new(), messages.recv().await?);
    let until = tokio::time::Instant::now() + GATHER_FOR;
    loop {
        match next {
            Message::Entry(entry) => batch.push(*entry),
            Message::Flush(waiter) => return Some((batch, Some(waiter))),
        }
        if batch.len() == MOST_IN_BATCH {
            return Some((batch, None));
        }
        match tokio::time::timeout_at(until, messages.recv()).await {
            Ok(Some(message)) => next = message,
            _ => return Some((batch, None)),
        }
    }
}

impl Gate {
    pub fn record(&self, entry: AuditEntry) {
        self.0.audit.record(entry);
    }

    /// Reads the audit log, including every request that this server has answered so far.
    pub async fn audit(
        &self,
        caller: &Caller,
        filter: &AuditFilter,
        page: &PageRequest,
    ) -> Result<Page<AuditEntry>> {
        require(caller, Need::Admin)?;
        self.flush().await;
        Ok(self.0.catalog.audit.list(filter, page).await?)
    }
}
