//! One server, and the way to it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use aenv_types::Team;
use aenv_types::access::TEAM_HEADER;
use aenv_types::e2b::{Connect, Detail, Started};
use aenv_types::fleet::NODE_HEADER;
use aenv_types::server::ServerInfo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::HeaderValue;
use reqwest::{Certificate, Method, RequestBuilder, Response, StatusCode, Url, redirect};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, Result, Sandbox, reply};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Its clones share their connections.
#[derive(Clone, Debug)]
pub struct Client {
    http: reqwest::Client,
    settings: Arc<Settings>,
}

#[derive(Clone, Debug)]
struct Settings {
    url: Url,
    key: HeaderValue,
    team: Option<Team>,
    node: Option<String>,
    roots: Vec<Certificate>,
    address: Option<SocketAddr>,
}

impl Settings {
    fn build(self) -> Result<Client> {
        let host = self.url.host_str().unwrap_or_default();
        // A redirect would carry the key, or a sandbox's token, to another host.
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("aenv/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_nodelay(true)
            .http1_only();
        if is_loopback(host) || self.address.is_some() {
            builder = builder.no_proxy();
        }
        // Browsers and curl know where these names lead, but not every resolver does.
        let implied = host.ends_with(".localhost").then_some((Ipv4Addr::LOCALHOST, 0).into());
        if let Some(address) = self.address.or(implied) {
            builder = builder.resolve(host, address);
        }
        builder = match self.url.scheme() {
            "https" => builder.tls_certs_merge(self.roots.clone()),
            // Reading the system's roots takes longer than most calls do.
            _ => builder.tls_certs_only([]),
        };
        Ok(Client { http: builder.build().map_err(Error::Setup)?, settings: Arc::new(self) })
    }
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    address.is_ok_and(|address| address.to_canonical().is_loopback())
        || host.rsplit('.').next() == Some("localhost")
}

/// Text as one segment of a path, or as one value of a query.
pub(crate) fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

impl Client {
    /// HTTPS trusts the system's roots, or those that `SSL_CERT_FILE` names.
    pub fn new(url: &str, key: &str) -> Result<Self> {
        let invalid = |reason| Error::Url { url: url.to_owned(), reason };
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| invalid("write http://HOST:PORT or https://api.DOMAIN"))?;
        if url.query().or(url.fragment()).or(url.password()).is_some() || url.username() != "" {
            return Err(invalid("it has a login, a query or a fragment"));
        }
        let key = HeaderValue::from_str(key).ok().filter(|_| key.is_ascii() && !key.is_empty());
        let mut key = key.ok_or(Error::Key)?;
        key.set_sensitive(true);
        Settings { url, key, team: None, node: None, roots: Vec::new(), address: None }.build()
    }

    /// Also trusts the authorities in `pem`.
    pub fn with_root(self, pem: impl AsRef<[u8]>) -> Result<Self> {
        let roots = Certificate::from_pem_bundle(pem.as_ref()).ok();
        let mut settings = Arc::unwrap_or_clone(self.settings);
        settings.roots.extend(roots.filter(|roots| !roots.is_empty()).ok_or(Error::Root)?);
        settings.build()
    }

    /// Connects to `address` without looking the URL's host up.
    pub fn with_address(self, address: SocketAddr) -> Result<Self> {
        Settings { address: Some(address), ..Arc::unwrap_or_clone(self.settings) }.build()
    }

    /// Acts within `team`, which needs an admin's key unless it is the key's own.
    pub fn within(self, team: Team) -> Self {
        let settings = Settings { team: Some(team), ..Arc::unwrap_or_clone(self.settings) };
        Self { settings: Arc::new(settings), ..self }
    }

    /// Has a cluster's `node` answer all that is not about one sandbox. It needs an admin's key.
    pub fn on_node(self, node: &str) -> Self {
        let settings = Settings { node: Some(node.into()), ..Arc::unwrap_or_clone(self.settings) };
        Self { settings: Arc::new(settings), ..self }
    }

    /// The server's URL, without a slash at its end.
    pub fn url(&self) -> &str {
        self.settings.url.as_str().trim_end_matches('/')
    }

