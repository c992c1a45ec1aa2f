//! One Dockerfile and its context, from the disk to the end of their build.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_client::Client;
use aenv_dockerfile::{Dockerfile, Plan, decode};
use aenv_registry::{Source, docker_credentials};
use aenv_types::build::{BuildRequest, Failure, LogLine, SEND_CONTEXT_HINT, Tally};
use aenv_types::storage::Level;
use aenv_types::{BuildId, causes};
use anyhow::{Context as _, Result, anyhow};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;
use tokio_util::sync::CancellationToken;

use super::context::Context;
use crate::failure::maybe_hinted;
use crate::print;

pub struct Task {
    pub request: BuildRequest,
    context: Option<Arc<Context>>,
    dir: PathBuf,
    file: PathBuf,
}

pub fn dockerfile_in(dir: &Path) -> Option<PathBuf> {
    let names = ["Dockerfile", "dockerfile", "Containerfile"];
    names.into_iter().map(|name| dir.join(name)).find(|file| file.is_file())
}

/// A directory's name or path, as one that a template may have.
pub fn name_for(path: impl AsRef<OsStr>) -> String {
    let text = path.as_ref().to_string_lossy().to_lowercase();
    let name = text.replace(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c), "-");
    name.trim_start_matches(['.', '_', '-']).to_owned()
}

impl Task {
    pub async fn read(dir: PathBuf, file: PathBuf, request: BuildRequest) -> Result<Self> {
        spawn_blocking(move || Self::read_here(dir, file, request, false)).await?
    }

    fn read_here(
        dir: PathBuf,
        file: PathBuf,
        mut request: BuildRequest,
        needs_context: bool,
    ) -> Result<Self> {
        let mut plan = || -> Result<Plan> {
            let explain =
                |error: aenv_dockerfile::Error| maybe_hinted(error.to_string(), error.hint);
            request.dockerfile = decode(&std::fs::read(&file)?).map_err(explain)?;
            let parsed = Dockerfile::parse(&request.dockerfile).map_err(explain)?;
            parsed.plan(request.target.as_deref(), &request.args).map_err(explain)
        };
        let plan = plan().with_context(|| format!("cannot read {}", file.display()))?;
        let context = (needs_context || plan.reads_context())
            .then(|| Context::read(&dir, &file))
            .transpose()?;
        request.context = context.as_ref().map(|context| context.digest.clone());

        // Everything that decides the template, but for what a registry holds.
        let lasting =
            BuildRequest { no_cache: false, secrets: Default::default(), ..request.clone() };
        let digest = Sha256::digest(json!(lasting).to_string());
        request.source = Some(format!("Dockerfile@{}", hex::encode(&digest[..12])));
        for source in plan.named.iter().filter_map(|name| name.parse::<Source>().ok()) {
            let Some(host) = source.registry() else { continue };
            match docker_credentials(host) {
                Ok(login) => request.logins.extend(login.map(|login| (host.to_owned(), login))),
                // The name may be a template's, or the image public.
                Err(error) => print::note(format_args!("warning: {}", causes(&error))),
            }
        }
        Ok(Self { request, context: context.map(Arc::new), dir, file })
    }

    /// Runs the build to its end. An interruption cancels the build on the server.
    pub async fn build(
        &self,
        client: &Client,
        interrupted: &CancellationToken,
        mut on_line: impl FnMut(&LogLine),
    ) -> Result<Result<(BuildId, Tally), Failure>> {
        match self.attempt(client, interrupted, &mut on_line).await? {
            Err(failure) if failure.hint.as_deref() == Some(SEND_CONTEXT_HINT) => {
                let (dir, file, request) =
                    (self.dir.clone(), self.file.clone(), self.request.clone());
                let whole = spawn_blocking(move || Self::read_here(dir, file, request, true));
                whole.await??.attempt(client, interrupted, on_line).await
            }
            ended => Ok(ended),
        }
    }

    async fn attempt(
        &self,
        client: &Client,
        interrupted: &CancellationToken,
        on_line: impl FnMut(&LogLine),
    ) -> Result<Result<(BuildId, Tally), Failure>> {
        let sent = interrupted.run_until_cancelled(self.send_context(client)).await;
        sent.context("interrupted")??;
        let build = client.start_build(&self.request).await?.build;
        match interrupted.run_until_cancelled(client.follow_build(&build, on_line)).await {
            Some(ended) => Ok(ended?.map(|tally| (build, tally))),
            None => {
                client.cancel_build(&build).await?;
                Err(anyhow!("the build was cancelled"))
            }
        }
    }

    pub async fn reach(
        &self,
        client: &Client,
        level: Option<Level>,
        interrupted: &CancellationToken,
    ) -> Result<()> {
        let Some(level) = level else { return Ok(()) };
        let reached = interrupted.run_until_cancelled(client.wait_for(&self.request.name, level));
        Ok(reached.await.context("interrupted")?.map(drop)?)
    }

    async fn send_context(&self, client: &Client) -> Result<()> {
        let Some(context) = self.context.clone() else { return Ok(()) };
        let digest = context.digest.clone();
        if !client.has_context(&digest).await? {
            let tar = tokio::fs::File::from(spawn_blocking(move || context.tar()).await??);
            client.send_context(&digest, ReaderStream::with_capacity(tar, 256 << 10)).await?;
        }
        Ok(())
    }
}
