//! The loop of a sandbox's task.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicI64;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use aenv_types::sandbox::{Journal, LogLevel, OnTimeout, Sandbox};
use aenv_types::{SandboxId, Team, Time, causes, now};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, watch};

use super::live::Notes;
use super::queue::Tasks;
use super::{CommandError, Live};
use crate::guest::Guest;
use crate::host::Host;
use crate::{AgentError, End};

/// How long to wait before trying again what a timeout called for.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub(super) type Result<T> = std::result::Result<T, CommandError>;
pub(super) type Command = Box<dyn for<'a> FnOnce(&'a mut Task) -> BoxFuture<'a, ()> + Send>;

/// What a capture keeps: memory and disk, or the disk alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Everything,
    Disk,
}

/// What a task has yet to do about a guest that was lost.
#[derive(Debug)]
pub(super) enum Pending {
    /// To record the loss, which failed: the disk was full, or the database away.
    Loss(End),
    /// To restore the last capture. If that fails, the next request tries again.
    Return,
}

#[derive(Debug)]
pub(super) struct Task {
    pub id: SandboxId,
    pub host: Arc<Host>,
    pub period: Option<RunningPeriod>,
    pub pending: Option<Pending>,
    pub live: watch::Sender<Option<Live>>,
    /// The sandbox's record, while it is asleep.
    pub asleep: watch::Sender<Option<Arc<Sandbox>>>,
    pub notes: Arc<Notes>,
    /// The sandbox's team, which is set before a guest starts.
    pub team: Arc<OnceLock<Team>>,
}

#[derive(Debug)]
pub(super) struct RunningPeriod {
    /// The record as the catalog has it.
    pub sandbox: Arc<Sandbox>,
    pub guest: Guest,
    /// The sandbox's end, or later if acting on that has failed.
    pub due: Time,
    pub sampled_until: Arc<AtomicI64>,
    pub first_bytes: u64,
}

impl Task {
    pub async fn work(mut self, mut commands: mpsc::UnboundedReceiver<Command>, tasks: Tasks) {
        let host = Arc::clone(&self.host);
        while let Some(command) = self.next(&mut commands, &tasks).await {
            self.record_pending_loss().await;
            let sandbox = self.period.as_ref().map(|period| Arc::clone(&period.sandbox));
            let kill = self.period.as_ref().map(|period| period.guest.process().killer());
            // A bug met by one command must not strand the guest, or the commands behind it.
            let work = AssertUnwindSafe(command(&mut self)).catch_unwind();
            let vmm = sandbox.as_deref().zip(kill);
            if host.killing_at_lapse(vmm, work).await.is_err() {
                self.lose(End::PlatformFault("its task panicked".into())).await;
            }
        }
    }

    async fn next(
        &mut self,
        commands: &mut mpsc::UnboundedReceiver<Command>,
        tasks: &Tasks,
    ) -> Option<Command> {
        if let Some(period) = &mut self.period {
            // This waits for the guest, so it comes after the reply to the capture.
            if period.guest.is_behind() {
                period.guest.set_clock().await;
            }
            let left = (period.due - now()).to_std().unwrap_or_default();
            return tokio::select! {
                biased;
                () = self.host.lapse_of(&period.sandbox) => Some(Box::new(|task| task.lapse().boxed())),
                end = period.guest.stopped() => Some(Box::new(|task| task.lose(end).boxed())),
                () = tokio::time::sleep(left) => Some(Box::new(|task| task.time_out().boxed())),
                command = commands.recv() => command,
            };
        }
        if self.pending.is_some() && !tasks.is_stopping() {
            return self.next_while_pending(commands).await;
        }
        if commands.is_empty() {
            self.save_notes().await;
        }
        let asleep_until = self.asleep.borrow().as_ref().map(|sandbox| sandbox.end_at);
        if let Some(end) = asleep_until {
            return tokio::select! {
                biased;
                () = tokio::time::sleep((end - now()).to_std().unwrap_or_default()) => {
                    // If this fails, the catalog still has it as due.
                    self.asleep.send_replace(None);
                    Some(Box::new(|task| task.act_when_due().map(drop).boxed()))
                }
                command = commands.recv() => command,
            };
        }
        tasks.next_or_retire(&self.id, commands)
    }

