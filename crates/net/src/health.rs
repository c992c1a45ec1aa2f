//! Whether a mirror or a resolver is down.
//!
//! A guest can make its own requests fail, by asking for nonsense. So the answer comes from a probe
//! whose request the node has chosen, and a guest decides only when one is sent.

use std::time::{Duration, Instant};

use tokio::sync::Mutex;

/// A probe that began this long before a question still answers it.
const FRESH: Duration = Duration::from_secs(1);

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
        // A probe that failed while this caller waited has seen an outage that a new one may not.
        if last.failed < Some(asked) && last.probed.is_none_or(|probed| probed + FRESH < asked) {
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
}
