//! Which server the commands use.

use aenv_client::Client;
use anyhow::{Context, Result, bail};

use crate::auth::Saved;
use crate::failure::hinted;
use crate::global::Global;
use crate::local::LocalServer;

pub struct Server {
    pub client: Client,
    pub key: String,
    /// What named it.
    pub origin: &'static str,
}

pub fn connect(global: &Global) -> Result<Client> {
    Ok(find(global)?.client)
}

pub fn find(global: &Global) -> Result<Server> {
    let given_key = variable("AENV_API_KEY")?;
    let (url, key, origin) = if let Some(url) = variable("AENV_URL")? {
        let key = given_key.map_or_else(|| key_known_for(&url, global), Ok)?;
        (url, key, "AENV_URL")
    } else if global.data_dir.is_none()
        && let Some(saved) = Saved::load()?
    {
        (saved.url, given_key.unwrap_or(saved.key), "aenv auth")
    } else {
        let local = LocalServer::find(global.data_dir.as_deref())?;
        let key = given_key.map_or_else(|| local.key(), Ok)?;
        (local.url, key, "this machine")
    };
    let mut client = Client::new(&url, &key)?;
    if let Some(team) = variable("AENV_TEAM")? {
        client = client.within(team.parse().context("cannot use AENV_TEAM")?);
    }
    Ok(Server { client, key, origin })
}

/// A key on the disk goes only to the URL that it belongs to.
fn key_known_for(url: &str, global: &Global) -> Result<String> {
    let url = url.trim_end_matches('/');
    if let Some(saved) = Saved::load()?.filter(|saved| saved.url == url) {
        return Ok(saved.key);
    }
    match LocalServer::find(global.data_dir.as_deref()) {
        Ok(local) if local.url == url => local.key(),
        _ => Err(hinted(
            format!("there is no API key for {url}, which AENV_URL names"),
            "set AENV_API_KEY, or save one with `aenv auth URL`",
        )),
    }
}

fn variable(name: &str) -> Result<Option<String>> {
    match std::env::var(name) {
        Err(std::env::VarError::NotUnicode(_)) => bail!("{name} is not UTF-8"),
        value => Ok(value.ok().map(|value| value.trim().to_owned()).filter(|v| !v.is_empty())),
    }
}
