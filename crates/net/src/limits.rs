//! Bounds on the work that one guest can give the node.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

const INTERVAL: Duration = Duration::from_millis(1);
const BURST: Duration = Duration::from_secs(1);
const AFTER_ERROR: Duration = Duration::from_millis(50);

/// A rate limiter that lets a thousand events through at once, and then a thousand a second.
#[derive(Debug)]
pub struct RateLimit(Mutex<Instant>);

impl RateLimit {
    pub fn new() -> RateLimit {
        RateLimit(Mutex::new(Instant::now()))
    }

    pub async fn wait(&self) {
        let now = Instant::now();
        let paid_off = {
            let mut paid_off = self.0.lock();
            *paid_off = now.max(*paid_off) + INTERVAL;
            *paid_off
        };
        if paid_off > now + BURST {
            sleep_until(paid_off - BURST).await;
        }
    }
}

/// Serves up to `limit` connections at a time and resets the rest. Dropping it ends them all.
pub async fn serve_each<F>(listener: TcpListener, limit: usize, serve: impl Fn(TcpStream) -> F)
where
    F: Future<Output: Send> + Send + 'static,
{
    let rate = RateLimit::new();
    let mut tasks = JoinSet::new();
    loop {
        rate.wait().await;
        let accepted = listener.accept().await;
        while tasks.try_join_next().is_some() {}
        match accepted {
            Ok((stream, _)) if tasks.len() < limit => drop(tasks.spawn(serve(stream))),
            Ok((stream, _)) => drop(stream.set_zero_linger()),
            Err(error) => {
                tracing::debug!(%error, "cannot accept a guest's connection");
                sleep(AFTER_ERROR).await;
            }
        }
    }
}
