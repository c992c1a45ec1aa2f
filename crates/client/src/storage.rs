//! How safe captures are, and the upkeep of the store.

use std::collections::BTreeMap;
use std::io;

use aenv_types::storage::{
    Collected, Expiry, Holding, Imported, Level, LevelsRequest, NewExpiry, PrefetchRequest, Safety,
    Usage, Verified, VerifyRequest,
};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use reqwest::{Body, Method, header};

use crate::client::encode;
use crate::{Client, Error, Result, Sandbox};

/// Keeps a request far below the server's limit on a body.
const IDS_PER_REQUEST: usize = 10_000;

fn template_path(name: &str, rest: &str) -> String {
    format!("/aenv/v1/templates/{}/{rest}", encode(name))
}

impl Client {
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

    /// How safe a template or a snapshot is.
    pub async fn level(&self, name: &str) -> Result<Safety> {
        self.get(&template_path(name, "level")).await
    }

    /// Returns once the template or snapshot is as safe as `level`, or the store has failed.
    pub async fn wait_for(&self, name: &str, level: Level) -> Result<Safety> {
        self.reach(&template_path(name, "level"), level).await
    }

    /// Fails unless this server can reach `level`. It is for asking before the work is done.
    pub async fn check_level(&self, level: Level) -> Result<()> {
        self.get(&format!("/aenv/v1/levels/{level}")).await
    }

    /// The level of each sandbox's latest capture, by its id.
    pub async fn sandbox_levels(&self, ids: &[&str]) -> Result<BTreeMap<String, Level>> {
        let mut levels = BTreeMap::new();
        for ids in ids.chunks(IDS_PER_REQUEST) {
            let sandboxes = ids.iter().filter_map(|id| id.parse().ok()).collect();
            levels.append(&mut self.post("/aenv/v1/levels", &LevelsRequest { sandboxes }).await?);
        }
        Ok(levels)
    }

    pub async fn usage(&self) -> Result<Usage> {
        self.get("/aenv/v1/store").await
    }

    pub async fn holdings(&self) -> Result<Vec<Holding>> {
        self.get("/aenv/v1/store/holdings").await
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
        self.post("/aenv/v1/store/verify", &VerifyRequest { templates: names.into() }).await
    }

    /// Fills the cache with what a start of the template reads, or with all of it.
    pub async fn prefetch(&self, name: &str, whole: bool) -> Result<()> {
        self.post(&template_path(name, "prefetch"), &PrefetchRequest { whole }).await
    }

    pub async fn set_expiry(&self, name: &str, expiry: Expiry) -> Result<()> {
        self.ask(
            self.keyed(Method::PUT, &template_path(name, "expiry")).json(&NewExpiry { expiry }),
        )
        .await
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
        Ok(self.ask::<Imported>(request.body(Body::wrap_stream(file))).await?.snapshot_id)
    }
}

impl Sandbox {
    /// How safe its latest capture is, or what it started from if it has none.
    pub async fn level(&self) -> Result<Safety> {
        self.client.get(&self.own_path("level")).await
    }

    /// Returns once its latest capture is as safe as `level`, or the store has failed.
    pub async fn wait_for(&self, level: Level) -> Result<Safety> {
        self.client.reach(&self.own_path("level"), level).await
    }
}
