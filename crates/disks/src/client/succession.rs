//! Taking a daemon over from an earlier server, and switching to a new daemon when one dies.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::watch;

use super::connection::Pool;
use super::{Disks, DisksError, Export, Result};
use crate::DaemonConfig;
use crate::protocol::{Leased, Reply, Request};

/// How long a call waits for a daemon that has died to be replaced.
const REPLACE_LIMIT: Duration = Duration::from_secs(15);

/// The connections to whichever daemon is the latest.
#[derive(Clone, Debug)]
pub(super) struct CurrentPool(watch::Receiver<Arc<Pool>>);

/// While it exists, a call that finds the daemon dead waits for the next one.
#[derive(Debug)]
pub struct Replacer {
    run_dir: PathBuf,
    latest: watch::Sender<Arc<Pool>>,
}

impl Replacer {
    /// Sends every later call to the daemon that is there now.
    pub async fn reconnect(&self) -> Result<()> {
        self.latest.send_replace(Arc::new(Pool::connect(&self.run_dir).await?));
        Ok(())
    }
}

impl CurrentPool {
    pub(super) fn now(&self) -> Arc<Pool> {
        Arc::clone(&self.0.borrow())
    }

    /// Returns the current pool. If its daemon has died, this first waits for a replacement.
    pub(super) async fn living(&self) -> Arc<Pool> {
        let pool = self.now();
        if pool.is_closed() { self.after(&pool).await.unwrap_or(pool) } else { pool }
    }

    async fn after(&self, dead: &Arc<Pool>) -> Option<Arc<Pool>> {
        let mut latest = self.0.clone();
        let next = latest.wait_for(|pool| !Arc::ptr_eq(pool, dead));
        Some(Arc::clone(&*tokio::time::timeout(REPLACE_LIMIT, next).await.ok()?.ok()?))
    }

    pub(super) async fn call(&self, request: &Request) -> Result<Reply> {
        self.call_any(request).await.map(|(reply, _)| reply)
    }

    /// Makes a call, on the next daemon too if it is repeatable, and says which daemon answered.
    pub(super) async fn call_any(&self, request: &Request) -> Result<(Reply, Arc<Pool>)> {
        let pool = self.living().await;
        match pool.call(request).await {
            Err(error @ (DisksError::Lost(_) | DisksError::Connect { .. }))
                if request.is_repeatable() =>
            {
                let next = self.after(&pool).await.ok_or(error)?;
                Ok((next.call(request).await?, next))
            }
            reply => Ok((reply?, pool)),
        }
    }
}

impl Disks {
    /// Connects, and also returns a [`Replacer`] for the caller who restarts a daemon that dies.
    pub async fn connect_replaceable(run_dir: &Path) -> Result<(Self, Replacer)> {
        let (latest, receiver) = watch::channel(Arc::new(Pool::connect(run_dir).await?));
        let disks = Self { pool: CurrentPool(receiver), runtime: Handle::current() };
        Ok((disks, Replacer { run_dir: run_dir.to_owned(), latest }))
    }

    /// Shuts earlier clients out, waits for what they were doing to exports, and says whether the
    /// daemon was started with `config`. It must be this handle's first call.
    pub async fn take_over(&self, config: &DaemonConfig) -> Result<bool> {
        match self.pool.now().call(&Request::TakeOver).await? {
            Reply::TakenOver(has) => Ok(serde_json::from_value(has).ok().as_ref() == Some(config)),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// Has the daemon reach the shared store by this process's `AWS_*` variables.
    pub async fn pass_variables(&self) -> Result<()> {
        let variables = aenv_store::Variables::of_this_process();
        self.pool.call(&Request::UseVariables(variables)).await.map(drop)
    }

    /// The daemon's process id, if it is in this process's namespace.
    pub fn pid(&self) -> Option<u32> {
        self.pool.now().pid()
    }

    /// Lists every export of the daemon, including those that earlier clients made.
    pub async fn leases(&self) -> Result<Vec<Leased>> {
        match self.pool.call(&Request::Leases).await? {
            Reply::Leases(leases) => Ok(leases),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// Makes an earlier client's export this one's.
    pub fn adopt(&self, leased: Leased) -> Export {
        Export::new(&leased.name, leased.lease, self.pool.now(), self.runtime.clone())
    }
}
