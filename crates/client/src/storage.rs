//! How safe captures are, and the upkeep of the store.

use std::collections::BTreeMap;
use std::io;

use aenv_types::storage::{Collected, Expiry, Level, Safety, Usage, Verified};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use reqwest::{Body, Method, RequestBuilder, header};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::client::encode;
use crate::{Client, Error, Result, Sandbox, reply};

/// Keeps a request far below the server's limit on a body.
const IDS_PER_REQUEST: usize = 10_000;

fn template_path(name: &str, rest: &str) -> String {
    format!("/aenv/v1/templates/{}/{rest}", encode(name))
}

impl Client {
    async fn ask<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        reply::json(self.send(request).await?).await
    }

    /// The server answers within a minute, and is asked again for as long as it reports no failure.
    async fn reach(&self, path: &str, level: Level) -> Result<Safety> {
        loop {
            let safety: Safety =
                self.ask(self.keyed(Method::GET, path).query(&[("wait", level)])).await?;
            if safety.level >= level {
                return Ok(safety);
            }
        }
    }

    /// Of a template or a snapshot.
    pub async fn level(&self, name: &str) -> Result<Safety> {
        self.ask(self.keyed(Method::GET, &template_path(name, "level"))).await
    }

    /// Returns once the template or snapshot is as safe as `level`, or the store has failed.
    pub async fn wait_for(&self, name: &str, level: Level) -> Result<Safety> {
        self.reach(&template_path(name, "level"), level).await
    }

    /// Fails unless this server can reach `level`. It is for asking before the work is done.
    pub async fn check_level(&self, level: Level) -> Result<()> {
        self.request(Method::GET, &format!("/aenv/v1/levels/{level}"), None).await.map(drop)
    }

    /// The level of each sandbox's latest capture, by its id.
    pub async fn sandbox_levels(&self, ids: &[&str]) -> Result<BTreeMap<String, Level>> {
        let mut levels = BTreeMap::new();
        for ids in ids.chunks(IDS_PER_REQUEST) {
            let request = self.keyed(Method::POST, "/aenv/v1/levels");
            levels.append(&mut self.ask(request.json(&json!({"sandboxes": ids}))).await?);
        }
        Ok(levels)
    }

    pub async fn usage(&self) -> Result<Usage> {
        self.ask(self.keyed(Method::GET, "/aenv/v1/store")).await
    }

    pub async fn collect(&self) -> Result<Collected> {
        self.ask(self.keyed(Method::POST, "/aenv/v1/store/collect")).await
    }

    /// Also deletes the blobs that were kept in case a newer catalog needs them.
    pub async fn collect_unknown(&self) -> Result<Collected> {
        self.ask(self.keyed(Method::POST, "/aenv/v1/store/collect?unknown=true")).await
    }

    /// Reads every blob of these templates and snapshots, or with no names every blob there is.
    pub async fn verify(&self, names: &[String]) -> Result<Verified> {
        let request = self.keyed(Method::POST, "/aenv/v1/store/verify");
        self.ask(request.json(&json!({"templates": names}))).await
    }

    /// Fills the cache with what a start of the template reads, or with all of it.
    pub async fn prefetch(&self, name: &str, whole: bool) -> Result<()> {
        let body = json!({"whole": whole});
        self.request(Method::POST, &template_path(name, "prefetch"), Some(&body)).await.map(drop)
    }

    pub async fn set_expiry(&self, name: &str, expiry: Expiry) -> Result<()> {
        let body = json!({"expiry": expiry});
        self.request(Method::PUT, &template_path(name, "expiry"), Some(&body)).await.map(drop)
    }

    /// A template or a snapshot as one file.
    pub async fn export_snapshot(
        &self,
        name: &str,
    ) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let response = self.send(self.keyed(Method::GET, &template_path(name, "export"))).await?;
        Ok(response.bytes_stream().map_err(Error::broken))
    }

    /// Takes what [`Self::export_snapshot`] gave, and returns the new snapshot's id.
    pub async fn import_snapshot(
        &self,
        name: Option<&str>,
        file: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<String> {
        let request = self.keyed(Method::POST, "/aenv/v1/imports").query(&[("name", name)]);
        let request = request.header(header::CONTENT_TYPE, "application/octet-stream");
        let imported: Value = self.ask(request.body(Body::wrap_stream(file))).await?;
        reply::text(&imported, "snapshotID")
    }
}

impl Sandbox {
    fn level_path(&self) -> String {
        format!("/aenv/v1/sandboxes/{}/level", encode(self.id()))
    }

    /// Of its latest capture, or of what it started from if it has none.
    pub async fn level(&self) -> Result<Safety> {
        self.client.ask(self.client.keyed(Method::GET, &self.level_path())).await
    }

    /// Returns once its latest capture is as safe as `level`, or the store has failed.
    pub async fn wait_for(&self, level: Level) -> Result<Safety> {
        self.client.reach(&self.level_path(), level).await
    }
}
