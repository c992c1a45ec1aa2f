//! Filling and trimming pools, in time and memory that nobody else wants.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_types::server::Pressure;
use aenv_types::{Manifest, causes};

use super::load::Load;
use super::{Item, Key, Pool, Recipe};
use crate::RestoreError;
use crate::capacity::{ALLOWANCE, Reservation};
use crate::guest::{Guest, Spare};
use crate::host::Host;
use crate::memory::runnable_threads;

const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);
const TRIM_EVERY: Duration = Duration::from_secs(1);

enum Next {
    Make(Recipe, Reservation),
    Wait(Duration),
}

/// Keeps the pools as full as their demand asks.
#[derive(Clone, Debug)]
pub struct PoolFiller {
    pub(crate) host: Arc<Host>,
}

impl PoolFiller {
    /// Keeps `size` guests of `template` ready whatever the demand, or follows demand again.
    pub fn pin(&self, template: Manifest, restricted: bool, size: Option<usize>) {
        let mut state = self.host.pools.state.lock();
        let pool = state.pool(Recipe::Guest { template: Arc::new(template), restricted });
        pool.pinned = size;
        pool.keep(pool.wanted());
        self.host.pools.changed.notify_waiters();
    }

    /// The most that pools may hold.
    pub fn budget(&self) -> u64 {
        let config = &self.host.config;
        config.tuning.pool_bytes.unwrap_or(config.capacity.total / 10)
    }

    pub(crate) fn begin(&self) {
        for _ in 0..self.host.config.capacity.cpus().div_ceil(2) {
            self.host.spawn_until_stop(self.clone().fill());
        }
        let filler = self.clone();
        self.host.spawn_until_stop(async move {
            loop {
                tokio::time::sleep(TRIM_EVERY).await;
                filler.trim().await;
            }
        });
    }

    async fn fill(self) {
        let pools = &self.host.pools;
        loop {
            let changed = pools.changed.notified();
            let (recipe, _room) = match self.next() {
                Next::Make(recipe, room) => (recipe, room),
                Next::Wait(time) => {
                    let _ = tokio::time::timeout(time, changed).await;
                    continue;
                }
            };
            let made = self.make(&recipe).await;
            let mut state = pools.state.lock();
            let closed = state.closed;
            let pool = state.pool(recipe);
            pool.making -= 1;
            match made {
                Ok(item) => pool.ready.push_back(item),
                Err(error) => {
                    tracing::warn!("cannot fill a pool: {}", causes(&error));
                    pool.rests_until = Instant::now() + REST_AFTER_FAILURE;
                }
            }
            pool.keep(if closed { 0 } else { pool.wanted() });
        }
    }

    async fn make(&self, recipe: &Recipe) -> Result<Item, RestoreError> {
        Ok(match recipe {
            Recipe::Guest { template, restricted } => Item::Guest(
                Box::pin(Guest::start_ahead(&self.host, template, *restricted)).await?.into(),
            ),
            Recipe::Vmm(kind) => Item::Vmm(Spare::spawn(&self.host, kind).await?.into()),
        })
    }

    fn next(&self) -> Next {
        let (pools, capacity) = (&self.host.pools, &self.host.config.capacity);
        let now = Instant::now();
        let is_short =
            |pool: &Pool| pool.ready.len() + pool.making < pool.wanted() && pool.rests_until <= now;
        if !pools.state.lock().pools.values().any(is_short) {
            return Next::Wait(TRIM_EVERY);
        }
        let held = pools.private_bytes();
        let runnable = runnable_threads();
        let mut state = pools.state.lock();
        let making: usize = state.pools.values().map(|pool| pool.making).sum();
        let quiet = state.last_taken.map_or(Duration::MAX, |at| now.saturating_duration_since(at));
        // The emptiest first, and of those the cheapest.
        let order = |pool: &&mut Pool| {
            (pool.ready.len() + pool.making, matches!(pool.recipe, Recipe::Guest { .. }))
        };
        let neediest = state.pools.values_mut().filter(|pool| is_short(pool)).min_by_key(order);
        let Some(pool) =
            neediest.filter(|_| held + (making as u64 + 1) * ALLOWANCE <= self.budget())
        else {
            return Next::Wait(TRIM_EVERY);
        };
        let load =
            Load { cpus: capacity.cpus(), runnable, starting: capacity.is_starting(), quiet };
        if let Some(time) = load.delay(pool.ready.len()) {
            return Next::Wait(time);
        }
        let Ok(room) = capacity.reserve(Pressure::Tight) else { return Next::Wait(TRIM_EVERY) };
        pool.making += 1;
        Next::Make(pool.recipe.clone(), room)
    }

    /// Ends what is no longer in demand, or is of a snapshot that has been deleted.
    async fn trim(&self) {
        let (pools, now) = (&self.host.pools, Instant::now());
        let mut wanted = Vec::new();
        pools.state.lock().pools.retain(|key, pool| {
            pool.demand.forget_old(now);
            pool.keep(pool.wanted());
            if let Key::Guests { snapshot, .. } = key
                && (pool.wanted() > 0 || pool.pinned.is_some())
            {
                wanted.push((key.clone(), snapshot.clone()));
            }
            pool.making > 0 || pool.pinned.is_some() || !pool.demand.is_over()
        });
        for (key, snapshot) in wanted {
            if let Ok(None) = self.host.catalog().snapshots.get(&snapshot).await
                && let Some(pool) = pools.state.lock().pools.get_mut(&key)
            {
                (pool.pinned, pool.demand) = Default::default();
                pool.keep(0);
            }
        }
    }
}
