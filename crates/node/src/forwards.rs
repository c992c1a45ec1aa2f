//! The reverse port forwards that clients have open on this node. They are kept in memory alone: a
//! client whose stream of calls breaks asks again.

use std::sync::Arc;
use std::time::Duration;

use aenv_types::agent::LISTEN_PATH;
use aenv_types::disturbance::{Disturbance, Kind};
use aenv_types::forward::Call;
use aenv_types::sandbox::Sandbox;
use aenv_types::{SandboxId, Team, causes, now};
use futures_util::future::join_all;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Response, StatusCode};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::{Live, Route, Sandboxes};

/// A start waits this long at most for its guest to listen.
const LISTEN_LIMIT: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A guest that has replaced its agent can claim any number of connections.
const BETWEEN_CALLS: Duration = Duration::from_millis(1);
const BACKLOG: usize = 64;

/// The sandboxes that have a forwarded port.
#[derive(Debug)]
pub enum Scope {
    Metadata {
        key: String,
        value: String,
    },
    /// One sandbox, and those of its tree that were forked while it had the port.
    Sandbox {
        id: SandboxId,
        tree: SandboxId,
    },
}

#[derive(Debug)]
struct Forward {
    team: Team,
    scope: Scope,
    port: u16,
    calls: mpsc::Sender<Call>,
}

#[derive(Debug, Default)]
pub(crate) struct Forwards(Mutex<Vec<Arc<Forward>>>);

impl Forwards {
    /// Has a guest that has just started listen on every port that is forwarded for it.
    pub async fn attach(&self, sandbox: &Sandbox, route: &Route) {
        let open = {
            let mut all = self.0.lock();
            all.retain(|forward| !forward.calls.is_closed());
            all.clone()
        };
        join_all(open.into_iter().map(|forward| forward.attach(sandbox, route))).await;
    }
}

impl Sandboxes {
    /// Returns once the running sandboxes listen. The forward lasts as long as the receiver.
    /// `again` says that the client had the forward before, and counts on it having been there.
    pub async fn forward(
        &self,
        team: Team,
        scope: Scope,
        port: u16,
        again: bool,
    ) -> mpsc::Receiver<Call> {
        let (calls, receiver) = mpsc::channel(BACKLOG);
        let forward = Arc::new(Forward { team, scope, port, calls });
        self.host.forwards.0.lock().push(Arc::clone(&forward));
        let attach = async |live: Live| {
            if Arc::clone(&forward).attach(&live.sandbox, &live.route).await && again {
                let detail =
                    format!("the forwarded port {port} was closed while its client was away");
                let closed = Disturbance::at(now(), Kind::Services, detail);
                live.watched.add(Disturbance { from: live.sandbox.started_at, ..closed });
            }
        };
        join_all(self.tasks.all_live().into_iter().map(attach)).await;
        receiver
    }
}

impl Forward {
    /// The agent's route to ask, if the sandbox may have the port.
    fn path_for(&self, sandbox: &Sandbox) -> Option<String> {
        let owner = match &self.scope {
            _ if sandbox.team != self.team => return None,
            Scope::Metadata { key, value } if sandbox.settings.metadata.get(key) == Some(value) => {
                "group".into()
            }
            Scope::Sandbox { id, .. } if *id == sandbox.id => id.to_string(),
            Scope::Sandbox { id, tree } if tree == sandbox.tree() => format!("{id}&inherited"),
            _ => return None,
        };
        Some(format!("{LISTEN_PATH}?port={}&owner={owner}", self.port))
    }

    /// Returns true if the guest has opened the port only now.
    async fn attach(self: Arc<Self>, sandbox: &Sandbox, route: &Route) -> bool {
        let Some(path) = self.path_for(sandbox) else { return false };
        let first = listen(route, &path).await;
        let is_new = matches!(&first, Ok(Some(reply)) if reply.status() == StatusCode::CREATED);
        let (sandbox, route) = (sandbox.id.to_string(), route.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = self.relay(sandbox, &route, &path, first) => {}
                () = self.calls.closed() => {}
                _ = route.ended() => {}
            }
        });
        is_new
    }

    /// It does not keep the sandbox awake, because one that sleeps makes no connection.
    async fn relay(&self, sandbox: String, route: &Route, path: &str, mut listening: Listening) {
        let mut has_complained = false;
        loop {
            match listening {
                Ok(None) => return,
                Ok(Some(mut reply)) => {
                    while let Some(Ok(frame)) = reply.frame().await {
                        for _ in frame.into_data().unwrap_or_default().iter().take(BACKLOG) {
                            let _ = self
                                .calls
                                .send(Call { sandbox: sandbox.clone(), error: None })
                                .await;
                            sleep(BETWEEN_CALLS).await;
                        }
                    }
                }
                Err(_) if has_complained => {}
                Err(why) => {
                    has_complained = true;
                    let _ =
                        self.calls.send(Call { sandbox: sandbox.clone(), error: Some(why) }).await;
                }
            }
            sleep(RETRY_AFTER).await;
            listening = listen(route, path).await;
        }
    }
}

/// A reply with a byte for each connection, or `None` from a guest that has not inherited the port.
type Listening = Result<Option<Response<Incoming>>, String>;

async fn listen(route: &Route, path: &str) -> Listening {
    let reply = timeout(LISTEN_LIMIT, route.get(path)).await;
    let reply = reply.map_err(|_| "its agent does not answer")?.map_err(|error| causes(&error))?;
    match reply.status() {
        StatusCode::OK | StatusCode::CREATED => Ok(Some(reply)),
        StatusCode::NOT_FOUND if path.ends_with("inherited") => Ok(None),
        StatusCode::NOT_FOUND => Err("its agent is from an older release".into()),
        StatusCode::CONFLICT => Err("a program in it listens on that port".into()),
        status => Err(format!("its agent answered {status}")),
    }
}
