//! What can be known of a running sandbox, and done with it, without waiting in its queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use aenv_types::history::Command;
use aenv_types::sandbox::{Journal, LogEntry, LogLevel, Sample, Sandbox};
use aenv_types::{Platform, Time, now};
use aenv_vmm::Meter;
use parking_lot::{Mutex, MutexGuard};

use crate::Route;
use crate::guest::AgentError;
use crate::watch::Watched;

const MOST_MESSAGE_CHARS: usize = 1000;
const SAMPLE_EVERY: Duration = Duration::from_secs(5);
const SAMPLE_FOR_SECONDS: i64 = 3600;

/// A sandbox that is running, and the way into it.
#[derive(Clone, Debug)]
pub struct Live {
    pub sandbox: Arc<Sandbox>,
    pub route: Route,
    pub default_user: Arc<str>,
    pub platform: Arc<Platform>,
    pub(crate) meter: Meter,
    pub(crate) watched: Arc<Watched>,
    /// The VMM's private memory when the running period began.
    pub(crate) first_bytes: u64,
    pub(super) notes: Arc<Notes>,
    /// Until when usage is sampled, in seconds since 1970. Zero if it is not.
    pub(super) sampled_until: Arc<AtomicI64>,
}

impl Live {
    /// Opens a user's request, which keeps the sandbox awake. `None` if it is falling asleep.
    pub(super) fn for_request(self) -> Option<Self> {
        Some(Self { route: self.route.for_request()?, ..self })
    }

    /// Decides whose fault it is that a request to the agent, which began at `began`, has failed.
    pub async fn judge(&self, error: AgentError, began: Time) -> AgentError {
        self.watched.judge(error, began, self.route.ended()).await
    }

    /// Adds a line to the sandbox's own log.
    pub fn log(&self, message: &str) {
        self.notes.log(LogLevel::Info, message);
    }

    pub fn command_log(&self) -> CommandLog {
        CommandLog(Arc::clone(&self.notes))
    }

    /// Samples usage now and for a while. A guest that nobody asks about is never woken for it.
    pub(crate) async fn watch_usage(&self) {
        let until = now().timestamp() + SAMPLE_FOR_SECONDS;
        if self.sampled_until.swap(until, Ordering::Relaxed) != 0 {
            return;
        }
        let (first_taken, first) = tokio::sync::oneshot::channel::<()>();
        let live = self.clone();
        tokio::spawn(async move {
            let sampling = async {
                live.sample().await;
                drop(first_taken);
                while now().timestamp() < live.sampled_until.load(Ordering::Relaxed) {
                    tokio::time::sleep(SAMPLE_EVERY).await;
                    live.sample().await;
                }
                live.sampled_until.store(0, Ordering::Relaxed);
            };
            tokio::select! {
                () = sampling => {}
                _ = live.route.ended() => {}
            }
        });
        let _ = first.await;
    }

    async fn sample(&self) {
        // A guest too busy to answer has a gap in its samples.
        if let Ok(usage) = self.route.usage().await {
            let samples = [Sample { at: now(), usage }].into();
            self.notes.journal().append(Journal { samples, ..Journal::default() });
        }
    }
}

/// Writes in a sandbox's history.
#[derive(Clone, Debug)]
pub struct CommandLog(Arc<Notes>);

impl CommandLog {
    pub fn note(&self, command: Command) {
        self.0.journal().history.note(command);
    }
}

/// The part of a sandbox's journal that is not yet in the catalog.
#[derive(Debug, Default)]
pub(super) struct Notes(Mutex<Journal>);

impl Notes {
    pub fn journal(&self) -> MutexGuard<'_, Journal> {
        self.0.lock()
    }

    pub fn log(&self, level: LogLevel, message: &str) {
        let message = message.chars().take(MOST_MESSAGE_CHARS).collect();
        let log = [LogEntry { at: now(), level, message }].into();
        self.journal().append(Journal { log, ..Journal::default() });
    }
}
