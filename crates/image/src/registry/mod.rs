//! The pulling half of the OCI distribution protocol, for one repository.

mod auth;
mod download;
mod error;
mod transport;

use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Response, StatusCode, Url};
use serde::Deserialize;
use tokio::sync::Mutex;

use self::download::Download;
pub use self::error::RegistryError;
use self::transport::{Transport, authority, read_body};
use crate::source::DOCKER_HUB;
use crate::{Credentials, PullOptions, Reference};

const DOCKER_HUB_API: &str = "registry-1.docker.io";
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

#[derive(Debug)]
pub(crate) struct Registry {
    transport: Transport,
    base: Url,
    reference: Reference,
    credentials: Option<Credentials>,
    authorization: Mutex<Option<HeaderValue>>,
}

impl Registry {
    pub async fn connect(
        reference: &Reference,
        options: &PullOptions,
    ) -> Result<Self, RegistryError> {
        let host =
            if reference.registry == DOCKER_HUB { DOCKER_HUB_API } else { &reference.registry };
        let root = |scheme: &str| {
            Url::parse(&format!("{scheme}://{host}/v2/"))
                .map_err(|_| RegistryError::Address(host.to_owned()))
        };
        let mut base = root("https")?;
        let transport = Transport::new(&base, &options.insecure_registries);
        // TLS comes first, so that a login is not sent in the clear where it need not be.
        if transport.is_exempt(&base) && transport.get(&base, HeaderMap::new()).await.is_err() {
            base = root("http")?;
        }
        Ok(Self {
            transport,
            base,
            reference: reference.clone(),
            credentials: options.credentials.clone(),
            authorization: Mutex::default(),
        })
    }

    /// An index or a manifest, by tag or digest.
    pub async fn manifest(&self, name: &str) -> Result<Vec<u8>, RegistryError> {
        let accept = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES))]);
        read_body(self.get("manifests", name, accept).await?).await
    }

    pub async fn small_blob(&self, digest: &str) -> Result<Vec<u8>, RegistryError> {
        read_body(self.get("blobs", digest, HeaderMap::new()).await?).await
    }

    pub fn download<'a>(&'a self, digest: &'a str) -> Download<'a> {
        Download::new(self, digest)
    }

    /// Logs in when challenged, which also renews a token that expires during a long pull.
    async fn get(
        &self,
        kind: &str,
        name: &str,
        mut headers: HeaderMap,
    ) -> Result<Response, RegistryError> {
        let mut url = self.base.clone();
        url.set_path(&format!("/v2/{}/{kind}/{name}", self.reference.repository));
        let sent = self.authorization.lock().await.clone();
        headers.extend(sent.clone().map(|value| (AUTHORIZATION, value)));
        let mut response = self.transport.get(&url, headers.clone()).await?;

        // A host that a redirect led to has no claim on the login.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin()
        {
            let mut current = self.authorization.lock().await;
            if *current == sent {
                *current = Some(auth::answer(self, response.headers()).await?);
            }
            headers.remove(AUTHORIZATION);
            headers.extend(current.clone().map(|value| (AUTHORIZATION, value)));
            drop(current);
            response = self.transport.get(&url, headers).await?;
        }
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::NOT_FOUND => Err(RegistryError::NotFound {
                registry: self.reference.registry.clone(),
                name: match name.contains(':') {
                    true => format!("{}@{name}", self.reference.repository),
                    false => format!("{}:{name}", self.reference.repository),
                },
            }),
            _ => Err(self.refusal(response).await),
        }
    }

    fn denied(&self) -> RegistryError {
        RegistryError::Denied {
            registry: self.reference.registry.clone(),
            repository: self.reference.repository.clone(),
            user: self.credentials.as_ref().map(|login| login.username.clone()),
        }
    }

    async fn refusal(&self, response: Response) -> RegistryError {
        #[derive(Deserialize)]
        struct Body {
            errors: Vec<Detail>,
        }
        #[derive(Deserialize)]
        struct Detail {
            message: String,
        }

        let (host, status) = (authority(response.url()), response.status());
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return self.denied();
        }
        let body = read_body(response).await.unwrap_or_default();
        let details = serde_json::from_slice(&body).map(|body: Body| body.errors);
        let said = details.into_iter().flatten().next().map(|detail| {
            detail.message.chars().filter(|c| !c.is_control()).take(300).collect::<String>()
        });
        RegistryError::Status { host, status, said }
    }
}
