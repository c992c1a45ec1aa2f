//! Answering a registry's challenge, with a password or with a token from its token service.

use std::time::Duration;

use aenv_types::pull::Credentials;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::header::{HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Response, Url};
use serde::Deserialize;

use crate::Result;
use crate::credentials::look_up;
use crate::endpoint::Endpoint;
use crate::transport::{Ask, fault, read_body};

/// The user name with which Docker marks a password as an OAuth refresh token.
pub(crate) const IDENTITY_TOKEN: &str = "<token>";

impl Endpoint {
    /// Returns the `Authorization` that a 401 asks for.
    pub async fn answer(&self, refusal: Response, silence: Duration) -> Result<HeaderValue> {
        let (headers, login) = (refusal.headers().clone(), self.login().await?);
        let values =
            headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let challenges: Vec<_> = values.flat_map(ChallengeParser::new).flatten().collect();
        let offered = |scheme| challenges.iter().find(|c| c.scheme.eq_ignore_ascii_case(scheme));
        match (offered("bearer"), offered("basic"), &login) {
            (Some(challenge), ..) => self.bearer(challenge, &login, silence).await,
            (None, Some(_), Some(login)) => basic(login).ok_or_else(|| self.denied(None)),
            _ => Err(self.refusal(refusal).await),
        }
    }

    async fn login(&self) -> Result<Option<Credentials>> {
        let (None, Some(file)) = (&self.site.login, self.site.logins.clone()) else {
            return Ok(self.site.login.clone());
        };
        let host = self.site.host.clone();
        let found = tokio::task::spawn_blocking(move || look_up(&file, &host)).await;
        Ok(found.map_err(|_| self.denied(None))??)
    }

    async fn bearer(
        &self,
        challenge: &ChallengeRef<'_>,
        login: &Option<Credentials>,
        silence: Duration,
    ) -> Result<HeaderValue> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }

        let parameter = |name: &str| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = parameter("realm").and_then(|realm| Url::parse(&realm).ok());
        let mut url = realm.ok_or_else(|| self.fault("names no valid token service"))?;
        url.query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .extend_pairs(self.site.scopes.iter().map(|scope| ("scope", scope)));

        let response = match login {
            Some(login) if login.username == IDENTITY_TOKEN => {
                url.query_pairs_mut()
                    .append_pair("grant_type", "refresh_token")
                    .append_pair("client_id", "aenv")
                    .append_pair("refresh_token", &login.password);
                self.transport.post_query(url.clone(), silence).await?
            }
            login => {
                let ask = Ask::get(url.clone()).authorized(login.as_ref().and_then(basic));
                self.transport.send(ask.within(silence)).await?
            }
        };
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        let grant = serde_json::from_slice::<Grant>(&read_body(response).await?).ok();
        let token =
            grant.and_then(|g| g.token.filter(|token| !token.is_empty()).or(g.access_token));
        token
            .and_then(|token| secret("Bearer", &token))
            .ok_or_else(|| fault(&url, "grants no token"))
    }
}

fn basic(login: &Credentials) -> Option<HeaderValue> {
    secret("Basic", &STANDARD.encode(format!("{}:{}", login.username, login.password)))
}

fn secret(scheme: &str, text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {text}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}
