//! Which server the commands use.

use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::{env, fs};

use aenv_client::Client;
use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::failure::hinted;
use crate::global::Global;
use crate::local::LocalServer;

pub struct Server {
    pub client: Client,
    pub key: String,
    /// Where the server's URL came from, in words for the user.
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

/// Finds a key on the disk for `url`. A key is never sent to any URL but its own.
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
    match env::var(name) {
        Err(env::VarError::NotUnicode(_)) => bail!("{name} is not UTF-8"),
        value => Ok(value.ok().map(|value| value.trim().to_owned()).filter(|v| !v.is_empty())),
    }
}

/// The server and the key that `aenv auth` has saved.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub url: String,
    pub key: String,
}

impl Saved {
    pub fn path() -> Option<PathBuf> {
        let chosen = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
        let chosen = chosen.filter(|dir| dir.is_absolute());
        Some(chosen.or_else(|| Some(env::home_dir()?.join(".config")))?.join("aenv/auth.json"))
    }

    pub fn load() -> Result<Option<Self>> {
        let Some(path) = Self::path().filter(|path| path.exists()) else { return Ok(None) };
        let unreadable = |why: &dyn std::fmt::Display| {
            let problem = format!("cannot read {}: {why}", path.display());
            hinted(problem, "`aenv auth --forget` removes it")
        };
        let bytes = fs::read(&path).map_err(|error| unreadable(&error))?;
        // Without the parser's words, which may quote the key.
        serde_json::from_slice(&bytes).map(Some).map_err(|_| unreadable(&"it is damaged"))
    }

    pub fn store(&self) -> Result<PathBuf> {
        let path = Self::path().context("there is no home directory: set XDG_CONFIG_HOME")?;
        let write = || -> Result<()> {
            let dir = path.parent().unwrap_or(&path);
            fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            // It is made with mode 0600.
            let mut file = tempfile::NamedTempFile::new_in(dir)?;
            file.write_all(&serde_json::to_vec(self)?)?;
            file.persist(&path)?;
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}
