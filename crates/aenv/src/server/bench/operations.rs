//! What users do, timed from outside, through HTTP.

use std::collections::HashSet;

use aenv_catalog::Catalog;
use aenv_client::{Client, Sandbox};
use aenv_store::Store;
use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::report::{Measure, Samples, start};
use super::{COMMAND, GAP, latest_snapshot};

pub struct Operations<'a> {
    pub client: &'a Client,
    pub catalog: &'a Catalog,
    pub store: &'a Store,
    pub template: &'a str,
}

async fn run_command(sandbox: &Sandbox) -> Result<()> {
    let output = sandbox.run(COMMAND).await?;
    ensure!(output.code == 0, "`{COMMAND}` ended with {}", output.code);
    Ok(())
}

impl Operations<'_> {
    /// Each capture is the first of a sandbox that has run one command.
    pub async fn round(&self, samples: &mut Samples) -> Result<()> {
        self.pause_and_resume(samples).await?;
        self.snapshot(samples).await?;
        self.fork(samples).await
    }

    async fn used_sandbox(&self) -> Result<Sandbox> {
        let sandbox = self.client.create(self.template, json!({})).await?;
        run_command(&sandbox).await?;
        Ok(sandbox)
    }

    async fn pause_and_resume(&self, samples: &mut Samples) -> Result<()> {
        let clock = start(GAP).await;
        let sandbox = self.client.create(self.template, json!({})).await?;
        samples.add(Measure::Start, clock);
        run_command(&sandbox).await?;
        samples.add(Measure::StartToFirstResult, clock);

        let clock = start(GAP).await;
        sandbox.pause().await?;
        samples.add(Measure::Pause, clock);

        let clock = start(GAP).await;
        sandbox.resume().await?;
        samples.add(Measure::Resume, clock);
        run_command(&sandbox).await?;
        samples.add(Measure::ResumeToFirstResult, clock);
        Ok(sandbox.kill().await?)
    }

    async fn snapshot(&self, samples: &mut Samples) -> Result<()> {
        let sandbox = self.used_sandbox().await?;
        let clock = start(GAP).await;
        let first = sandbox.snapshot(None).await?;
        samples.add(Measure::Snapshot, clock);

        let older = latest_snapshot(self.catalog, sandbox.id()).await?;
        let older: HashSet<_> = older.blobs().collect();
        tokio::time::sleep(GAP).await;
        let second = sandbox.snapshot(None).await?;
        let newer = latest_snapshot(self.catalog, sandbox.id()).await?;
        let sizes =
            newer.blobs().filter(|blob| !older.contains(blob)).map(|blob| self.store.size(blob));
        samples.idle_snapshot_bytes.push(sizes.sum::<Result<_, _>>()?);

        for snapshot in [first, second] {
            self.client.delete_template(&snapshot).await?;
        }
        Ok(sandbox.kill().await?)
    }

    async fn fork(&self, samples: &mut Samples) -> Result<()> {
        let parent = self.used_sandbox().await?;
        let clock = start(GAP).await;
        let child = parent.fork(1).await?.pop().context("the fork gave no child")??;
        samples.add(Measure::Fork, clock);
        child.kill().await?;
        Ok(parent.kill().await?)
    }
}
