//! Whether a mirror or a resolver is down.
//!
//! A guest can make its own requests fail, by asking for nonsense. So the answer comes from a probe
//! whose request the node has chosen, and a guest decides only when one is sent.

use std::time::{Duration, Instant};

use tokio::sync::Mutex;

/// A failed probe that began this long before a question still answers it.
const FRESH: Duration = Duration::from_secs(1);
/// The least time from one probe to the next.
const GAP: Duration = Duration::from_millis(100);

pub enum Finding {
    Good,
    /// A failure only if an earlier probe was good, since some servers always treat the probe so.
    Doubtful(String),
    Bad(String),
}

#[derive(Debug, Default)]
pub struct Health(Mutex<LastProbe>);

#[derive(Debug, Default)]
struct LastProbe {
    /// When the last probe began.
    probed: Option<Instant>,
    /// When it ended, if it failed.
    failed: Option<Instant>,
    failure: Option<String>,
    has_been_good: bool,
}

impl Health {
    /// Says what is wrong, if anything is. Callers that ask at the same time share one probe.
    pub async fn failure(&self, probe: impl Future<Output = Finding>) -> Option<String> {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        let is_answered = match last.failed {
            // A probe that failed while this caller waited has seen an outage that a new one may not.
            Some(failed) => failed >= asked || last.probed.is_some_and(|at| at + FRESH >= asked),
            // A good probe says nothing of an outage that has begun since.
            None => last.probed >= Some(asked),
        };
        if !is_answered {
            tokio::time::sleep_until(last.probed.map_or(asked, |at| at + GAP).into()).await;
            let (began, finding) = (Instant::now(), probe.await);
            last.probed = Some(began);
            last.has_been_good |= matches!(finding, Finding::Good);
            last.failure = match finding {
                Finding::Good => None,
                Finding::Doubtful(why) => last.has_been_good.then_some(why),
                Finding::Bad(why) => Some(why),
            };
            last.failed = last.failure.as_ref().map(|_| Instant::now());
        }
        last.failure.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_doubtful_finding_counts_only_after_a_good_one() {
        let health = Health::default();
        let ask = async |finding| {
            health.0.lock().await.probed = None;
            health.failure(async { finding }).await
        };
        assert_eq!(ask(Finding::Doubtful("odd".into())).await, None);
        assert_eq!(ask(Finding::Bad("down".into())).await.unwrap(), "down");
        assert_eq!(ask(Finding::Good).await, None);
        assert_eq!(ask(Finding::Doubtful("odd".into())).await.unwrap(), "odd");
        assert_eq!(health.failure(async { Finding::Good }).await.unwrap(), "odd");
    }

    #[tokio::test]
    async fn an_outage_that_begins_just_after_a_good_probe_is_seen() {
        let health = Health::default();
        assert_eq!(health.failure(async { Finding::Good }).await, None);
        assert_eq!(health.failure(async { Finding::Bad("down".into()) }).await.unwrap(), "down");
    }
}
