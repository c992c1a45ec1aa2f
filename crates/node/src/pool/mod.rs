//! What is made before it is asked for: warm guests of templates, and VMMs that wait for a guest.
//!
//! Nothing in a pool has been anybody's, and nothing goes back into one. A pool does not hold its
//! snapshot: a start records its sandbox first, which fails if the snapshot has gone.

mod demand;
mod fill;
mod load;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use aenv_disks::Export;
use aenv_types::server::PoolStatus;
use aenv_types::{BlobId, Machine, Manifest, Platform, SnapshotId};
use aenv_vmm::{Meter, Process};
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::demand::Demand;
pub use self::fill::PoolFiller;
use crate::guest::{End, Guest, Spare, SpareKind};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Key {
    /// Restricted ones wait with no network, for sandboxes that have a policy.
    Guests {
        snapshot: SnapshotId,
        restricted: bool,
    },
    Vmms {
        platform: Platform,
        machine: Machine,
        modules: BlobId,
        mapped: Vec<BlobId>,
    },
}

#[derive(Clone, Debug)]
enum Recipe {
    Guest { template: Arc<Manifest>, restricted: bool },
    Vmm(SpareKind),
}

impl Recipe {
    fn key(&self) -> Key {
        match self {
            Self::Guest { template, restricted } => {
                Key::Guests { snapshot: template.id.clone(), restricted: *restricted }
            }
            Self::Vmm(SpareKind { runtime, machine, system, mapped }) => Key::Vmms {
                platform: runtime.platform().clone(),
                machine: *machine,
                modules: system.modules.clone(),
                mapped: mapped.clone(),
            },
        }
    }
}

#[derive(Debug)]
enum Item {
    Guest(Box<Guest>),
    Vmm(Box<Spare>),
}

impl Item {
    fn process(&self) -> &Process {
        match self {
            Self::Guest(guest) => guest.process(),
            Self::Vmm(spare) => spare.process(),
        }
    }

    fn is_dead(&self) -> bool {
        let has_lost_files = match self {
            Self::Guest(guest) => guest.files.all().any(Export::is_lost),
            Self::Vmm(spare) => spare.files.iter().any(Export::is_lost),
        };
        has_lost_files || self.process().has_ended()
    }

    fn discard(self) {
        if let Self::Guest(guest) = self {
            guest.end(End::Killed);
        }
    }
}

#[derive(Debug)]
struct Pool {
    recipe: Recipe,
    demand: Demand,
    /// A size that the operator has set.
    pinned: Option<usize>,
    ready: VecDeque<Item>,
    making: usize,
    /// The pool is not filled before this, after a failure.
    rests_until: Instant,
}

impl Pool {
    fn wanted(&self) -> usize {
        let least = match &self.recipe {
            // A VMM that has mapped no memory fits any later start, so a single burst is enough.
            Recipe::Vmm(kind) if kind.mapped.is_empty() => self.demand.largest(),
            // A VMM costs little to spawn, so it is worth a guess.
            Recipe::Vmm(_) => self.demand.largest().min(1),
            Recipe::Guest { .. } => 0,
        };
        self.pinned.unwrap_or(self.demand.recurring().max(least))
    }

    fn keep(&mut self, count: usize) {
        while let Some(dead) = self.ready.iter().position(Item::is_dead) {
            self.ready.remove(dead).into_iter().for_each(Item::discard);
        }
        self.ready.drain(count.min(self.ready.len())..).for_each(Item::discard);
    }
}

#[derive(Debug, Default)]
struct State {
    pools: HashMap<Key, Pool>,
    last_taken: Option<Instant>,
    closed: bool,
}

impl State {
    fn pool(&mut self, recipe: Recipe) -> &mut Pool {
        self.pools.entry(recipe.key()).or_insert_with(|| Pool {
            recipe,
            demand: Demand::default(),
            pinned: None,
            ready: VecDeque::new(),
            making: 0,
            rests_until: Instant::now(),
        })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Pools {
    state: Mutex<State>,
    changed: Notify,
}

impl Pools {
    fn take(&self, recipe: Recipe) -> Option<Item> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.last_taken = Some(now);
        let pool = state.pool(recipe);
        pool.demand.note(now);
        self.changed.notify_waiters();
        while let Some(dead) = pool.ready.pop_front_if(|item| item.is_dead()) {
            dead.discard();
        }
        pool.ready.pop_front()
    }

    pub fn take_guest(&self, template: &Arc<Manifest>, restricted: bool) -> Option<Guest> {
        match self.take(Recipe::Guest { template: Arc::clone(template), restricted })? {
            Item::Guest(guest) => Some(*guest),
            Item::Vmm(_) => None,
        }
    }

    pub fn take_spare(&self, kind: SpareKind) -> Option<Spare> {
        match self.take(Recipe::Vmm(kind))? {
            Item::Vmm(spare) => Some(*spare),
            Item::Guest(_) => None,
        }
    }

    /// Has a spare VMM spawned now, because a paused sandbox is usually resumed soon.
    pub fn expect_resume(&self, kind: SpareKind) {
        let mut state = self.state.lock();
        let pool = state.pool(Recipe::Vmm(kind));
        if pool.demand.is_over() {
            pool.demand.note(Instant::now());
            self.changed.notify_waiters();
        }
    }

    /// Empties every pool, and says whether there was anything in them.
    pub fn empty_all(&self) -> bool {
        let mut state = self.state.lock();
        let any = state.pools.values().any(|pool| !pool.ready.is_empty());
        state.pools.values_mut().for_each(|pool| pool.keep(0));
        any
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.empty_all();
    }

    /// The memory of all that is ready.
    pub fn private_bytes(&self) -> u64 {
        let state = self.state.lock();
        let ready = state.pools.values().flat_map(|pool| &pool.ready);
        let meters = Vec::from_iter(ready.map(|item| item.process().meter().clone()));
        drop(state);
        meters.iter().map(Meter::private_bytes).sum()
    }

    pub fn status(&self) -> Vec<PoolStatus> {
        let describe = |(key, pool): (&Key, &Pool)| PoolStatus {
            snapshot: match key {
                Key::Guests { snapshot, .. } => Some(snapshot.clone()),
                Key::Vmms { .. } => None,
            },
            ready: pool.ready.len(),
            wanted: pool.wanted(),
        };
        let state = self.state.lock();
        state.pools.iter().map(describe).filter(|pool| pool.ready + pool.wanted > 0).collect()
    }
}
