//! One sandbox: its lifecycle, and the way to its agent.

use std::fmt;

use aenv_types::agent;
use aenv_types::copy::{Copied, CopyRequest};
use aenv_types::disturbance::Reported;
use aenv_types::e2b::{
    Detail, Fork, Listed, Logs, NewSnapshot, Note, Snapshot, Started, Status, Timeout,
};

use base64::prelude::*;
use chrono::DateTime;
use reqwest::{Method, RequestBuilder, StatusCode, Upgraded, header};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::client::encode;
use crate::{Client, Refusal, Result, reply};

/// Dropping it leaves the sandbox as it is.
#[derive(Clone)]
pub struct Sandbox {
    pub(crate) client: Client,
    id: String,
    token: Option<String>,
}

/// One child in the reply to a fork.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Forked {
    Sandbox(Started),
    Error(Value),
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sandbox").field("id", &self.id).finish_non_exhaustive()
    }
}

impl Sandbox {
    pub(crate) fn of(client: &Client, Started { identity, access }: Started) -> Self {
        Self { client: client.clone(), id: identity.sandbox_id, token: access.envd_access_token }
    }

    pub(crate) fn all_of(client: &Client, children: Vec<Forked>) -> Vec<Result<Self>> {
        let child = |child| match child {
            Forked::Sandbox(started) => Ok(Self::of(client, started)),
            Forked::Error(error) => Err(Refusal::of(StatusCode::CREATED, &error).into()),
        };
        children.into_iter().map(child).collect()
    }

    fn path(&self, rest: &str) -> String {
        format!("/sandboxes/{}{rest}", encode(&self.id))
    }

    pub(crate) fn own_path(&self, rest: &str) -> String {
        format!("/aenv/v1{}/{rest}", self.path(""))
    }

    /// Calls any route under `/sandboxes/{id}`, such as `/metrics`.
    pub async fn request(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        Ok(self.client.request(method, &self.path(path), body).await?.1)
    }

    /// Its log from `start` on, which is in milliseconds since 1970.
    pub async fn logs(&self, start: i64) -> Result<Logs> {
        self.client.get(&self.path(&format!("/logs?start={start}"))).await
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// What its agent is called with. Empty if it was started with `secure: false`.
    pub fn token(&self) -> &str {
        self.token.as_deref().unwrap_or_default()
    }

    pub async fn info(&self) -> Result<Detail> {
        self.client.get(&self.path("")).await
    }

    /// One that is paused already gives 409.
    pub async fn pause(&self) -> Result<()> {
        self.request(Method::POST, "/pause", None).await.map(drop)
    }

    /// It then runs for at least 300 seconds.
    pub async fn resume(&self) -> Result<()> {
        self.client.connect(&self.id, None).await.map(drop)
    }

    pub async fn kill(&self) -> Result<()> {
        self.request(Method::DELETE, "", None).await.map(drop)
    }

    /// Sets its timeout from now, whether that is sooner or later than before.
    pub async fn set_timeout(&self, seconds: u32) -> Result<()> {
        self.client.post(&self.path("/timeout"), &Timeout { timeout: seconds }).await
    }

    /// Lets it run for at least `seconds` more, and says how many it has. Unlike
    /// [`Client::connect`] it never resumes: a paused sandbox gives `None`.
    pub async fn keep_alive(&self, seconds: u32) -> Result<Option<u32>> {
        let request = self.client.keyed(Method::GET, &self.path(""));
        let response = self.client.send(request).await?;
        // By the server's clock, which may not be this machine's.
        let date = response.headers().get(header::DATE).and_then(|date| date.to_str().ok());
        let now = date.and_then(|date| DateTime::parse_from_rfc2822(date).ok());
        let now = now.map_or_else(aenv_types::now, |now| now.to_utc());
        let info: Listed = reply::json(response).await?;
        if info.state != Status::Running {
            return Ok(None);
        }
        match u32::try_from((info.end_at - now).num_seconds()) {
            Ok(left) if left > seconds => Ok(Some(left)),
            _ => self.set_timeout(seconds).await.map(|()| Some(seconds)),
        }
    }

    pub async fn set_note(&self, note: String) -> Result<()> {
        let request = self.client.keyed(Method::PUT, &self.own_path("note"));
        self.client.ask(request.json(&Note { note: Some(note) })).await
    }

    /// What the platform did that its programs may have felt, oldest first.
    pub async fn disturbances(&self) -> Result<Vec<Reported>> {
        self.client.get(&self.own_path("disturbances")).await
    }

    /// Each child starts or fails by itself.
    pub async fn fork(&self, count: u32) -> Result<Vec<Result<Self>>> {
        self.fork_for(count, None).await
    }

    /// The children run for `timeout` seconds, or 300.
    pub async fn fork_for(&self, count: u32, timeout: Option<u32>) -> Result<Vec<Result<Self>>> {
        let fork = Fork { count: Some(count), timeout };
        Ok(Self::all_of(&self.client, self.client.post(&self.path("/fork"), &fork).await?))
    }

    /// Gives the snapshot's id, which starts and is deleted as a template is.
    pub async fn snapshot(&self, name: Option<&str>) -> Result<String> {
        let new = NewSnapshot { name: name.map(Into::into), memory: None };
        Ok(self.client.post::<Snapshot>(&self.path("/snapshots"), &new).await?.snapshot_id)
    }

    /// Replaces paths of this sandbox with those of another, or of a checkpoint.
    pub async fn copy(&self, request: &CopyRequest) -> Result<Copied> {
        self.client.post(&self.own_path("copies"), request).await
    }

    /// A TCP connection to a port of the guest.
    pub async fn dial(&self, port: u16) -> Result<Upgraded> {
        self.client.upgrade(&self.own_path(&format!("ports/{port}"))).await
    }

    pub(crate) fn agent(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.keyless(method, path);
        let request =
            request.header("e2b-sandbox-id", &self.id).header("e2b-sandbox-port", agent::PORT);
        self.token.iter().fold(request, |request, token| request.header("x-access-token", token))
    }

    pub(crate) fn rpc(&self, path: &str, user: Option<&str>) -> RequestBuilder {
        user.iter().fold(self.agent(Method::POST, path), |request, user| {
            let login = BASE64_STANDARD.encode(format!("{user}:"));
            request.header(header::AUTHORIZATION, format!("Basic {login}"))
        })
    }

    /// Calls a unary RPC of the agent, such as `/filesystem.Filesystem/Stat`.
    pub async fn call<T: DeserializeOwned>(
        &self,
        path: &str,
        user: Option<&str>,
        message: &Value,
    ) -> Result<T> {
        self.client.ask(self.rpc(path, user).json(message)).await
    }
}
