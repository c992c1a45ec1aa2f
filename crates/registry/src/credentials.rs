//! The logins that `docker login` keeps.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use aenv_types::pull::Credentials;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use crate::DOCKER_HUB;
use crate::auth::IDENTITY_TOKEN;

/// The name under which Docker files its own registry.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Debug, thiserror::Error)]
pub enum CredentialsError {
    #[error("cannot read {}", path.display())]
    Read { path: PathBuf, source: io::Error },
    // Without the parser's own words, which may quote a secret.
    #[error("{} is not a Docker configuration: see line {line}", path.display())]
    Malformed { path: PathBuf, line: usize },
    #[error("the login for {registry} in {} is not `user:password` in base64", path.display())]
    Login { path: PathBuf, registry: String },
    #[error("the credential helper `{program}` failed")]
    Helper { program: String, source: io::Error },
}

impl CredentialsError {
    pub fn hint(&self) -> Option<String> {
        match self {
            Self::Read { .. } | Self::Malformed { .. } => None,
            Self::Login { registry, .. } => Some(format!("run `docker login {registry}` again")),
            Self::Helper { .. } => {
                Some("`credsStore` or `credHelpers` in Docker's config.json names it".to_owned())
            }
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Login>,
    creds_store: Option<String>,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

/// The login for `registry` in `$DOCKER_CONFIG/config.json` or `~/.docker/config.json`.
/// It blocks while a credential helper runs.
pub fn docker_credentials(registry: &str) -> Result<Option<Credentials>, CredentialsError> {
    let chosen = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let dir = chosen.or_else(|| Some(env::home_dir()?.join(".docker")));
    dir.map_or(Ok(None), |dir| look_up(&dir.join("config.json"), registry))
}

pub(crate) fn look_up(
    path: &Path,
    registry: &str,
) -> Result<Option<Credentials>, CredentialsError> {
    let text = match fs::read(path) {
        Ok(text) if text.trim_ascii().is_empty() => return Ok(None),
        Ok(text) => text,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(source) => return Err(CredentialsError::Read { path: path.to_owned(), source }),
    };
    let config: Config = serde_json::from_slice(&text)
        .map_err(|error| CredentialsError::Malformed { path: path.into(), line: error.line() })?;

    let helper = entry(&config.cred_helpers, registry).or(config.creds_store.as_ref());
    if let Some(helper) = helper.filter(|helper| !helper.is_empty()) {
        let program = format!("docker-credential-{helper}");
        let server = if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { registry };
        match ask(&program, server) {
            Ok(None) => {}
            Ok(found) => return Ok(found),
            Err(source) => return Err(CredentialsError::Helper { program, source }),
        }
    }

    let Some(login) = entry(&config.auths, registry) else { return Ok(None) };
    let pair = |username: &str, password: &str| Credentials {
        username: username.to_owned(),
        password: password.to_owned(),
    };
    if !login.identitytoken.is_empty() {
        return Ok(Some(pair(IDENTITY_TOKEN, &login.identitytoken)));
    }
    if login.auth.is_empty() {
        return Ok((!login.username.is_empty()).then(|| pair(&login.username, &login.password)));
    }
    let decoded = STANDARD.decode(&login.auth).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    match decoded.as_deref().and_then(|text| text.split_once(':')) {
        Some((username, password)) => Ok(Some(pair(username, password))),
        None => Err(CredentialsError::Login { path: path.into(), registry: registry.to_owned() }),
    }
}

/// Keys may be bare hosts or URLs.
fn entry<'a, T>(entries: &'a BTreeMap<String, T>, registry: &str) -> Option<&'a T> {
    let exact = if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { registry };
    let names_registry = |key: &str| {
        let key = key.split_once("://").map_or(key, |(_, rest)| rest);
        let host = key.split('/').next().unwrap_or(key);
        host.eq_ignore_ascii_case(registry) || (registry == DOCKER_HUB && host == "index.docker.io")
    };
    entries.get(exact).or_else(|| Some(entries.iter().find(|(key, _)| names_registry(key))?.1))
}

fn ask(program: &str, server: &str) -> io::Result<Option<Credentials>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: String,
    }

    let mut child =
        Command::new(program).arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    // A helper that exits without reading explains itself through its status.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(server.as_bytes()));
    let output = child.wait_with_output()?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stdout);
        if said.contains("credentials not found") {
            return Ok(None);
        }
        return Err(io::Error::other(format!("{}: {}", output.status, said.trim())));
    }
    let Answer { username, secret } = serde_json::from_slice(&output.stdout)
        .map_err(|_| io::Error::other("its answer is not a login in JSON"))?;
    Ok((!secret.is_empty()).then_some(Credentials { username, password: secret }))
}
