//! What one client can take of the server's connections and patience. `docs/reference/api.md` lists them.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

/// The most that a request's line and headers may have together.
pub(crate) const MOST_HEAD_BYTES: u32 = 128 << 10;
pub(crate) const MOST_JSON_BYTES: usize = 2 << 20;

/// The operator's choices.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most connections at once. One address that is not loopback may have half of them.
    pub connections: u32,
    /// How long a connection's first request, a JSON body or the next part of a file may take.
    pub patience: Duration,
    /// Whether others than loopback may speak plain HTTP.
    pub plain_http: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self { connections: 100_000, patience: Duration::from_secs(60), plain_http: false }
    }
}

#[derive(Debug, Default)]
struct Counts {
    all: u32,
    by_address: HashMap<IpAddr, u32>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Connections(Arc<Mutex<Counts>>);

/// A connection counts until this is dropped.
#[derive(Debug)]
pub(crate) struct Admitted(Connections, IpAddr);

impl Connections {
    pub fn admit(&self, address: IpAddr, most: u32) -> Option<Admitted> {
        let mut counts = self.0.lock();
        let own = counts.by_address.get(&address).copied().unwrap_or(0);
        if counts.all >= most || (own >= most.div_ceil(2) && !address.is_loopback()) {
            return None;
        }
        counts.all += 1;
        counts.by_address.insert(address, own + 1);
        Some(Admitted(self.clone(), address))
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        counts.all -= 1;
        if let Some(own @ 2..) = counts.by_address.remove(&self.1) {
            counts.by_address.insert(self.1, own - 1);
        }
    }
}

/// How long a JSON body may take in all, among a request's extensions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience(pub Duration);

/// Makes a body fail once its client has been silent for too long.
pub(crate) async fn impatient(State(patience): State<Duration>, mut request: Request) -> Request {
    request.extensions_mut().insert(Patience(patience));
    if request.body().is_end_stream() {
        return request;
    }
    request.map(|body| {
        let chunks = stream::unfold(Some(body.into_data_stream()), move |chunks| async move {
            let mut chunks = chunks?;
            match tokio::time::timeout(patience, chunks.next()).await {
                Ok(chunk) => Some((chunk?.map_err(io::Error::other), Some(chunks))),
                Err(_) => {
                    let why = format!("the client sent nothing for {} s", patience.as_secs());
                    Some((Err(io::Error::new(io::ErrorKind::TimedOut, why)), None))
                }
            }
        });
        // A reader may ask again after the end.
        Body::from_stream(chunks.fuse())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_cannot_take_every_connection() {
        let connections = Connections::default();
        let admit = |address: &str| connections.admit(address.parse().unwrap(), 4);
        let (first, _second) = (admit("192.0.2.1").unwrap(), admit("192.0.2.1").unwrap());
        assert!(admit("192.0.2.1").is_none());
        let _others = (admit("192.0.2.2").unwrap(), admit("127.0.0.1").unwrap());
        assert!(admit("127.0.0.1").is_none());
        drop(first);
        assert!(admit("192.0.2.1").is_some());
    }
}
