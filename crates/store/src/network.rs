//! What blocking callers need in order to make requests.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::{getpriority_process, setpriority_process};
use tokio::runtime::{Builder, Runtime};
use tokio_util::sync::CancellationToken;

use crate::peers::Peers;

/// How much less of a busy CPU an upload gets: this many steps of `nice`.
const BACKGROUND_NICENESS: i32 = 10;

#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Ordering::Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A store's runtime, clients and traffic counters. No thread starts until the first request.
#[derive(Debug, Default)]
pub(crate) struct Network {
    runtime: OnceLock<Result<Runtime, String>>,
    pub(crate) registry: OnceLock<aenv_registry::Client>,
    niceness: i32,
    pub(crate) stopped: CancellationToken,
    pub(crate) requests: Counter,
    pub(crate) fetched: Counter,
    pub(crate) uploaded: Counter,
    pub(crate) peers: Peers,
    pub(crate) from_peers: Counter,
}

impl Network {
    pub(crate) fn new() -> Self {
        let mut network = Self::default();
        network.niceness = getpriority_process(None).unwrap_or(0);
        network
    }

    pub(crate) fn registry(&self) -> &aenv_registry::Client {
        self.registry.get_or_init(Default::default)
    }

    /// The error is why `future` was not run to its end.
    pub(crate) fn block_on<T>(&self, future: impl Future<Output = T>) -> Result<T, String> {
        let niceness = self.niceness;
        let runtime = self.runtime.get_or_init(|| {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(4).thread_name("store-network").enable_all();
            // These threads serve reads too, so they must not inherit an upload's priority.
            builder.on_thread_start(move || set_niceness(niceness));
            builder.build().map_err(|error| format!("cannot start a thread: {error}"))
        });
        let outcome = runtime.as_ref()?.block_on(self.stopped.run_until_cancelled(future));
        outcome.ok_or_else(|| "the store is closing".to_owned())
    }

    /// Lowers the priority of this thread and of those that it starts.
    pub(crate) fn lower_priority(&self) {
        set_niceness(self.niceness + BACKGROUND_NICENESS);
    }
}

/// On Linux this is the calling thread's alone. Work at the wrong priority is still right.
fn set_niceness(niceness: i32) {
    let _ = setpriority_process(None, niceness);
}

impl Drop for Network {
    fn drop(&mut self) {
        // A thread may be stuck in a filesystem that has gone.
        if let Some(Ok(runtime)) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
