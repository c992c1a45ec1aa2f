//! The loop of a sandbox's task.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicI64;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use aenv_types::sandbox::{Journal, LogLevel, OnTimeout, Sandbox};
use aenv_types::{SandboxId, Team, Time, causes, now};
use futures_util::FutureExt;
use tokio::sync::{mpsc, watch};

use super::faults::Pending;
use super::live::Notes;
use super::queue::{Command, Tasks};
use super::{CommandError, Keep, Live};
use crate::guest::Guest;
use crate::host::Host;
use crate::{AgentError, End};

/// How long to wait before trying again what a timeout called for.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub(super) type Result<T> = std::result::Result<T, CommandError>;

#[derive(Debug)]
pub(super) struct Task {
    pub id: SandboxId,
    pub host: Arc<Host>,
    pub run: Option<Running>,
    pub pending: Option<Pending>,
    pub view: watch::Sender<Option<Live>>,
    /// Its record, while it is asleep.
    pub sleeper: watch::Sender<Option<Arc<Sandbox>>>,
    pub notes: Arc<Notes>,
    /// Is set before it starts a guest.
    pub team: Arc<OnceLock<Team>>,
}

#[derive(Debug)]
pub(super) struct Running {
    /// The same as the catalog has.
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
            let vmm = self
                .run
                .as_ref()
                .map(|run| (Arc::clone(&run.sandbox), run.guest.process().killer()));
            let (sandbox, kill) = vmm.unzip();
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
        if let Some(run) = &mut self.run {
            // This waits for the guest, so it comes after the reply to the capture.
            if run.guest.is_behind() {
                run.guest.set_clock().await;
            }
            let left = (run.due - now()).to_std().unwrap_or_default();
            return tokio::select! {
                biased;
                () = self.host.lapse_of(&run.sandbox) => Some(Box::new(|task| task.lapse().boxed())),
                end = run.guest.stopped() => Some(Box::new(|task| task.lose(end).boxed())),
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
        let asleep_until = self.sleeper.borrow().as_ref().map(|sandbox| sandbox.end_at);
        if let Some(end) = asleep_until {
            return tokio::select! {
                biased;
                () = tokio::time::sleep((end - now()).to_std().unwrap_or_default()) => {
                    // If this fails, the catalog still has it as due.
                    self.sleeper.send_replace(None);
                    Some(Box::new(|task| task.act_when_due().map(drop).boxed()))
                }
                command = commands.recv() => command,
            };
        }
        tasks.next_or_retire(&self.id, commands)
    }

    /// The sandbox as it is recorded.
    pub async fn sandbox(&self) -> Result<Arc<Sandbox>> {
        match (&self.run, &self.pending) {
            (Some(run), _) => Ok(Arc::clone(&run.sandbox)),
            // The record has it as running, and its last capture would pass for its present state.
            (None, Some(Pending::Loss(why))) => {
                Err(CommandError::Unhealthy(AgentError::Ended(why.clone())))
            }
            (None, _) => {
                let sandbox = self.host.config.catalog.sandboxes.get_own(&self.id).await?;
                sandbox.map(Arc::new).ok_or(CommandError::NotFound)
            }
        }
    }

    /// Its run, for which it is woken if it is asleep, or why it has none.
    pub async fn running(&mut self) -> Result<&mut Running> {
        if self.run.is_none() && self.sandbox().await?.is_asleep() {
            Box::pin(self.rouse()).await?;
        }
        self.run.as_mut().ok_or(CommandError::Paused)
    }

    /// Lets traffic in without the queue.
    pub fn publish(&self) {
        self.view.send_replace(self.run.as_ref().map(|run| Live {
            sandbox: Arc::clone(&run.sandbox),
            route: run.guest.route().clone(),
            default_user: run.guest.default_user().into(),
            pid: run.guest.process().pid(),
            watched: Arc::clone(run.guest.watched()),
            first_bytes: run.first_bytes,
            notes: Arc::clone(&self.notes),
            sampled_until: Arc::clone(&run.sampled_until),
        }));
    }

    pub fn end_run(&mut self, why: End) {
        self.view.send_replace(None);
        if let Some(run) = self.run.take() {
            run.guest.end(why);
        }
    }

    /// Forgets the sandbox, and only then ends its guest.
    pub async fn remove(&mut self, why: End) -> Result<()> {
        let (since, final_records) = (Instant::now(), self.final_records(&why).await);
        let team_with_state = final_records.last_state.as_ref().map(|last| last.team.clone());
        let garbage =
            match self.host.config.catalog.sandboxes.end(&self.id, &why, final_records).await {
                Ok(garbage) => garbage,
                Err(error) => {
                    if self.run.as_ref().is_some_and(|run| run.guest.is_stopped()) {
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
        self.end_run(why);
        self.sleeper.send_replace(None);
        self.host.config.volumes.forget(&self.id);
        *self.notes.journal() = Journal::default();
        self.host.snapshots.queue.delete(garbage.ok_or(CommandError::NotFound)?);
        if let Some(team) = team_with_state {
            self.trim_last_states(&team).await;
        }
        Ok(())
    }

    async fn time_out(&mut self) {
        let Some(run) = &mut self.run else { return };
        run.due = now() + RETRY_AFTER;
        let action = run.sandbox.settings.on_timeout;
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
        let mut journal = self.host.config.catalog.sandboxes.journal(&self.id).await?;
        journal.append(self.unsaved_journal().await);
        Ok(journal)
    }

    pub async fn save_notes(&self) {
        if *self.notes.journal() == Journal::default() {
            return;
        }
        let save = async {
            Ok(self
                .host
                .config
                .catalog
                .sandboxes
                .set_journal(&self.id, &self.journal().await?)
                .await?)
        };
        if let Err::<(), CommandError>(error) = save.await {
            tracing::warn!(sandbox = %self.id, "cannot save its log: {}", causes(&error));
        }
        *self.notes.journal() = Journal::default();
    }
}
