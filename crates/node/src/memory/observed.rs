//! One guest, as the controller has seen it.

use std::time::{Duration, Instant};

use aenv_types::MIB;
use aenv_types::agent::Reclaim;
use tokio_util::task::AbortOnDropHandle;

use crate::Live;
use crate::sandbox::Sandboxes;

/// An idle guest takes about a hundredth of a core when it is emulated.
const BUSY_SHARE: f64 = 0.05;
/// For less than this, a reclaim would cost more than it brings back.
const WORTH_RECLAIMING: u64 = 32 * MIB;

#[derive(Debug)]
pub(super) struct Observed {
    seen: (Instant, Duration),
    /// When it last used a CPU, other than for a reclaim.
    busy_at: Instant,
    /// The least that it has held since its start or its last reclaim.
    settled: u64,
    reclaiming: Option<(Instant, AbortOnDropHandle<()>)>,
}

impl Observed {
    pub fn new(live: &Live) -> Self {
        let (now, time) = (Instant::now(), live.meter.processor_time());
        Self { seen: (now, time), busy_at: now, settled: live.first_bytes, reclaiming: None }
    }

    pub fn look(&mut self, live: &Live) {
        let (now, time) = (Instant::now(), live.meter.processor_time());
        let (then, before) = std::mem::replace(&mut self.seen, (now, time));
        match &self.reclaiming {
            Some((_, task)) if task.is_finished() => {
                (self.reclaiming, self.settled) = (None, live.meter.private_bytes())
            }
            Some((began, _)) if live.route.activity.read().last > *began => self.reclaiming = None,
            Some(_) => {}
            None if time.saturating_sub(before) > (now - then).mul_f64(BUSY_SHARE) => {
                self.busy_at = now
            }
            None => {}
        }
    }

    /// For how long no request has begun or ended, and the guest has not worked.
    pub fn quiet_for(&self, live: &Live) -> Duration {
        self.busy_at.max(live.route.activity.read().last).elapsed()
    }

    pub fn has_grown(&mut self, live: &Live) -> bool {
        let held = live.meter.private_bytes();
        self.settled = self.settled.min(held);
        self.reclaiming.is_none() && held > self.settled + WORTH_RECLAIMING
    }

    pub fn reclaim(&mut self, sandboxes: &Sandboxes, live: &Live, urgent: bool) {
        let runtime = sandboxes.host.config.runtimes.loading(&live.platform);
        let order = runtime.map_or(u32::MAX, |it| it.least_reported_order(live.sandbox.machine));
        let (sandboxes, live) = (sandboxes.clone(), live.clone());
        sandboxes.host.metrics.count("reclaim");
        let reclaiming = async move {
            // A guest that refuses keeps its memory, and is the first to sleep under pressure.
            let _ = live.route.reclaim(Reclaim { urgent, order }).await;
            let _ = sandboxes.page_out(&live.sandbox.id).await;
        };
        self.reclaiming = Some((Instant::now(), AbortOnDropHandle::new(tokio::spawn(reclaiming))));
    }
}
