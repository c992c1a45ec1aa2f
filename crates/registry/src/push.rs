//! The pushing half of the distribution protocol.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, stream};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, Response, StatusCode};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::client::Places;
use crate::documents::{BRIEFLY, OCI_INDEX, referrers_tag, tagged_referrers};
use crate::endpoint::{Endpoint, Site};
use crate::transport::{Ask, MakeBody, SILENCE, header, location, silent};
use crate::{Client, OCI_MANIFEST, RegistryError, Repository, Result, digest};

const CHUNK_BYTES: u64 = 512 << 10;
/// A registry hashes and moves a blob before it answers.
const COMMIT_LIMIT: Duration = Duration::from_secs(600);
/// An upload that breaks may have run for longer than any patience.
const UPLOAD_TRIES: u32 = 3;

/// Writes to one repository, in its registry and never in a mirror.
#[derive(Debug)]
pub struct Pusher {
    client: Client,
    endpoint: Arc<Endpoint>,
}

impl Client {
    /// Opens a repository for writing. Fails at once if the login may not push.
    pub async fn pusher(&self, repository: &Repository) -> Result<Pusher> {
        let endpoint = self.endpoint(Site::registry(repository, "pull,push"))?;
        let pusher = Pusher { client: self.clone(), endpoint };
        let begun = pusher.retrying(BRIEFLY, || begin(&pusher.endpoint, &[])).await?;
        pusher.abandon(&begun).await;
        Ok(pusher)
    }
}

