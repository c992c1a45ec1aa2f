//! Waiting for a condition.

use std::time::{Duration, Instant};

/// Long, because a failure costs it once and an emulated guest on a busy host is very slow.
const LIMIT: Duration = Duration::from_secs(120);

/// Returns once `holds` is true, and fails the test with `what` if it never is.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < LIMIT, "gave up waiting until {what}");
        let pause = (start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_secs(1));
        tokio::time::sleep(pause).await;
    }
}
