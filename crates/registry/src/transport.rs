//! HTTP with one rule for a registry, its token service and wherever either redirects:
//! verified TLS, except to hosts that are exempt; and with an allow list, no host that is not on it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, LOCATION};
use reqwest::{Body, Client, Method, RequestBuilder, Response, StatusCode, Url, redirect};
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::{Allowed, RegistryError, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The longest time that a server may send nothing. A layer's transfer as a whole has no limit.
pub(crate) const SILENCE: Duration = Duration::from_secs(60);
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 10;
/// The most bytes that an index, a manifest or a configuration may take.
pub const MAX_DOCUMENT: u64 = 16 << 20;

pub(crate) type MakeBody<'a> = &'a (dyn Fn() -> Body + Sync);

/// The connections of all of a client's endpoints.
#[derive(Debug, Default)]
pub(crate) struct Pools {
    verifying: OnceCell<Client>,
    trusting: OnceCell<Client>,
}

/// A request that can be sent more than once.
#[derive(Clone)]
pub(crate) struct Ask<'a> {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<MakeBody<'a>>,
    /// How long the answer may take to begin.
    pub silence: Duration,
}

impl Ask<'_> {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: HeaderMap::new(), body: None, silence: SILENCE }
    }

    pub fn get(url: Url) -> Self {
        Self::new(Method::GET, url)
    }

    pub fn within(self, silence: Duration) -> Self {
        Self { silence, ..self }
    }

    /// `value` is the client's own text.
    pub fn header(mut self, name: HeaderName, value: &str) -> Self {
        self.headers.extend(HeaderValue::try_from(value).ok().map(|value| (name, value)));
        self
    }

    pub fn authorized(mut self, authorization: Option<HeaderValue>) -> Self {
        self.headers.extend(authorization.map(|value| (AUTHORIZATION, value)));
        self
    }
}

#[derive(Debug)]
pub(crate) struct Transport {
    pools: Arc<Pools>,
    listed: Vec<String>,
    own: String,
    reach: Vec<Allowed>,
    /// A registry elsewhere may not send the server to its own loopback in the clear.
    loopback_is_exempt: bool,
}

impl Transport {
    pub fn new(pools: Arc<Pools>, root: &Url, listed: Vec<String>, reach: Vec<Allowed>) -> Self {
        Self { pools, listed, own: authority(root), reach, loopback_is_exempt: is_loopback(root) }
    }

    pub fn is_exempt(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or_default();
        let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
        let names_it =
            |entry: &String| [host, &with_port].iter().any(|name| entry.eq_ignore_ascii_case(name));
        (self.loopback_is_exempt && is_loopback(url)) || self.listed.iter().any(names_it)
    }

    /// Follows redirects, keeping `Authorization` from any other origin.
    pub async fn send(&self, ask: Ask<'_>) -> Result<Response> {
        let Ask { method, mut url, mut headers, body, silence } = ask;
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.client(&url).await?.request(method.clone(), url.clone());
            if let Some(body) = body {
                request = request.body(body());
            }
            let response = send(request.headers(headers.clone()), &url, silence).await?;
            let status = response.status();
            let keeps_method =
                matches!(status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
            if !(keeps_method || (status.is_redirection() && method.is_safe())) {
                return Ok(response);
            }
            let next = location(&response)?;
            if next.origin() != url.origin() {
                headers.remove(AUTHORIZATION);
            }
            url = next;
        }
        Err(fault(&url, "redirects without end"))
    }

    /// Posts the query of `url` as a form, to that very host.
    pub async fn post_query(&self, mut url: Url, silence: Duration) -> Result<Response> {
        let form = url.query().unwrap_or_default().to_owned();
        url.set_query(None);
        let request = self.client(&url).await?.post(url.clone()).body(form);
        send(request.header(CONTENT_TYPE, "application/x-www-form-urlencoded"), &url, silence).await
    }

    async fn client(&self, url: &Url) -> Result<&Client> {
        let host = authority(url);
        let is_listed = self.reach.iter().any(|allowed| allowed.has_host(&host));
        if !(self.reach.is_empty() || host == self.own || is_listed) {
            return Err(RegistryError::NotAllowed { host });
        }
        let exempt = self.is_exempt(url);
        if !exempt && url.scheme() != "https" {
            return Err(RegistryError::PlainHttp { host });
        }
        let build = async || {
            let builder = Client::builder()
                .user_agent(concat!("aenv/", env!("CARGO_PKG_VERSION")))
                .redirect(redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT);
            if exempt { builder.no_proxy().tls_danger_accept_invalid_certs(true) } else { builder }
                .build()
                .map_err(RegistryError::Client)
        };
        let Pools { trusting, verifying } = &*self.pools;
        if exempt { trusting } else { verifying }.get_or_try_init(build).await
    }
}

async fn send(request: RequestBuilder, url: &Url, silence: Duration) -> Result<Response> {
    // A redirect's URL may hold a signature, so errors name only the host.
    let answer = timeout(silence, request.send()).await.map_err(|_| silent(url))?;
    answer.map_err(|error| RegistryError::Unreachable {
        host: authority(url),
        source: error.without_url(),
    })
}

pub(crate) fn header(response: &Response, name: impl AsRef<str>) -> Option<&str> {
    response.headers().get(name.as_ref())?.to_str().ok()
}

pub(crate) fn location(response: &Response) -> Result<Url> {
    let next = header(response, LOCATION).and_then(|location| response.url().join(location).ok());
    next.ok_or_else(|| fault(response.url(), "redirects to no valid address"))
}

pub(crate) async fn next_chunk(
    response: &mut Response,
    silence: Duration,
) -> Result<Option<Bytes>> {
    let chunk = timeout(silence, response.chunk()).await.map_err(|_| silent(response.url()))?;
    chunk.map_err(|error| RegistryError::Interrupted {
        host: authority(response.url()),
        source: error.without_url(),
    })
}

/// Reads a body that is small enough to keep in memory.
pub(crate) async fn read_body(mut response: Response) -> Result<Vec<u8>> {
    let url = response.url().clone();
    let read = async {
        let mut body = Vec::new();
        while let Some(chunk) = next_chunk(&mut response, SILENCE).await? {
            body.extend_from_slice(&chunk);
            if body.len() as u64 > MAX_DOCUMENT {
                return Err(fault(&url, "sends more than a manifest or a configuration may hold"));
            }
        }
        Ok(body)
    };
    timeout(DOCUMENT_TIMEOUT, read).await.map_err(|_| silent(&url))?
}

pub(crate) fn silent(url: &Url) -> RegistryError {
    RegistryError::Silent { host: authority(url) }
}

pub(crate) fn fault(url: &Url, fault: &'static str) -> RegistryError {
    RegistryError::Protocol { host: authority(url), fault }
}

pub(crate) fn authority(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|a: IpAddr| a.is_loopback())
}
