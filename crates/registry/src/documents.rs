//! Manifests, configurations and lists of referrers.

use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;
use reqwest::header::{ACCEPT, CONTENT_TYPE, LINK};
use reqwest::{Method, Response, Url};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::client::Places;
use crate::endpoint::{Endpoint, Site};
use crate::transport::{Ask, header, read_body};
use crate::{Client, RegistryError, Repository, Result, digest};

pub(crate) const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const DOCKER_TYPES: &str = "application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
/// The time to retry for while a user waits, who has most likely mistyped a host.
pub(crate) const BRIEFLY: Duration = Duration::from_secs(1);
/// How long a caller waits to share the request of another.
const MOST_WAIT: Duration = Duration::from_secs(10);
const MOST_PAGES: usize = 8;
const MOST_KEPT: usize = 1024;
const LARGEST_KEPT: usize = 64 << 10;

/// A manifest, an index or a configuration. Its digest is for the caller to check.
#[derive(Clone, Debug)]
pub struct Document {
    pub bytes: Vec<u8>,
    pub media_type: Option<String>,
    from: Arc<Endpoint>,
}

/// A manifest, and when the request that last confirmed it began.
type Kept = Arc<tokio::sync::Mutex<Option<(Document, Instant)>>>;

/// The latest manifests, by where they came from and their names there. Docker Hub counts a GET of
/// a manifest as a pull, and a HEAD as none.
#[derive(Debug)]
pub(crate) struct Manifests(Mutex<LruCache<(Site, String), Kept>>);

impl Default for Manifests {
    fn default() -> Self {
        Self(LruCache::new(MOST_KEPT).into())
    }
}

impl Manifests {
    /// Callers that wait together share one request. None gets an answer from before its own call,
    /// which would hide a tag that has just been pushed.
    async fn read(&self, from: Arc<Endpoint>, name: &str) -> Result<Document> {
        let (called, key) = (Instant::now(), (from.site.clone(), name.to_owned()));
        let slot = {
            let mut all = self.0.lock();
            let slot = all.get(&key).cloned().unwrap_or_default();
            all.insert(key, Arc::clone(&slot));
            slot
        };
        // Behind a registry that does not answer, callers must not time out one after another.
        let Ok(mut kept) = tokio::time::timeout(MOST_WAIT, slot.lock()).await else {
            return read(from, "manifests", name).await;
        };
        let asked = Instant::now();
        if let Some((document, confirmed)) = &mut *kept {
            if *confirmed >= called {
                return Ok(document.clone());
            }
            if told_digest(&from, name).await? == Some(digest::of(&document.bytes)) {
                *confirmed = asked;
                return Ok(document.clone());
            }
        }
        let document = read(from, "manifests", name).await?;
        *kept = (document.bytes.len() <= LARGEST_KEPT).then(|| (document.clone(), asked));
        Ok(document)
    }
}

async fn told_digest(from: &Endpoint, name: &str) -> Result<Option<String>> {
    let head = Ask::new(Method::HEAD, from.url("manifests", name).await?);
    let response = from.send(accepting_manifests(head)).await?;
    let told = header(&response, "docker-content-digest").filter(|it| digest::hex_of(it).is_some());
    Ok(told.filter(|_| response.status().is_success()).map(str::to_owned))
}

impl Client {
    /// Fetches an index or a manifest, by tag or digest.
    pub async fn manifest(&self, repository: &Repository, name: &str) -> Result<Document> {
        let places = self.places(slice::from_ref(repository))?;
        places.first(name, BRIEFLY, |endpoint| self.manifests.read(endpoint, name)).await
    }

    /// The digest of the index or manifest that a tag points at. It waits for no busy registry.
    pub async fn tag_digest(&self, repository: &Repository, tag: &str) -> Result<String> {
        let attempt = |from: Arc<Endpoint>| async move {
            match told_digest(&from, tag).await? {
                Some(told) => Ok(told),
                None => Ok(digest::of(&read(from, "manifests", tag).await?.bytes)),
            }
        };
        let places = self.places(slice::from_ref(repository))?;
        Places { while_busy: Duration::ZERO, ..places }.first(tag, BRIEFLY, attempt).await
    }

