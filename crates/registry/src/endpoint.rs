//! One repository on one host, as one user sees it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_types::pull::Credentials;
use parking_lot::{Mutex, MutexGuard};
use reqwest::header::{HeaderValue, RETRY_AFTER};
use reqwest::{Response, StatusCode, Url};
use serde::Deserialize;
use tokio::sync::OnceCell;

use crate::transport::{Ask, Pools, Transport, authority, fault, header, read_body};
use crate::{Allowed, DOCKER_HUB, Mirror, RegistryError, Repository, Result};

const DOCKER_HUB_API: &str = "registry-1.docker.io";
/// How long a place that has failed is asked only after the others.
const DEMOTED_FOR: Duration = Duration::from_secs(60);
const MOST_NOTES: usize = 1024;

/// What tells one endpoint from another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub host: String,
    pub name: String,
    /// Only a mirror has a fixed scheme. A registry's is found by probing.
    pub scheme: Option<String>,
    pub insecure: Vec<String>,
    pub reach: Vec<Allowed>,
    pub login: Option<Credentials>,
    /// The operator's Docker configuration. Without `login`, it is read at each challenge.
    pub logins: Option<PathBuf>,
    /// What a token is asked for.
    pub scopes: Vec<String>,
}

impl Site {
    pub fn registry(repository: &Repository, actions: &str) -> Self {
        Self {
            host: repository.registry.clone(),
            name: repository.name.clone(),
            scheme: None,
            insecure: repository.insecure.clone(),
            reach: repository.reach.clone(),
            login: repository.login.clone(),
            logins: None,
            scopes: vec![format!("repository:{}:{actions}", repository.name)],
        }
    }

    pub fn mirror(repository: &Repository, mirror: &Mirror) -> Self {
        let name = format!("{}{}", mirror.prefix, repository.name);
        let plain = (mirror.scheme == "http").then(|| mirror.host.clone());
        Self {
            host: mirror.host.clone(),
            scopes: vec![format!("repository:{name}:pull")],
            name,
            scheme: Some(mirror.scheme.clone()),
            insecure: repository.insecure.iter().cloned().chain(plain).collect(),
            reach: repository.reach.clone(),
            login: None,
            logins: None,
        }
    }

    pub fn is_mirror(&self) -> bool {
        self.scheme.is_some()
    }
}

#[derive(Debug)]
pub(crate) struct Endpoint {
    pub site: Site,
    pub transport: Transport,
    /// The API's root, with the scheme that is tried first.
    pub root: Url,
    answering_root: OnceCell<Url>,
    authorization: tokio::sync::Mutex<Option<HeaderValue>>,
    notes: Mutex<Notes>,
}

#[derive(Debug, Default)]
struct Notes {
    unavailable: Option<Instant>,
    /// When it last refused each name.
    refused: HashMap<String, Instant>,
    /// Where it last redirected for each digest.
    locations: HashMap<String, Url>,
}

impl Endpoint {
    pub fn new(site: Site, pools: Arc<Pools>) -> Result<Self> {
        let host = if site.host == DOCKER_HUB { DOCKER_HUB_API } else { &site.host };
        let root = format!("{}://{host}/v2/", site.scheme.as_deref().unwrap_or("https"));
        let root = Url::parse(&root).map_err(|_| RegistryError::Address(host.to_owned()))?;
        Ok(Self {
            transport: Transport::new(pools, &root, site.insecure.clone(), site.reach.clone()),
            site,
            root,
            answering_root: OnceCell::new(),
            authorization: tokio::sync::Mutex::default(),
            notes: Mutex::default(),
        })
    }

    /// `kind` is `manifests`, `blobs` or `referrers`.
    pub async fn url(&self, kind: &str, name: &str) -> Result<Url> {
        let mut url = self.answering_root.get_or_try_init(|| self.probe()).await?.clone();
        url.set_path(&format!("/v2/{}/{kind}/{name}", self.site.name));
        Ok(url)
    }

    /// TLS comes first, so that a login is not sent in the clear where it need not be.
    async fn probe(&self) -> Result<Url> {
        if self.site.is_mirror() || !self.transport.is_exempt(&self.root) {
            return Ok(self.root.clone());
        }
        if self.transport.send(Ask::get(self.root.clone())).await.is_ok() {
            return Ok(self.root.clone());
        }
        let plain = Url::parse(&format!("http://{}/v2/", self.site.host));
        let plain = plain.map_err(|_| RegistryError::Address(self.site.host.clone()))?;
        let response = self.transport.send(Ask::get(plain.clone())).await?;
        // That is how a TLS server, which may have started just now, answers plain HTTP.
        Ok(if response.status() == StatusCode::BAD_REQUEST { self.root.clone() } else { plain })
    }

