//! The queue and the loop of a sandbox's task.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicI64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aenv_types::sandbox::{Journal, LogLevel, OnTimeout, Sandbox};
use aenv_types::{SandboxId, Time, causes, now};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, oneshot, watch};

use super::live::Notes;
use super::{CommandError, Keep, Live};
use crate::End;
use crate::guest::Guest;
use crate::parts::Parts;

/// How long to wait before trying again what a timeout called for.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub(super) type Result<T> = std::result::Result<T, CommandError>;
type Command = Box<dyn for<'a> FnOnce(&'a mut Task) -> BoxFuture<'a, ()> + Send>;

#[derive(Debug)]
struct Handle {
    queue: mpsc::UnboundedSender<Command>,
    live: watch::Receiver<Option<Live>>,
    asleep: watch::Receiver<Option<Arc<Sandbox>>>,
}

#[derive(Debug, Default)]
struct Table {
    handles: HashMap<SandboxId, Handle>,
    stopping: bool,
}

/// The tasks of a node's sandboxes.
#[derive(Clone, Debug)]
pub(crate) struct Tasks {
    parts: Arc<Parts>,
    table: Arc<Mutex<Table>>,
}

impl Tasks {
    pub fn new(parts: Arc<Parts>) -> Self {
        Self { parts, table: Arc::default() }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` unless it is running and not about to pause.
    pub fn live(&self, id: &SandboxId) -> Option<Live> {
        self.table().handles.get(id)?.live.borrow().clone()
    }

    pub fn all_live(&self) -> Vec<Live> {
        self.table().handles.values().filter_map(|handle| handle.live.borrow().clone()).collect()
    }

    /// The sandboxes that are running or asleep.
    pub fn unpaused(&self) -> Vec<Arc<Sandbox>> {
        let either = |handle: &Handle| {
            let live = handle.live.borrow().as_ref().map(|live| Arc::clone(&live.sandbox));
            live.or_else(|| handle.asleep.borrow().clone())
        };
        self.table().handles.values().filter_map(either).collect()
    }

    pub fn ids(&self) -> Vec<SandboxId> {
        self.table().handles.keys().cloned().collect()
    }

    /// Queues `work` at once, and gives a future of its result.
    pub(super) fn call<T: Send + 'static, W>(
        &self,
        id: &SandboxId,
        work: W,
    ) -> impl Future<Output = Result<T>> + use<T, W>
    where
        W: for<'a> FnOnce(&'a mut Task) -> BoxFuture<'a, Result<T>> + Send + 'static,
    {
        let mut table = self.table();
        let reply = (!table.stopping).then(|| {
            let handle = table.handles.entry(id.clone()).or_insert_with(|| self.spawn(id));
            send(handle, work)
        });
        async { reply.ok_or(CommandError::Stopping)?.await.unwrap_or(Err(CommandError::Crashed)) }
    }

    /// Refuses all later commands, pauses every sandbox, and returns how many were lost instead.
    pub async fn stop(&self) -> usize {
        let replies: Vec<_> = {
            let mut table = self.table();
            table.stopping = true;
            table
                .handles
                .values()
                .map(|handle| send(handle, |task| task.pause_to_stop().boxed()))
                .collect()
        };
        let replies = futures_util::future::join_all(replies).await;
        replies.iter().filter(|reply| !matches!(reply, Ok(Ok(())))).count()
    }

    fn spawn(&self, id: &SandboxId) -> Handle {
        let (queue, commands) = mpsc::unbounded_channel();
        let (view, live) = watch::channel(None);
        let (sleeper, asleep) = watch::channel(None);
        let parts = Arc::clone(&self.parts);
        let task = Task { id: id.clone(), parts, run: None, view, sleeper, notes: Arc::default() };
        self.parts.tasks.spawn(task.work(commands, self.clone()));
        Handle { queue, live, asleep }
    }
}

fn send<T: Send + 'static>(
    handle: &Handle,
    work: impl for<'a> FnOnce(&'a mut Task) -> BoxFuture<'a, Result<T>> + Send + 'static,
) -> oneshot::Receiver<Result<T>> {
    let (reply, receiver) = oneshot::channel();
    // A task leaves the table before it ends, and the caller has the table locked.
    let _ = handle.queue.send(Box::new(move |task| {
        Box::pin(async move {
            let _ = reply.send(work(task).await);
        })
    }));
    receiver
}

#[derive(Debug)]
pub(super) struct Task {
    pub id: SandboxId,
    pub parts: Arc<Parts>,
    pub run: Option<Run>,
    pub view: watch::Sender<Option<Live>>,
    /// Its record, while it is asleep.
    pub sleeper: watch::Sender<Option<Arc<Sandbox>>>,
    pub notes: Arc<Notes>,
}

#[derive(Debug)]
pub(super) struct Run {
    /// The same as the catalog has.
    pub sandbox: Arc<Sandbox>,
    pub guest: Guest,
    /// The sandbox's end, or later if acting on that has failed.
    pub due: Time,
    pub sampled_until: Arc<AtomicI64>,
    pub first_bytes: u64,
}

impl Task {
    async fn work(mut self, mut commands: mpsc::UnboundedReceiver<Command>, tasks: Tasks) {
        while let Some(command) = self.next(&mut commands, &tasks).await {
            // A bug met by one command must not strand the guest, or the commands behind it.
            if AssertUnwindSafe(command(&mut self)).catch_unwind().await.is_err() {
                self.lose(End::PlatformFault("its task panicked".into())).await;
            }
        }
    }

    async fn next(
        &mut self,
        commands: &mut mpsc::UnboundedReceiver<Command>,
        tasks: &Tasks,
    ) -> Option<Command> {
        if let Some(run) = &self.run {
            let left = (run.due - now()).to_std().unwrap_or_default();
            return tokio::select! {
                biased;
                end = run.guest.stopped() => Some(Box::new(|task| task.lose(end).boxed())),
                () = tokio::time::sleep(left) => Some(Box::new(|task| task.time_out().boxed())),
                command = commands.recv() => command,
            };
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
        let mut table = tasks.table();
        let command = commands.try_recv().ok();
        if command.is_none() {
            table.handles.remove(&self.id);
        }
        command
    }

    /// The sandbox as it is recorded.
    pub async fn sandbox(&self) -> Result<Arc<Sandbox>> {
        match &self.run {
            Some(run) => Ok(Arc::clone(&run.sandbox)),
            None => {
                let sandbox = self.parts.config.catalog.sandbox(&self.id).await?;
                sandbox.map(Arc::new).ok_or(CommandError::NotFound)
            }
        }
    }

    /// Its run, for which it is woken if it is asleep, or why it has none.
    pub async fn running(&mut self) -> Result<&mut Run> {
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
            pid: run.guest.process().pid(),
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
        let garbage = self.parts.config.catalog.remove_sandbox(&self.id).await?;
        self.end_run(why);
        self.sleeper.send_replace(None);
        self.parts.config.volumes.forget(&self.id);
        *self.notes.journal() = Journal::default();
        self.parts.keeper.delete(garbage.ok_or(CommandError::NotFound)?);
        Ok(())
    }

    /// Ends a sandbox whose guest cannot go on.
    pub async fn lose(&mut self, why: End) {
        if self.run.is_none() {
            return;
        }
        tracing::warn!(sandbox = %self.id, "{why}");
        if let Err(error) = self.remove(why.clone()).await {
            tracing::error!(sandbox = %self.id, "cannot record its end: {}", causes(&error));
            self.end_run(why);
        }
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
        let mut journal = self.parts.config.catalog.journal(&self.id).await?;
        journal.append(self.notes.journal().clone());
        Ok(journal)
    }

    async fn save_notes(&self) {
        if *self.notes.journal() == Journal::default() {
            return;
        }
        let save = async {
            Ok(self.parts.config.catalog.set_journal(&self.id, &self.journal().await?).await?)
        };
        if let Err::<(), CommandError>(error) = save.await {
            tracing::warn!(sandbox = %self.id, "cannot save its log: {}", causes(&error));
        }
        *self.notes.journal() = Journal::default();
    }
}