impl Pusher {
    pub async fn has(&self, digest: &str) -> Result<bool> {
        let ask = || async {
            let url = self.endpoint.url("blobs", digest).await?;
            self.endpoint.fetch(Ask::new(Method::HEAD, url), digest).await
        };
        match self.retrying(self.client.patience, ask).await {
            Err(RegistryError::NotFound { .. }) => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    /// Whether the registry took the blob over from another of its repositories.
    pub async fn mount(&self, digest: &str, from: &Repository) -> bool {
        let mut site = self.endpoint.site.clone();
        site.scopes.push(format!("repository:{}:pull", from.name));
        let endpoint = self.client.endpoint(site).ok().filter(|e| e.site.host == from.registry);
        let Some(endpoint) = endpoint else { return false };
        let query = [("mount", digest), ("from", &from.name)];
        let Ok(response) = begin(&endpoint, &query).await else { return false };
        let mounted = response.status() == StatusCode::CREATED;
        if !mounted {
            self.abandon(&response).await;
        }
        mounted
    }

    /// Sends the first `size` bytes of `file`. `progress` is told how many have gone.
    pub async fn put_file(
        &self,
        digest: &str,
        file: File,
        size: u64,
        progress: impl Fn(u64) + Send + Sync + 'static,
    ) -> Result<()> {
        let (file, progress, sent) =
            (Arc::new(file), Arc::new(progress), Arc::new(AtomicU64::new(0)));
        let body = || {
            let (progress, sent) = (Arc::clone(&progress), Arc::clone(&sent));
            Body::wrap_stream(chunks(Arc::clone(&file), size, move |bytes| {
                sent.store(bytes, Ordering::Relaxed);
                progress(bytes);
            }))
        };
        let watched = || async {
            let (mut upload, mut seen) = (pin!(self.upload(digest, size, &body)), None);
            loop {
                let limit = if seen == Some(size) { COMMIT_LIMIT } else { SILENCE };
                if let Ok(outcome) = timeout(limit, &mut upload).await {
                    return outcome;
                }
                let now = sent.load(Ordering::Relaxed);
                if seen.replace(now) == Some(now) {
                    return Err(silent(&self.endpoint.root));
                }
            }
        };
        for _ in 1..UPLOAD_TRIES {
            match watched().await {
                Err(error) if error.is_transient() => {}
                outcome => return outcome,
            }
        }
        self.retrying(self.client.patience, watched).await
    }

    /// Sends a small blob unless the registry has it, and gives its digest.
    pub async fn put_bytes(&self, bytes: &[u8]) -> Result<String> {
        let (digest, body) = (digest::of(bytes), || Body::from(bytes.to_vec()));
        let upload = || async {
            let upload = timeout(SILENCE, self.upload(&digest, bytes.len() as u64, &body)).await;
            upload.map_err(|_| silent(&self.endpoint.root))?
        };
        if !self.has(&digest).await? {
            self.retrying(self.client.patience, upload).await?;
        }
        Ok(digest)
    }

    /// Writes an OCI manifest under `tag`, or else under its digest alone, which it gives.
    /// One that has a subject is listed among that one's referrers.
    pub async fn put_manifest(&self, tag: Option<&str>, manifest: &Value) -> Result<String> {
        let bytes = manifest.to_string();
        let digest = digest::of(bytes.as_bytes());
        let response = self.put_document(tag.unwrap_or(&digest), OCI_MANIFEST, &bytes).await?;
        // With that header a registry says that it keeps the list itself.
        if let Some(subject) = manifest["subject"]["digest"].as_str()
            && header(&response, "oci-subject").is_none()
        {
            let list = || tagged_referrers(&self.endpoint, subject);
            let mut entries = self.retrying(self.client.patience, list).await?;
            entries.retain(|entry| entry["digest"] != digest);
            entries.push(json!({
                "mediaType": OCI_MANIFEST,
                "digest": digest,
                "size": bytes.len(),
                "artifactType": manifest["artifactType"],
            }));
            let index = json!({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries});
            self.put_document(&referrers_tag(subject), OCI_INDEX, &index.to_string()).await?;
        }
        Ok(digest)
    }

    async fn put_document(&self, name: &str, kind: &str, text: &str) -> Result<Response> {
        let body = || Body::from(text.to_owned());
        let put = || async {
            let ask = Ask::new(Method::PUT, self.endpoint.url("manifests", name).await?);
            accepted(&self.endpoint, Ask { body: Some(&body), ..ask.header(CONTENT_TYPE, kind) })
                .await
        };
        self.retrying(self.client.patience, put).await
    }

    /// Uploads a blob in one request. The caller must set a time limit.
    async fn upload(&self, digest: &str, size: u64, body: MakeBody<'_>) -> Result<()> {
        let mut url = location(&begin(&self.endpoint, &[]).await?)?;
        url.query_pairs_mut().append_pair("digest", digest);
        let ask = Ask { body: Some(body), silence: Duration::MAX, ..Ask::new(Method::PUT, url) };
        let ask = ask.header(CONTENT_TYPE, "application/octet-stream");
        accepted(&self.endpoint, ask.header(CONTENT_LENGTH, &size.to_string())).await.map(drop)
    }

    /// Cancels an upload. A failure is harmless, as a registry forgets uploads in time.
    async fn abandon(&self, begun: &Response) {
        if let Ok(url) = location(begun) {
            let _ = self.endpoint.send(Ask::new(Method::DELETE, url)).await;
        }
    }

    async fn retrying<T, F: Future<Output = Result<T>>>(
        &self,
        patience: Duration,
        ask: impl Fn() -> F,
    ) -> Result<T> {
        let places = Places { endpoints: vec![Arc::clone(&self.endpoint)], while_busy: patience };
        places.first("", patience, |_| ask()).await
    }
}

async fn begin(endpoint: &Endpoint, query: &[(&str, &str)]) -> Result<Response> {
    let mut url = endpoint.url("blobs", "uploads/").await?;
    if !query.is_empty() {
        url.query_pairs_mut().extend_pairs(query);
    }
    accepted(endpoint, Ask::new(Method::POST, url).header(CONTENT_LENGTH, "0")).await
}

async fn accepted(endpoint: &Endpoint, ask: Ask<'_>) -> Result<Response> {
    let response = endpoint.send(ask).await?;
    if !response.status().is_success() {
        return Err(endpoint.refusal(response).await);
    }
    Ok(response)
}

/// Streams the file by position, as the body of an earlier try may still be reading too.
fn chunks(
    file: Arc<File>,
    size: u64,
    progress: impl Fn(u64) + Send + 'static,
) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    stream::try_unfold(0, move |offset| {
        let (file, length) = (Arc::clone(&file), CHUNK_BYTES.min(size - offset));
        progress(offset + length);
        let read = move || {
            let mut chunk = vec![0; usize::try_from(length).map_err(io::Error::other)?];
            file.read_exact_at(&mut chunk, offset)?;
            Ok(Some((chunk.into(), offset + length)).filter(|_| length > 0))
        };
        async { tokio::task::spawn_blocking(read).await? }
    })
}
