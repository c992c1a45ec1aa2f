//! What the host itself asks of a guest's agent. Every reply is bounded in size and in time.

use std::time::{Duration, SystemTime};

use aenv_types::agent::{
    COMPARE_PATH, Compare, DriveMount, INIT_PATH, Init, Mirrors, RECLAIM_PATH, Reclaim,
    SETTLE_PATH, SYNC_PATH, SYSTEMD_PATH, USAGE_PATH, Usage,
};
use aenv_types::checkpoint::Diff;
use aenv_types::{Blame, Defaults, Drive, Kind, Refusable, Time, causes, now, random_bytes};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::{Method, Request, StatusCode, header};

use super::route::whole;
use super::{End, Guest, Route};

const MOST_REPLY_BYTES: usize = 1 << 20;
/// Under the 60 s after which E2B's SDKs give up, so that they get the cause.
pub(super) const START_LIMIT: Duration = Duration::from_secs(45);
const ANSWER_LIMIT: Duration = Duration::from_secs(10);
const COMPARE_LIMIT: Duration = Duration::from_secs(900);
const FLUSH_LIMIT: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("the guest's agent did not answer within {} s", .0.as_secs())]
    Silent(Duration),
    #[error("the guest's agent failed: {0}")]
    Failed(String),
    /// It was silent or failed, at a time when the platform was not running or serving it.
    #[error("the guest could not answer: {0}")]
    Disturbed(String),
    #[error("the server is stopping")]
    Stopping,
    #[error("{0}")]
    MountPoint(String),
    #[error("{0}")]
    Startup(String),
    #[error("{0}")]
    Ended(End),
}

impl Refusable for AgentError {
    fn kind(&self) -> Kind {
        match self {
            Self::Silent(_) | Self::Failed(_) => Kind::Unresponsive,
            Self::MountPoint(_) | Self::Startup(_) => Kind::Invalid,
            Self::Disturbed(_) => Kind::Fault,
            Self::Stopping => Kind::Stopping,
            // The sandbox may well go on, if this was only a copy of it.
            Self::Ended(end) if end.blame() == Blame::Agent => Kind::Unresponsive,
            Self::Ended(end) => end.kind(),
        }
    }
}

impl Guest {
    /// Brings the clock and the settings of a guest that has kept running up to date.
    pub(super) async fn refresh(&self) -> Result<(), AgentError> {
        self.init(false, ANSWER_LIMIT).await
    }

