//! The table of a node's tasks, and the queue of each.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use aenv_types::sandbox::Sandbox;
use aenv_types::{SandboxId, Team};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::Instrument;

use super::task::{Command, Result, Task};
use super::{CommandError, Live};
use crate::host::Host;

/// The sandboxes that a stop could not pause.
#[derive(Clone, Copy, Debug)]
pub struct Stopped {
    pub lost: usize,
    /// If there are any, the process must exit without dropping anything, as after `Node::leave`.
    pub left_running: usize,
}

#[derive(Debug)]
struct Handle {
    queue: mpsc::UnboundedSender<Command>,
    live: watch::Receiver<Option<Live>>,
    asleep: watch::Receiver<Option<Arc<Sandbox>>>,
    team: Arc<OnceLock<Team>>,
}

#[derive(Debug, Default)]
struct Table {
    handles: HashMap<SandboxId, Handle>,
    stopping: bool,
}

/// The tasks of a node's sandboxes.
#[derive(Clone, Debug)]
pub(crate) struct Tasks {
    host: Arc<Host>,
    table: Arc<Mutex<Table>>,
}

impl Tasks {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, table: Arc::default() }
    }

    /// Returns `None` unless the sandbox is running and not about to pause.
    pub fn live(&self, id: &SandboxId) -> Option<Live> {
        self.table.lock().handles.get(id)?.live.borrow().clone()
    }

    pub fn all_live(&self) -> Vec<Live> {
        let table = self.table.lock();
        table.handles.values().filter_map(|handle| handle.live.borrow().clone()).collect()
    }

    /// The sandboxes that are running or asleep.
    pub fn unpaused(&self) -> Vec<Arc<Sandbox>> {
        let either = |handle: &Handle| {
            let live = handle.live.borrow().as_ref().map(|live| Arc::clone(&live.sandbox));
            live.or_else(|| handle.asleep.borrow().clone())
        };
        self.table.lock().handles.values().filter_map(either).collect()
    }

    /// The team's sandboxes that have a guest or may be starting one.
    pub fn ids_of(&self, team: &Team) -> Vec<SandboxId> {
        let table = self.table.lock();
        let own = table.handles.iter().filter(|(_, handle)| handle.team.get() == Some(team));
        own.map(|(id, _)| id.clone()).collect()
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
        let mut table = self.table.lock();
        let reply = (!table.stopping).then(|| {
            let handle = table.handles.entry(id.clone()).or_insert_with(|| self.spawn(id));
            // What it logs has the id of the request too.
            let span = tracing::error_span!("sandbox", sandbox = %id);
            send(handle, move |task| work(task).instrument(span).boxed())
        });
        async { reply.ok_or(CommandError::Stopping)?.await.unwrap_or(Err(CommandError::Crashed)) }
    }

    /// Refuses all later commands, and pauses every sandbox that it can.
    pub async fn stop(&self) -> Stopped {
        let paused = self.close(|task| task.pause_to_stop().boxed()).await;
        let count = |outcome| paused.iter().filter(|it| **it == outcome).count();
        Stopped { lost: count(None), left_running: count(Some(false)) }
    }

    /// Refuses all later commands, and waits for the earlier ones. Guests run on.
    pub async fn leave(&self) {
        self.close(|task| task.save_notes().map(Ok).boxed()).await;
    }

    /// Returns what `last` gave for each task, or `None` where it failed.
    async fn close<T: Send + 'static>(
        &self,
        last: for<'a> fn(&'a mut Task) -> BoxFuture<'a, Result<T>>,
    ) -> Vec<Option<T>> {
        let replies: Vec<_> = {
            let mut table = self.table.lock();
            table.stopping = true;
            table.handles.values().map(|handle| send(handle, last)).collect()
        };
        let replies = futures_util::future::join_all(replies).await;
        replies.into_iter().map(|reply| reply.ok()?.ok()).collect()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.table.lock().stopping
    }

    /// A task's next command. If it has none, it is taken off the table.
    pub(super) fn next_or_retire(
        &self,
        id: &SandboxId,
        commands: &mut mpsc::UnboundedReceiver<Command>,
    ) -> Option<Command> {
        let mut table = self.table.lock();
        let command = commands.try_recv().ok();
        if command.is_none() {
            table.handles.remove(id);
        }
        command
    }

    fn spawn(&self, id: &SandboxId) -> Handle {
        let (queue, commands) = mpsc::unbounded_channel();
        let (live, live_seen) = watch::channel(None);
        let (asleep, asleep_seen) = watch::channel(None);
        let host = Arc::clone(&self.host);
        let (id, notes, team) = (id.clone(), Arc::default(), Arc::default());
        let handle =
            Handle { queue, live: live_seen, asleep: asleep_seen, team: Arc::clone(&team) };
        let task = Task { id, host, period: None, pending: None, live, asleep, notes, team };
        self.host.tasks.spawn(task.work(commands, self.clone()));
        handle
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
