//! The reverse port forwards that clients have open on this node. They are kept in memory alone: a
//! client whose stream of calls breaks asks again.

use std::sync::Arc;
use std::time::Duration;

use aenv_types::agent::LISTEN_PATH;
use aenv_types::forward::Call;
use aenv_types::sandbox::Sandbox;
use aenv_types::{SandboxId, Team, causes};
use futures_util::future::join_all;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::{Route, Sandboxes};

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
    pub async fn forward(&self, team: Team, scope: Scope, port: u16) -> mpsc::Receiver<Call> {
        let (calls, receiver) = mpsc::channel(BACKLOG);
        let forward = Arc::new(Forward { team, scope, port, calls });
        self.host.forwards.0.lock().push(Arc::clone(&forward));
        let running = self.tasks.all_live();
        join_all(running.iter().map(|it| Arc::clone(&forward).attach(&it.sandbox, &it.route)))
            .await;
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

    async fn attach(self: Arc<Self>, sandbox: &Sandbox, route: &Route) {
        let Some(path) = self.path_for(sandbox) else { return };
        let first = listen(route, &path).await;
        let (sandbox, route) = (sandbox.id.to_string(), route.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = self.relay(sandbox, &route, &path, first) => {}
                () = self.calls.closed() => {}
                _ = route.ended() => {}
            }
        });
    }

    /// It does not keep the sandbox awake, because one that sleeps makes no connection.
    async fn relay(&self, sandbox: String, route: &Route, path: &str, mut listening: Listening) {
        let mut has_complained = false;
        loop {
            match listening {
                Ok(None) => return,
                Ok(Some(mut body)) => {
                    while let Some(Ok(frame)) = body.frame().await {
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

/// A body with a byte for each connection, or `None` from a guest that has not inherited the port.
type Listening = Result<Option<Incoming>, String>;

async fn listen(route: &Route, path: &str) -> Listening {
    let reply = timeout(LISTEN_LIMIT, route.get(path)).await;
    let reply = reply.map_err(|_| "its agent does not answer")?.map_err(|error| causes(&error))?;
    match reply.status() {
        StatusCode::OK => Ok(Some(reply.into_body())),
        StatusCode::NOT_FOUND if path.ends_with("inherited") => Ok(None),
        StatusCode::NOT_FOUND => Err("its agent is from an older release".into()),
        StatusCode::CONFLICT => Err("a program in it listens on that port".into()),
        status => Err(format!("its agent answered {status}")),
    }
}
