//! What Prometheus reads, and the clock that splits an operation into phases.

use std::time::{Duration, Instant};

use aenv_types::end::Cause;
use aenv_types::server::NodeStatus;
use aenv_types::{Blame, disturbance};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labels<const N: usize> = [(&'static str, &'static str); N];
type Histograms<const N: usize> = Family<Labels<N>, Histogram, fn() -> Histogram>;

#[derive(Clone, Debug)]
pub(crate) struct Metrics {
    operations: Histograms<1>,
    phases: Histograms<2>,
    events: Family<Labels<1>, Counter>,
    ends: Family<Labels<2>, Counter>,
    failures: Family<Labels<1>, Counter>,
    disturbances: Family<Labels<1>, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        let histogram: fn() -> Histogram =
            || Histogram::new(exponential_buckets(0.000_25, 2.0, 18));
        Self {
            operations: Family::new_with_constructor(histogram),
            phases: Family::new_with_constructor(histogram),
            events: Family::default(),
            ends: Family::default(),
            failures: Family::default(),
            disturbances: Family::default(),
        }
    }
}

impl Metrics {
    /// Records the phases of an operation that has succeeded.
    pub fn observe(&self, operation: &'static str, phases: &Phases) {
        let operation = ("operation", operation);
        for &(phase, spent) in &phases.spent {
            self.phases.get_or_create(&[operation, ("phase", phase)]).observe(spent.as_secs_f64());
        }
        let whole: Duration = phases.spent.iter().map(|phase| phase.1).sum();
        self.operations.get_or_create(&[operation]).observe(whole.as_secs_f64());
    }

    pub fn count(&self, event: &'static str) {
        self.events.get_or_create(&[("event", event)]).inc();
    }

    pub fn count_end(&self, cause: Cause, blame: Blame) {
        self.ends.get_or_create(&[("cause", cause.name()), ("fault", blame.name())]).inc();
    }

    pub fn count_failure(&self, blame: Blame) {
        self.failures.get_or_create(&[("fault", blame.name())]).inc();
    }

    pub fn count_disturbance(&self, kind: disturbance::Kind) {
        self.disturbances.get_or_create(&[("kind", kind.name())]).inc();
    }

    /// Renders all metrics in the OpenMetrics text format.
    pub fn text(&self, status: &NodeStatus) -> String {
        let mut registry = Registry::with_prefix("aenv");
        registry.register("operation_seconds", "Operations on sandboxes", self.operations.clone());
        registry.register("phase_seconds", "The phases of those operations", self.phases.clone());
        registry.register("events", "What the node did or refused for memory", self.events.clone());
        registry.register("ends", "Sandboxes that have ended", self.ends.clone());
        registry.register("failures", "Requests that have failed", self.failures.clone());
        let disturbances = self.disturbances.clone();
        registry.register("disturbances", "What sandboxes may have felt", disturbances);
        let pooled = |guests: bool| {
            let pools = status.pools.iter().filter(|pool| pool.snapshot.is_some() == guests);
            pools.map(|pool| pool.ready as u64).sum()
        };
        let private = status.guests.iter().map(|guest| guest.private_memory).sum();
        for (name, help, value) in [
            ("guests", "Sandboxes that have a VMM", status.guests.len() as u64),
            ("waiting_starts", "Starts that wait for room", status.waiting as u64),
            ("pooled_guests", "Guests restored ahead", pooled(true)),
            ("pooled_vmms", "VMMs spawned ahead", pooled(false)),
            ("memory_total_bytes", "The memory that the node may use", status.memory_total),
            ("memory_free_bytes", "What is left of it", status.memory_free),
            ("memory_pressure", "0 for none, 1 tight, 2 full, 3 critical", status.pressure as u64),
            ("memory_guests_bytes", "The private memory of sandboxes' VMMs", private),
        ] {
            registry.register(name, help, ConstGauge::new(value.cast_signed()));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("a string takes any text");
        text
    }
}

/// Where the time of one operation has gone.
#[derive(Debug)]
pub(crate) struct Phases {
    since: Instant,
    spent: Vec<(&'static str, Duration)>,
}

impl Phases {
    pub fn begin() -> Self {
        Self { since: Instant::now(), spent: Vec::new() }
    }

    /// Counts the time since the previous call towards `phase`.
    pub fn ended(&mut self, phase: &'static str) {
        let now = Instant::now();
        let spent = now - std::mem::replace(&mut self.since, now);
        match self.spent.iter_mut().find(|earlier| earlier.0 == phase) {
            Some(earlier) => earlier.1 += spent,
            None => self.spent.push((phase, spent)),
        }
    }
}