    /// Sends the agent its identity, the time, entropy and settings. `restored` marks a new VM.
    pub(super) async fn init(&self, restored: bool, limit: Duration) -> Result<(), AgentError> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mount =
            |drive: &Drive| DriveMount { path: drive.path.clone(), writable: drive.writable };
        let config = &self.host.config;
        let roots = [
            Some(&config.egress_certificate).filter(|_| self.trusts_egress),
            config.mirror_roots.as_ref().filter(|_| self.uses_mirrors),
        ];
        let roots = Vec::from_iter(roots.into_iter().flatten().map(String::as_str));
        let filled_drives = self.drives.iter().filter(|drive| !drive.layers.is_empty());
        let init = Init {
            restored,
            identity: self.identity.clone(),
            unix_nanos: u64::try_from(now.as_nanos()).unwrap_or(u64::MAX),
            entropy: random_bytes(),
            // The host runs the start command, whose variables may be a build's secrets.
            defaults: Defaults { startup: None, ..self.defaults.clone() },
            trust: (!roots.is_empty()).then(|| roots.concat()),
            mirrors: if self.uses_mirrors { config.mirrors.clone() } else { Mirrors::default() },
            mounts: self.mounts.clone(),
            drives: filled_drives.map(mount).collect(),
            purpose: self.purpose,
        };
        let body = serde_json::to_vec(&init).map_err(failed)?;
        self.ask(Method::POST, INIT_PATH, body, limit).await.map(drop)
    }

    pub async fn flush(&self) -> Result<(), AgentError> {
        self.ask(Method::POST, SYNC_PATH, Vec::new(), FLUSH_LIMIT).await.map(drop)
    }

    /// Has the guest write out its files for good. Nothing but its agent runs afterwards.
    pub async fn settle(&self) -> Result<(), AgentError> {
        self.ask(Method::POST, SETTLE_PATH, Vec::new(), FLUSH_LIMIT).await.map(drop)
    }

    pub async fn compare(&self, compare: &Compare) -> Result<Diff, AgentError> {
        let body = serde_json::to_vec(compare).map_err(failed)?;
        let reply = self.ask(Method::POST, COMPARE_PATH, body, COMPARE_LIMIT);
        serde_json::from_slice(&reply.await?).map_err(failed)
    }

    pub(crate) async fn check_health(&self) -> Result<(), AgentError> {
        self.ask(Method::GET, "/health", Vec::new(), ANSWER_LIMIT).await.map(drop)
    }

    pub(super) async fn ask(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
        limit: Duration,
    ) -> Result<Bytes, AgentError> {
        // A stop waits for every sandbox, so one that does not answer would keep the server down.
        let holds_up_stop = async {
            self.host.stopping.cancelled().await;
            tokio::time::sleep(ANSWER_LIMIT).await;
        };
        let ask = async {
            tokio::select! {
                biased;
                end = self.stopped() => Err(AgentError::Ended(end)),
                () = holds_up_stop => Err(AgentError::Stopping),
                reply = self.route.ask(method, path, body, limit) => reply,
            }
        };
        let began = now();
        match ask.await {
            Err(error) => Err(self.judge(error, began).await),
            Ok(reply) => Ok(reply),
        }
    }

    /// Decides whose fault it is that a request to the agent, which began at `began`, has failed.
    pub async fn judge(&self, error: AgentError, began: Time) -> AgentError {
        self.watched.judge(error, began, self.stopped()).await
    }
}

impl Route {
    pub(crate) async fn reclaim(&self, reclaim: Reclaim) -> Result<(), AgentError> {
        let body = serde_json::to_vec(&reclaim).map_err(failed)?;
        self.ask(Method::POST, RECLAIM_PATH, body, FLUSH_LIMIT).await.map(drop)
    }

    pub(crate) async fn usage(&self) -> Result<Usage, AgentError> {
        let reply = self.ask(Method::GET, USAGE_PATH, Vec::new(), ANSWER_LIMIT);
        serde_json::from_slice(&reply.await?).map_err(failed)
    }

    async fn ask(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
        limit: Duration,
    ) -> Result<Bytes, AgentError> {
        let exchange = async {
            let request = Request::builder().method(method).uri(path);
            let request = request.header(header::CONTENT_TYPE, "application/json");
            let request = request.body(whole(body.into())).map_err(failed)?;
            let (head, body) = self.send_to_agent(request).await.map_err(failed)?.into_parts();
            let body = Limited::new(body, MOST_REPLY_BYTES).collect().await;
            let body = body.map_err(|error| AgentError::Failed(causes(&*error)))?.to_bytes();
            if head.status.is_success() {
                return Ok(body);
            }
            let text: String = String::from_utf8_lossy(&body).chars().take(500).collect();
            let error = match (path, head.status) {
                (INIT_PATH, StatusCode::CONFLICT) => AgentError::MountPoint,
                (SYSTEMD_PATH, StatusCode::BAD_REQUEST) => AgentError::Startup,
                (_, status) => {
                    return Err(AgentError::Failed(format!("{status} {}", text.escape_debug())));
                }
            };
            let fault: serde_json::Value = serde_json::from_slice(&body).map_err(failed)?;
            let message = fault["message"].as_str().unwrap_or_default().chars();
            Err(error(message.filter(|c| !c.is_control()).take(2000).collect()))
        };
        tokio::time::timeout(limit, exchange).await.map_err(|_| AgentError::Silent(limit))?
    }
}

pub(super) fn failed(error: impl std::error::Error) -> AgentError {
    AgentError::Failed(causes(&error))
}