    pub async fn small_blob(&self, repository: &Repository, digest: &str) -> Result<Vec<u8>> {
        let places = self.places(slice::from_ref(repository))?;
        Ok(places.first(digest, BRIEFLY, |endpoint| read(endpoint, "blobs", digest)).await?.bytes)
    }
}

impl Document {
    /// The descriptors of the manifests of this type that have this one as their subject.
    /// Only the place that gave this one is asked: behind a mirror, the registry may be out of reach.
    pub async fn referrers(&self, artifact_type: &str) -> Result<Vec<Value>> {
        let subject = digest::of(&self.bytes);
        let mut found = match listed_referrers(&self.from, &subject, artifact_type).await? {
            Some(listed) => listed,
            None => tagged_referrers(&self.from, &subject).await?,
        };
        // A registry need not apply the filter.
        found.retain(|entry| entry["artifactType"] == artifact_type);
        Ok(found)
    }
}

fn accepting_manifests(ask: Ask<'_>) -> Ask<'_> {
    ask.header(ACCEPT, &format!("{OCI_INDEX}, {OCI_MANIFEST}, {DOCKER_TYPES}"))
}

async fn read(from: Arc<Endpoint>, kind: &str, name: &str) -> Result<Document> {
    let mut ask = Ask::get(from.url(kind, name).await?);
    if kind == "manifests" {
        ask = accepting_manifests(ask);
    }
    let response = from.fetch(ask, name).await?;
    let media_type = header(&response, CONTENT_TYPE).and_then(|kind| kind.split(';').next());
    let media_type = media_type.map(str::to_owned);
    let bytes = read_body(response).await?;
    // The next place may have a sound copy.
    let is_sound = || match name.contains(':') {
        true => digest::of(&bytes) == name,
        false => serde_json::from_slice::<IgnoredAny>(&bytes).is_ok(),
    };
    if from.site.is_mirror() && !is_sound() {
        return Err(from.fault("sends another document than was asked for"));
    }
    Ok(Document { bytes, media_type, from })
}

#[derive(Deserialize)]
struct Index {
    manifests: Option<Vec<Value>>,
}

/// Returns `None` if the registry lacks the API, which some say with another status than 404.
async fn listed_referrers(
    endpoint: &Endpoint,
    subject: &str,
    artifact_type: &str,
) -> Result<Option<Vec<Value>>> {
    let mut url = endpoint.url("referrers", subject).await?;
    url.query_pairs_mut().append_pair("artifactType", artifact_type);
    let mut found = Vec::new();
    for _ in 0..MOST_PAGES {
        let response = endpoint.send(Ask::get(url).header(ACCEPT, OCI_INDEX)).await?;
        if !response.status().is_success() {
            return Ok(None);
        }
        let next = next_page(&response);
        let Ok(Index { manifests }) = serde_json::from_slice(&read_body(response).await?) else {
            return Ok(None);
        };
        found.extend(manifests.unwrap_or_default());
        let Some(next) = next else { break };
        url = next;
    }
    Ok(Some(found))
}

fn next_page(response: &Response) -> Option<Url> {
    let link = header(response, LINK)?.split(',').find(|link| link.contains("next"))?;
    response.url().join(link.split_once('<')?.1.split_once('>')?.0).ok()
}

/// The tag of the index in which clients list referrers for a registry that does not.
pub(crate) fn referrers_tag(subject: &str) -> String {
    subject.replace(':', "-")
}

pub(crate) async fn tagged_referrers(
    endpoint: &Arc<Endpoint>,
    subject: &str,
) -> Result<Vec<Value>> {
    match read(Arc::clone(endpoint), "manifests", &referrers_tag(subject)).await {
        Err(RegistryError::NotFound { .. }) => Ok(Vec::new()),
        read => {
            let index = serde_json::from_slice::<Index>(&read?.bytes).ok();
            let no_index = || endpoint.fault("has no index under the tag of an image's referrers");
            index.and_then(|index| index.manifests).ok_or_else(no_index)
        }
    }
}