    pub(crate) fn keyless(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}/{}", self.url(), path.trim_start_matches('/')))
    }

    pub(crate) fn keyed(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.keyless(method, path).header("x-api-key", self.settings.key.clone());
        let team = self.settings.team.iter().map(|team| (TEAM_HEADER, team.as_str()));
        let node = self.settings.node.iter().filter(|_| !path.contains("/sandboxes/"));
        let headers = team.chain(node.map(|node| (NODE_HEADER, node.as_str())));
        headers.fold(request, |request, (name, value)| request.header(name, value))
    }

    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| {
            if !error.is_connect() {
                return Error::broken(error);
            }
            // The layers above the last say only that connecting failed.
            let chain =
                std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
            let source = chain.last().map(ToString::to_string).unwrap_or_default().into();
            Error::Unreachable { url: self.url().to_owned(), source }
        })?;
        reply::accepted(response).await
    }

    /// Sends the request, and reads its reply. One with no body reads as `()`.
    pub(crate) async fn ask<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        reply::json(self.send(request).await?).await
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.ask(self.keyed(Method::GET, path)).await
    }

    pub(crate) async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        self.ask(self.keyed(Method::POST, path).json(body)).await
    }

    /// Calls any route of the control plane. `path` may have a query. No body reads as `null`.
    pub async fn request(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(StatusCode, Value)> {
        let mut request = self.keyed(method, path);
        if let Some(body) = body {
            request = request.json(body);
        }
        let response = self.send(request).await?;
        Ok((response.status(), reply::json(response).await?))
    }

    pub async fn info(&self) -> Result<ServerInfo> {
        self.get("/aenv/v1/server").await
    }

    /// `options` is a [`aenv_types::e2b::NewSandbox`], or any JSON with fields of one.
    pub async fn create(&self, template: &str, options: impl Serialize) -> Result<Sandbox> {
        let mut new = json!(options);
        // Anything else goes as it is, for the server to refuse.
        if new.is_object() || new.is_null() {
            new["templateID"] = template.into();
        }
        Ok(Sandbox::of(self, self.post("/v2/sandboxes", &new).await?))
    }

    /// Resumes the sandbox if it is paused. It then runs for at least `timeout` seconds, or 300.
    pub async fn connect(&self, id: &str, timeout: Option<u32>) -> Result<Sandbox> {
        let path = format!("/v2/sandboxes/{}/connect", encode(id));
        Ok(Sandbox::of(self, self.post(&path, &Connect { timeout, ..Connect::default() }).await?))
    }

    /// Neither resumes it nor moves its timeout.
    pub async fn sandbox(&self, id: &str) -> Result<Sandbox> {
        Ok(Sandbox::of(self, self.get(&format!("/sandboxes/{}", encode(id))).await?))
    }

    /// As [`Self::sandbox`], with the details that the same reply has.
    pub async fn described(&self, id: &str) -> Result<(Sandbox, Detail)> {
        let detail: Detail = self.get(&format!("/sandboxes/{}", encode(id))).await?;
        let (identity, access) = (detail.listed.identity.clone(), detail.access.clone());
        Ok((Sandbox::of(self, Started { identity, access }), detail))
    }

    /// Deletes a template or a snapshot, or with `:tag` one tag of it.
    pub async fn delete_template(&self, name: &str) -> Result<()> {
        self.ask(self.keyed(Method::DELETE, &format!("/templates/{}", encode(name)))).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_a_servers_url_is_refused() {
        for url in ["", "localhost:8000", "ftp://host", "http://a:b@host", "http://host/?a"] {
            assert!(matches!(Client::new(url, "key"), Err(Error::Url { .. })), "{url}");
        }
    }

    #[test]
    fn a_key_cannot_add_a_header_and_is_never_shown() {
        assert!(matches!(Client::new("http://localhost", "a\r\nb: c"), Err(Error::Key)));
        let client = Client::new("http://localhost", "hush").unwrap();
        assert!(!format!("{client:?}").contains("hush"));
    }

    #[test]
    fn only_loopback_goes_around_a_proxy() {
        assert!(["localhost", "api.localhost", "127.0.0.2", "[::1]"].into_iter().all(is_loopback));
        assert!(!["localhost.test", "notlocalhost", "10.0.0.1"].into_iter().any(is_loopback));
    }
}
