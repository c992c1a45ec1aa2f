//! The controller that takes memory back, and presses harder as the host fills.
//!
//! | Pressure | The controller |
//! |---|---|
//! | none | has quiet guests free their cold cache, and puts idle ones to sleep if they chose that |
//! | tight | empties the pools, and has guests free all of their cache, sooner |
//! | critical | puts the idlest to sleep, whatever they chose |

mod observed;
mod proc;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use aenv_types::server::Pressure;
use futures_util::future::join_all;

use self::observed::Observed;
pub(crate) use self::proc::runnable_threads;
use crate::sandbox::Sandboxes;

const MEASURE_EVERY: Duration = Duration::from_millis(200);
const LOOK_EVERY: Duration = Duration::from_secs(1);
const QUIET_BEFORE_RECLAIM: Duration = Duration::from_secs(10);
const QUIET_WHEN_TIGHT: Duration = Duration::from_secs(2);
/// A sandbox that will sleep sooner than this gives back everything anyway.
const SLEEPS_SOON: Duration = Duration::from_secs(90);
/// A sandbox that has just been woken gets this long to be used, or two would only take turns.
const GRACE: Duration = Duration::from_secs(1);
/// How long a sandbox may go on with its own commands before another is put to sleep in its place.
const WAIT_FOR_TASK: Duration = Duration::from_secs(1);
const PASS_OVER_FOR: Duration = Duration::from_secs(10);

struct Controller {
    sandboxes: Sandboxes,
    /// By the VMM's process id.
    guests: HashMap<u32, Observed>,
    looked_at: Instant,
    /// Since when each guest that would not go to sleep has been left alone.
    passed_over: HashMap<u32, Instant>,
}

/// Runs the controller until the server stops.
pub(crate) fn watch_memory(sandboxes: &Sandboxes) {
    let mut controller = Controller {
        sandboxes: sandboxes.clone(),
        guests: HashMap::new(),
        looked_at: Instant::now(),
        passed_over: HashMap::new(),
    };
    sandboxes.host.spawn_until_stop(async move {
        loop {
            controller.step().await;
            tokio::time::sleep(MEASURE_EVERY).await;
        }
    });
}

impl Controller {
    fn measure(&self) {
        let Sandboxes { host, tasks } = &self.sandboxes;
        let capacity = &host.config.capacity;
        let mut free = proc::available_bytes().unwrap_or(capacity.total);
        if capacity.limited {
            let held: u64 = tasks.all_live().iter().map(|live| live.meter.private_bytes()).sum();
            free = free.min(capacity.total.saturating_sub(held + host.pools.private_bytes()));
        }
        capacity.measure(free);
    }

    async fn step(&mut self) {
        self.measure();
        let pressure = self.sandboxes.host.config.capacity.pressure();
        if pressure > Pressure::None && self.sandboxes.host.pools.empty_all() {
            return self.sandboxes.host.metrics.count("pools_emptied");
        }
        if pressure == Pressure::Critical {
            self.make_room().await;
        }
        if self.looked_at.elapsed() >= LOOK_EVERY {
            self.looked_at = Instant::now();
            self.look(pressure > Pressure::None);
        }
    }

    fn look(&mut self, tight: bool) {
        let (sandboxes, mut earlier) = (&self.sandboxes, std::mem::take(&mut self.guests));
        let config = &sandboxes.host.config;
        let mut reclaims = config.capacity.cpus();
        for live in sandboxes.tasks.all_live() {
            let mut observed =
                earlier.remove(&live.meter.pid()).unwrap_or_else(|| Observed::new(&live));
            observed.look(&live);
            let used = live.route.activity.read();
            let quiet = observed.quiet_for(&live);
            let idle = live.sandbox.settings.idle_seconds.unwrap_or(config.tuning.idle_seconds);
            let sleeps_after =
                (idle > 0 && used.open == 0).then(|| Duration::from_secs(idle.into()));
            if sleeps_after.is_some_and(|idle| quiet >= idle) && !live.meter.is_working() {
                drop(sandboxes.put_to_sleep(&live.sandbox.id, used));
            } else if reclaims > 0
                && quiet >= if tight { QUIET_WHEN_TIGHT } else { QUIET_BEFORE_RECLAIM }
                && sleeps_after.is_none_or(|idle| idle > SLEEPS_SOON)
                && observed.has_grown(&live)
            {
                reclaims -= 1;
                observed.reclaim(sandboxes, &live, tight);
            }
            self.guests.insert(live.meter.pid(), observed);
        }
    }

    /// Puts the idlest to sleep until new sandboxes would be taken again.
    async fn make_room(&mut self) {
        let capacity = &self.sandboxes.host.config.capacity;
        let free = capacity.free();
        // A request that is open breaks when its sandbox sleeps. That is better only than a kill.
        let desperate = proc::available_bytes()
            .is_some_and(|left| left < capacity.floor(Pressure::Critical) / 2);
        self.passed_over.retain(|_, since| since.elapsed() < PASS_OVER_FOR);
        let mut candidates: Vec<_> = (self.sandboxes.tasks.all_live().into_iter())
            .filter(|live| !self.passed_over.contains_key(&live.meter.pid()))
            .map(|live| (live.route.activity.read(), live))
            .filter(|(used, _)| desperate || used.open == 0 && used.last.elapsed() > GRACE)
            .collect();
        candidates.sort_by_cached_key(|(used, live)| {
            let quiet = self
                .guests
                .get(&live.meter.pid())
                .map(|observed| observed.quiet_for(live).as_secs());
            (used.open > 0, Reverse(quiet), used.last)
        });
        let mut needed = capacity.floor(Pressure::Full).saturating_sub(free);
        let mut sleeping = Vec::new();
        for (used, live) in candidates.into_iter().take(capacity.cpus()) {
            if needed > 0 {
                needed = needed.saturating_sub(live.meter.private_bytes());
                self.sandboxes.host.metrics.count("pressure_sleep");
                let (sandboxes, why) = (&self.sandboxes, "the host is short of memory");
                sleeping.push(async move {
                    let slept =
                        sandboxes.put_to_sleep_soon(&live.sandbox.id, used, why, WAIT_FOR_TASK);
                    (!slept.await).then(|| (live.meter.pid(), Instant::now()))
                });
            }
        }
        self.passed_over.extend(join_all(sleeping).await.into_iter().flatten());
        self.sandboxes.host.settled().await;
    }
}
