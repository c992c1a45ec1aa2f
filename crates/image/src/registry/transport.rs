//! HTTP with one rule for the registry, its token service and wherever either redirects:
//! verified TLS, except to hosts that are exempt.

use std::net::IpAddr;
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, LOCATION};
use reqwest::{Client, RequestBuilder, Response, Url, redirect};
use tokio::sync::OnceCell;

use super::RegistryError;
use crate::manifest::MAX_DOCUMENT;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The longest silence. A layer's download as a whole has no limit.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 10;

#[derive(Debug)]
pub(super) struct Transport {
    listed: Vec<String>,
    /// A registry elsewhere may not send the server to its own loopback in the clear.
    loopback_is_exempt: bool,
    verifying: OnceCell<Client>,
    trusting: OnceCell<Client>,
}

impl Transport {
    pub fn new(registry: &Url, listed: &[String]) -> Self {
        Self {
            listed: listed.to_vec(),
            loopback_is_exempt: is_loopback(registry),
            verifying: OnceCell::new(),
            trusting: OnceCell::new(),
        }
    }

    pub fn is_exempt(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or_default();
        let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
        let names_it =
            |entry: &String| [host, &with_port].iter().any(|name| entry.eq_ignore_ascii_case(name));
        (self.loopback_is_exempt && is_loopback(url)) || self.listed.iter().any(names_it)
    }

    /// Follows redirects, keeping `Authorization` from any other origin.
    pub async fn get(&self, url: &Url, mut headers: HeaderMap) -> Result<Response, RegistryError> {
        let mut url = url.clone();
        for _ in 0..MAX_REDIRECTS {
            let request = self.client(&url).await?.get(url.clone()).headers(headers.clone());
            let response = send(request, &url).await?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
            let next = location.and_then(|location| url.join(location).ok());
            let next = next.ok_or_else(|| fault(&url, "redirects to no valid address"))?;
            if next.origin() != url.origin() {
                headers.remove(AUTHORIZATION);
            }
            url = next;
        }
        Err(fault(&url, "redirects without end"))
    }

    /// Posts the query of `url` as a form.
    pub async fn post_query(&self, mut url: Url) -> Result<Response, RegistryError> {
        let form = url.query().unwrap_or_default().to_owned();
        url.set_query(None);
        let request = self.client(&url).await?.post(url.clone()).body(form);
        send(request.header(CONTENT_TYPE, "application/x-www-form-urlencoded"), &url).await
    }

    async fn client(&self, url: &Url) -> Result<&Client, RegistryError> {
        let exempt = self.is_exempt(url);
        if !exempt && url.scheme() != "https" {
            return Err(RegistryError::PlainHttp { host: authority(url) });
        }
        let build = async || {
            let builder = Client::builder()
                .user_agent(concat!("aenv/", env!("CARGO_PKG_VERSION")))
                .redirect(redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                .read_timeout(READ_TIMEOUT);
            if exempt { builder.no_proxy().tls_danger_accept_invalid_certs(true) } else { builder }
                .build()
                .map_err(RegistryError::Client)
        };
        if exempt { &self.trusting } else { &self.verifying }.get_or_try_init(build).await
    }
}

async fn send(request: RequestBuilder, url: &Url) -> Result<Response, RegistryError> {
    // A redirect's URL may hold a signature, so errors name only the host.
    request.send().await.map_err(|error| RegistryError::Unreachable {
        host: authority(url),
        source: error.without_url(),
    })
}

/// A body that is small enough to keep in memory.
pub(super) async fn read_body(mut response: Response) -> Result<Vec<u8>, RegistryError> {
    let url = response.url().clone();
    let read = async {
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| interrupted(&url, error))? {
            body.extend_from_slice(&chunk);
            if body.len() as u64 > MAX_DOCUMENT {
                return Err(fault(&url, "sends more than a manifest or a configuration may hold"));
            }
        }
        Ok(body)
    };
    let timed = tokio::time::timeout(DOCUMENT_TIMEOUT, read).await;
    timed.unwrap_or_else(|_| Err(fault(&url, "answers too slowly")))
}

pub(super) fn interrupted(url: &Url, error: reqwest::Error) -> RegistryError {
    RegistryError::Interrupted { host: authority(url), source: error.without_url() }
}

pub(super) fn fault(url: &Url, fault: &'static str) -> RegistryError {
    RegistryError::Protocol { host: authority(url), fault }
}

pub(super) fn authority(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|a: IpAddr| a.is_loopback())
}
