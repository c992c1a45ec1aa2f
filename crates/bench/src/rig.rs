//! What the suites that use the running server share.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aenv_catalog::Catalog;
use aenv_cli::local::LocalServer;
use aenv_client::{Client, Sandbox, SandboxFilter};
use aenv_disks::Disks;
use aenv_server::runtime;
use aenv_types::server::{PoolSize, PoolStatus};
use aenv_types::{Manifest, SandboxId, random_hex};
use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::baseline::Baseline;
use crate::measure::{COMMAND, GAP, Measure, start};
use crate::report::{Phases, Samples};

const SETTLE_LIMIT: Duration = Duration::from_secs(10);
const LABEL: &str = "aenv-bench";

/// The running server, the template under test, and the baseline for that template.
pub struct Rig {
    pub client: Client,
    pub catalog: Catalog,
    pub server: LocalServer,
    pub template: String,
    /// What sandboxes really start from, which may be a variant of the template.
    pub manifest: Manifest,
    pub baseline: Baseline,
    /// The label of this benchmark's sandboxes, and the prefix of its templates' names.
    pub mark: String,
}

pub async fn run(sandbox: &Sandbox, script: &str) -> Result<()> {
    let output = sandbox.run(script).await?;
    ensure!(output.code == 0, "`{script}` ended with {}: {output:?}", output.code);
    Ok(())
}

pub async fn latest_snapshot(catalog: &Catalog, sandbox: &str) -> Result<Manifest> {
    let id: SandboxId = sandbox.parse()?;
    let sandbox = catalog.sandboxes.get(&id).await?.context("the sandbox has gone")?;
    Ok(catalog.snapshots.get(&sandbox.snapshot).await?.context("its snapshot has gone")?.manifest)
}

impl Rig {
    pub async fn prepare(
        server: LocalServer,
        template: &str,
        runtime: &runtime::Args,
    ) -> Result<Self> {
        let client = Client::new(&server.url, &server.key()?)?;
        let catalog = Catalog::open(&server.data_dir.catalog()).await?;
        let disks = Disks::connect(&server.data_dir.run()).await?;
        let probe = client.create(template, json!({})).await?;
        let manifest = latest_snapshot(&catalog, probe.id()).await;
        probe.kill().await?;
        let manifest = manifest?;
        let baseline = Baseline::prepare(runtime, &server.data_dir, &disks, &manifest).await?;
        let mark = format!("bench-{}", random_hex::<4>());
        Ok(Self { client, catalog, server, template: template.into(), manifest, baseline, mark })
    }

    pub async fn create(&self) -> Result<Sandbox> {
        self.create_from(&self.template).await
    }

    pub async fn create_from(&self, template: &str) -> Result<Sandbox> {
        let options =
            json!({"timeout": 3600, "idlePauseSeconds": 0, "metadata": {LABEL: self.mark}});
        Ok(self.client.create(template, options).await?)
    }

    /// Creates a sandbox, and runs the first command in it.
    pub async fn used_sandbox(&self) -> Result<Sandbox> {
        let sandbox = self.create().await?;
        run(&sandbox, COMMAND).await?;
        Ok(sandbox)
    }

    /// Sets the size of the template's pool. With `None`, the size follows demand.
    pub async fn pool(&self, size: Option<u32>) -> Result<()> {
        Ok(self.client.set_pool(&self.template, PoolSize { size, restricted: false }).await?)
    }

    /// Waits a while for the server to refill its pools, so that the next step does not pay for that.
    pub async fn settle(&self) -> Result<()> {
        let (began, is_short) = (Instant::now(), |pool: &PoolStatus| pool.ready < pool.wanted);
        while began.elapsed() < SETTLE_LIMIT
            && self.client.node_status().await?.pools.iter().any(is_short)
        {
            tokio::time::sleep(GAP).await;
        }
        Ok(())
    }

    pub async fn pid(&self, sandbox: &Sandbox) -> Result<u32> {
        let guests = self.client.node_status().await?.guests;
        let guest = guests.iter().find(|guest| guest.sandbox.as_str() == sandbox.id());
        Ok(guest.context("the sandbox is not running")?.pid)
    }

    /// The seconds that the server has spent in each phase of each operation.
    pub async fn spent(&self) -> Result<BTreeMap<(String, String), f64>> {
        let parse = |line: &str| {
            let labels = line.strip_prefix("aenv_phase_seconds_sum{")?;
            let words: Vec<_> = labels.split(['"', ' ']).collect();
            let key = (words.get(1)?.to_string(), words.get(3)?.to_string());
            Some((key, words.last()?.parse().ok()?))
        };
        Ok(self.client.metrics().await?.lines().filter_map(parse).collect())
    }

    pub async fn phases_since(&self, before: &BTreeMap<(String, String), f64>) -> Result<Phases> {
        const ORDER: [&str; 16] = [
            "record", "admit", "files", "network", "spawn", "boot", "flush", "stop", "devices",
            "pages", "load", "agent", "disk", "publish", "proceed", "end",
        ];
        let mut phases = BTreeMap::new();
        for (key, seconds) in self.spent().await? {
            let new = seconds - before.get(&key).unwrap_or(&0.0);
            if new > 0.0 {
                let place = ORDER.iter().position(|name| *name == key.1);
                *phases.entry((place, key.1)).or_default() += new * 1000.0;
            }
        }
        Ok(phases.into_iter().map(|((_, name), ms)| (name, ms)).collect())
    }

    /// Times one request, and notes the server's phases of it.
    pub async fn time<T, E: Into<anyhow::Error>>(
        &self,
        samples: &mut Samples,
        measure: Measure,
        request: impl Future<Output = Result<T, E>>,
    ) -> Result<T> {
        self.settle().await?;
        let before = self.spent().await?;
        let clock = start().await;
        let reply = request.await.map_err(Into::into)?;
        samples.add(measure, clock.elapsed());
        samples.add_phases(measure, self.phases_since(&before).await?);
        Ok(reply)
    }

    pub async fn delete_sandboxes(&self) -> Result<()> {
        let metadata = vec![(LABEL.into(), self.mark.clone())];
        let filter = SandboxFilter { metadata, ..SandboxFilter::default() };
        let kill = async |found: aenv_types::e2b::Listed| {
            let path = format!("/sandboxes/{}", found.identity.sandbox_id);
            self.client.request(aenv_client::Method::DELETE, &path, None).await.map(drop)
        };
        let found = self.client.sandboxes(&filter).await?;
        Ok(stream::iter(found).map(kill).buffer_unordered(8).try_collect().await?)
    }

    /// Leaves the server as it was, also after a failure.
    pub async fn finish(self) -> Result<()> {
        let tidied = async {
            self.delete_sandboxes().await?;
            let names = self.catalog.templates.names(&Default::default(), u32::MAX).await?;
            for name in names.iter().filter(|name| name.starts_with(&self.mark)) {
                self.client.delete_template(name).await?;
            }
            self.pool(None).await
        };
        let tidied = tidied.await;
        self.baseline.finish().await;
        tidied
    }
}