    /// The sandbox as it is recorded.
    pub async fn sandbox(&self) -> Result<Arc<Sandbox>> {
        match (&self.period, &self.pending) {
            (Some(period), _) => Ok(Arc::clone(&period.sandbox)),
            // The record has it as running, and its last capture would pass for its present state.
            (None, Some(Pending::Loss(why))) => {
                Err(CommandError::Unhealthy(AgentError::Ended(why.clone())))
            }
            (None, _) => {
                let sandbox = self.host.catalog().sandboxes.get_own(&self.id).await?;
                sandbox.map(Arc::new).ok_or(CommandError::NotFound)
            }
        }
    }

    /// Returns the running period, after waking the sandbox if it is asleep.
    pub async fn running(&mut self) -> Result<&mut RunningPeriod> {
        if self.period.is_none() && self.sandbox().await?.is_asleep() {
            Box::pin(self.end_sleep()).await?;
        }
        self.period.as_mut().ok_or(CommandError::Paused)
    }

    /// Publishes the way into the guest, so that traffic bypasses the queue.
    pub fn publish(&self) {
        self.live.send_replace(self.period.as_ref().map(|period| Live {
            sandbox: Arc::clone(&period.sandbox),
            route: period.guest.route().clone(),
            default_user: period.guest.default_user().into(),
            platform: Arc::clone(&period.guest.platform),
            meter: period.guest.process().meter().clone(),
            watched: Arc::clone(&period.guest.watched),
            first_bytes: period.first_bytes,
            notes: Arc::clone(&self.notes),
            sampled_until: Arc::clone(&period.sampled_until),
        }));
    }

    pub fn end_period(&mut self, why: End) {
        self.live.send_replace(None);
        if let Some(period) = self.period.take() {
            period.guest.end(why);
        }
    }

    /// Forgets the sandbox, and only then ends its guest.
    pub async fn remove(&mut self, why: End) -> Result<()> {
        let (since, final_records) = (Instant::now(), self.final_records(&why).await);
        let team_with_state = final_records.last_state.as_ref().map(|last| last.team.clone());
        let garbage = match self.host.catalog().sandboxes.end(&self.id, &why, final_records).await {
            Ok(garbage) => garbage,
            Err(error) => {
                if self.period.as_ref().is_some_and(|period| period.guest.is_stopped) {
                    Box::pin(self.proceed(since)).await;
                }
                return Err(error.into());
            }
        };
        let (garbage, ended) = garbage.unzip();
        if let Some(ended) = ended.flatten() {
            let (cause, blame) = (ended.cause, ended.blame());
            tracing::info!(sandbox = %self.id, cause = cause.name(), fault = blame.name(), "ended");
            self.host.metrics.count_end(cause, blame);
        }
        self.end_period(why);
        self.asleep.send_replace(None);
        self.host.config.volumes.forget(&self.id);
        *self.notes.journal() = Journal::default();
        self.host.snapshots.queue.delete(garbage.ok_or(CommandError::NotFound)?);
        if let Some(team) = team_with_state {
            self.trim_last_states(&team).await;
        }
        Ok(())
    }

    async fn time_out(&mut self) {
        let Some(period) = &mut self.period else { return };
        period.due = now() + RETRY_AFTER;
        let action = period.sandbox.settings.on_timeout;
        if let Err(error) = self.act_on_timeout(action).await {
            self.report("cannot act on its timeout", &error);
        }
    }

    pub async fn act_on_timeout(&mut self, action: OnTimeout) -> Result<()> {
        match action {
            OnTimeout::Kill => self.remove(End::TimedOut).await,
            OnTimeout::Pause => self.pause(Keep::Everything).await,
            OnTimeout::PauseDisk => self.pause(Keep::Disk).await,
        }
    }

    /// Writes a failure to the server's log and to the sandbox's own.
    pub fn report(&self, what: &str, error: &CommandError) {
        let message = format!("{what}: {}", causes(error));
        tracing::warn!(sandbox = %self.id, "{message}");
        self.notes.log(LogLevel::Error, &message);
    }

    pub async fn journal(&self) -> Result<Journal> {
        let mut journal = self.host.catalog().sandboxes.journal(&self.id).await?;
        journal.append(self.unsaved_journal().await);
        Ok(journal)
    }

    pub async fn save_notes(&self) {
        if *self.notes.journal() == Journal::default() {
            return;
        }
        let save = async {
            let journal = self.journal().await?;
            Ok(self.host.catalog().sandboxes.set_journal(&self.id, &journal).await?)
        };
        if let Err::<(), CommandError>(error) = save.await {
            tracing::warn!(sandbox = %self.id, "cannot save its log: {}", causes(&error));
        }
        *self.notes.journal() = Journal::default();
    }
}
