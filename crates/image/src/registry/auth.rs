//! Answering a registry's challenge, with a password or with a token from its token service.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::Url;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, WWW_AUTHENTICATE};
use serde::Deserialize;

use super::transport::{fault, read_body};
use super::{Registry, RegistryError};
use crate::Credentials;
use crate::credentials::IDENTITY_TOKEN;

/// The `Authorization` that the headers of a 401 ask for.
pub(super) async fn answer(
    registry: &Registry,
    headers: &HeaderMap,
) -> Result<HeaderValue, RegistryError> {
    let values = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
    let challenges: Vec<_> = values.flat_map(ChallengeParser::new).flatten().collect();
    let offered = |scheme| challenges.iter().find(|c| c.scheme.eq_ignore_ascii_case(scheme));
    match (offered("bearer"), offered("basic"), &registry.credentials) {
        (Some(challenge), ..) => bearer(registry, challenge).await,
        (None, Some(_), Some(login)) => basic(login).ok_or_else(|| registry.denied()),
        _ => Err(registry.denied()),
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

async fn bearer(
    registry: &Registry,
    challenge: &ChallengeRef<'_>,
) -> Result<HeaderValue, RegistryError> {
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
    let mut url = realm.ok_or_else(|| fault(&registry.base, "names no valid token service"))?;
    url.query_pairs_mut()
        .extend_pairs(parameter("service").map(|service| ("service", service)))
        .append_pair("scope", &format!("repository:{}:pull", registry.reference.repository));

    let response = match &registry.credentials {
        Some(login) if login.username == IDENTITY_TOKEN => {
            url.query_pairs_mut()
                .append_pair("grant_type", "refresh_token")
                .append_pair("client_id", "aenv")
                .append_pair("refresh_token", &login.password);
            registry.transport.post_query(url.clone()).await?
        }
        login => {
            let header = login.as_ref().and_then(basic).map(|value| (AUTHORIZATION, value));
            registry.transport.get(&url, header.into_iter().collect()).await?
        }
    };
    if !response.status().is_success() {
        return Err(registry.refusal(response).await);
    }
    let grant = serde_json::from_slice::<Grant>(&read_body(response).await?).ok();
    let token = grant.and_then(|g| g.token.filter(|token| !token.is_empty()).or(g.access_token));
    token.and_then(|token| secret("Bearer", &token)).ok_or_else(|| fault(&url, "grants no token"))
}