    /// Logs in when challenged, which also renews a token that has expired.
    pub async fn send(&self, ask: Ask<'_>) -> Result<Response> {
        // Another host, which a redirect or an upload's location names, has no claim on the login.
        let is_own = |url: &Url| self.answering_root.get().map(Url::origin) == Some(url.origin());
        if !is_own(&ask.url) {
            return self.transport.send(ask).await;
        }
        let sent = self.authorization.lock().await.clone();
        let mut response = self.transport.send(ask.clone().authorized(sent.clone())).await?;
        // Some registries answer an expired token with no challenge.
        if response.status() == StatusCode::FORBIDDEN && sent.is_some() && is_own(response.url()) {
            response = self.transport.send(ask.clone()).await?;
        }
        if response.status() != StatusCode::UNAUTHORIZED || !is_own(response.url()) {
            return Ok(response);
        }
        let mut current = self.authorization.lock().await;
        if *current == sent {
            *current = Some(self.answer(response, ask.silence).await?);
        }
        let ask = ask.authorized(current.clone());
        drop(current);
        self.transport.send(ask).await
    }

    /// Like [`Self::send`], with any answer but a success as an error. `name` is a tag or a digest.
    pub async fn fetch(&self, ask: Ask<'_>, name: &str) -> Result<Response> {
        let response = self.send(ask).await?;
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::NOT_FOUND => {
                let separator = if name.contains(':') { '@' } else { ':' };
                let name = format!("{}{separator}{name}", self.site.name);
                Err(RegistryError::NotFound { registry: self.site.host.clone(), name })
            }
            _ => Err(self.refusal(response).await),
        }
    }

    pub fn denied(&self, said: Option<String>) -> RegistryError {
        let (registry, repository) =
            (self.site.host.as_str().into(), self.site.name.as_str().into());
        let user = self.site.login.as_ref().map(|login| login.username.as_str().into());
        if self.site.scopes.iter().any(|scope| scope.ends_with(",push")) {
            return RegistryError::ReadOnly { registry, repository, user, said };
        }
        RegistryError::Denied { registry, repository, user, said }
    }

    pub fn fault(&self, what: &'static str) -> RegistryError {
        fault(&self.root, what)
    }

    pub async fn refusal(&self, response: Response) -> RegistryError {
        #[derive(Deserialize)]
        struct Body {
            errors: Vec<Detail>,
        }
        #[derive(Deserialize)]
        struct Detail {
            message: String,
        }

        let (host, status) = (authority(response.url()), response.status());
        let retry_after = header(&response, RETRY_AFTER).and_then(|it| it.parse::<u32>().ok());
        let retry_after = retry_after.map(|seconds| Duration::from_secs(seconds.into()));
        let body = read_body(response).await.unwrap_or_default();
        let details = serde_json::from_slice(&body).map(|body: Body| body.errors);
        let said = details.into_iter().flatten().next().map(|detail| {
            detail.message.chars().filter(|c| !c.is_control()).take(300).collect::<String>()
        });
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return self.denied(said);
        }
        RegistryError::Status { host, status, said, retry_after }
    }

    fn notes(&self) -> MutexGuard<'_, Notes> {
        let mut notes = self.notes.lock();
        if notes.refused.len() + notes.locations.len() > MOST_NOTES {
            *notes = Notes::default();
        }
        notes
    }

    pub fn note(&self, name: &str, failure: Option<&RegistryError>) {
        let mut notes = self.notes();
        match failure {
            Some(error) if error.is_transient() => notes.unavailable = Some(Instant::now()),
            Some(_) => drop(notes.refused.insert(name.to_owned(), Instant::now())),
            None => {
                notes.unavailable = None;
                notes.refused.remove(name);
            }
        }
    }

    pub fn failed_recently(&self, name: &str) -> bool {
        let notes = self.notes();
        notes.unavailable.iter().chain(notes.refused.get(name)).any(|at| at.elapsed() < DEMOTED_FOR)
    }

    pub fn location(&self, digest: &str) -> Option<Url> {
        self.notes().locations.get(digest).cloned()
    }

    pub fn set_location(&self, digest: &str, location: Option<Url>) {
        match location {
            Some(location) => self.notes().locations.insert(digest.to_owned(), location),
            None => self.notes().locations.remove(digest),
        };
    }
}
