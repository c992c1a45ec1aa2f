//! The task of one build: it does the work, writes the log, and records the end.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use aenv_builder::build::{BuildSession, Log};
use aenv_catalog::{Attempt, CatalogError};
use aenv_types::build::{LogKind, LogLine, State};
use aenv_types::{BuildId, Kind, Refusal, SnapshotId, causes, now};
use tokio::sync::{mpsc, watch};

use super::Builds;
use super::bases::Outcome;
use crate::Result;
use crate::attempts::elsewhere::lock_key;
use crate::jobs::JobSlot;

/// How much of commands' output is logged. A failure still has its last lines.
const MOST_OUTPUT_BYTES: usize = 8 << 20;
/// What a line takes in the catalog besides its text.
const LINE_OVERHEAD: usize = 128;
const LINES_PER_WRITE: usize = 1000;

/// The instructions of a build, which are a Dockerfile or a list of steps.
pub(super) trait Work: Send + Sync + 'static {
    fn perform(
        &self,
        builds: &Builds,
        session: &mut BuildSession,
    ) -> impl Future<Output = Outcome<SnapshotId>> + Send;
}

/// `None` ends the log.
type Lines = mpsc::UnboundedSender<Option<LogLine>>;

fn bounded_log(lines: Lines) -> Log {
    let used = AtomicUsize::new(0);
    Arc::new(move |mut kind, mut text| {
        if kind == LogKind::Output {
            let size = text.len() + LINE_OVERHEAD;
            match used.fetch_add(size, Ordering::Relaxed) {
                before if before > MOST_OUTPUT_BYTES => return,
                before if before + size > MOST_OUTPUT_BYTES => {
                    (kind, text) =
                        (LogKind::Warning, "the log is full, and takes no more output".into());
                }
                _ => {}
            }
        }
        let _ = lines.send(Some(LogLine { time: now(), kind, text }));
    })
}

impl Builds {
    /// Starts the build's task, which goes on whether or not anybody follows it.
    pub(super) async fn launch(
        &self,
        waiting: Attempt,
        slot: JobSlot,
        source: String,
        work: impl Work,
    ) -> Result<()> {
        let control = self.clone();
        // A task, so that a dropped request cannot leave it recorded and not running.
        let launched = tokio::spawn(async move {
            let server = Some(control.builder.builds.server_id().to_owned());
            let attempt =
                Attempt { state: State::Building, server, updated_at: now(), ..waiting.clone() };
            let lock = control.host.locks.try_lock(&lock_key(&attempt.id)).await?;
            if lock.is_none()
                || control.attempts.state_of(&waiting) != State::Waiting
                || !control.catalog.attempts.update(&waiting, &attempt).await?
            {
                let message =
                    format!("the build {} has already had its steps, or has ended", waiting.id);
                return Err(Refusal::new(Kind::Conflict, message));
            }
            let ((sender, lines), (news, listener)) =
                (mpsc::unbounded_channel(), watch::channel(()));
            let id = (attempt.template.clone(), attempt.id.clone());
            let (team, log) = (attempt.team.clone(), bounded_log(sender.clone()));
            let mut session =
                control.builder.builds.begin(team, id, attempt.machine, log, listener);
            tokio::spawn(async move {
                let built = async {
                    let built = work.perform(&control, &mut session).await;
                    session.close();
                    let _ = sender.send(None);
                    built
                };
                let log = control.write_log(&attempt.id, lines, &news);
                let (built, ()) = tokio::select! {
                    ended = async { tokio::join!(built, log) } => ended,
                    never = control.attempts.obey_record(&attempt) => match never {},
                };
                drop(slot);
                if let Err(error) = control.record_end(&attempt, &source, built, &session).await {
                    tracing::error!(build = %attempt.id, "cannot record how it ended: {error}");
                }
                drop(lock);
            });
            Ok(())
        });
        launched.await.map_err(|error| Refusal::new(Kind::Fault, causes(&error)))?
    }

    async fn write_log(
        &self,
        build: &BuildId,
        mut lines: mpsc::UnboundedReceiver<Option<LogLine>>,
        news: &watch::Sender<()>,
    ) {
        let (mut written, mut batch) = (0, Vec::new());
        while lines.recv_many(&mut batch, LINES_PER_WRITE).await > 0 {
            let is_last = batch.contains(&None);
            let batch: Vec<_> = batch.drain(..).flatten().collect();
            match self.catalog.attempts.append_log(build, written, &batch).await {
                Ok(()) => written += u32::try_from(batch.len()).unwrap_or(0),
                Err(error) => tracing::error!(%build, "cannot write its log: {}", causes(&error)),
            }
            news.send_replace(());
            if is_last {
                return;
            }
        }
    }

    async fn record_end(
        &self,
        attempt: &Attempt,
        source: &str,
        built: Outcome<SnapshotId>,
        session: &BuildSession,
    ) -> Result<()> {
        let ended =
            |state, snapshot| Attempt { state, snapshot, updated_at: now(), ..attempt.clone() };
        let recorded = match built {
            Ok(snapshot) => {
                let ready = ended(State::Ready(session.tally()), Some(snapshot.clone()));
                match self.catalog.attempts.publish(attempt, &ready, source, &snapshot).await {
                    Err(CatalogError::OverQuota(over)) => {
                        let failed = ended(State::Failed(Refusal::from(over).into()), None);
                        self.catalog.attempts.update(attempt, &failed).await?
                    }
                    published => published?.map(|garbage| self.queue.delete(garbage)).is_some(),
                }
            }
            Err(failure) => {
                self.catalog.attempts.update(attempt, &ended(State::Failed(failure), None)).await?
            }
        };
        if !recorded && self.catalog.attempts.get(&attempt.id).await?.is_none() {
            // Its template was deleted meanwhile.
            self.builder.builds.forget(&attempt.template);
        }
        Ok(())
    }
}
