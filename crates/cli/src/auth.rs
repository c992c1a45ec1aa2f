//! `aenv auth`.

use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::{env, fs};

use aenv_client::Client;
use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::attach::terminal::Mode;
use crate::failure::hinted;
use crate::global::Global;
use crate::{discover, print};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The server to use from now on. Its key is asked for, or read from standard input
    url: Option<String>,
    /// Remove what was saved
    #[arg(long, conflicts_with = "url")]
    forget: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub url: String,
    pub key: String,
}

impl Saved {
    fn path() -> Option<PathBuf> {
        let chosen = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
        let chosen = chosen.filter(|dir| dir.is_absolute());
        Some(chosen.or_else(|| Some(env::home_dir()?.join(".config")))?.join("aenv/auth.json"))
    }

    pub fn load() -> Result<Option<Self>> {
        let Some(path) = Self::path().filter(|path| path.exists()) else { return Ok(None) };
        let unreadable = |why: &dyn std::fmt::Display| {
            hinted(
                format!("cannot read {}: {why}", path.display()),
                "`aenv auth --forget` removes it",
            )
        };
        let bytes = fs::read(&path).map_err(|error| unreadable(&error))?;
        // Without the parser's words, which may quote the key.
        serde_json::from_slice(&bytes).map(Some).map_err(|_| unreadable(&"it is damaged"))
    }

    fn store(&self) -> Result<PathBuf> {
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

pub async fn run(args: &Args, global: &Global) -> Result<()> {
    match &args.url {
        Some(url) => save(url).await,
        None if args.forget => match Saved::path().map_or(Ok(()), fs::remove_file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.context("cannot remove the saved key"),
        },
        None => {
            let discover::Server { client, origin, .. } = discover::find(global)?;
            let (url, version) = (client.url(), client.info().await?.version);
            let fields = json!({"url": url, "origin": origin, "version": version});
            print::plain(global, format_args!("{url} (aenv {version}; from {origin})"), &fields)
        }
    }
}

async fn save(url: &str) -> Result<()> {
    // Before the prompt, so that nobody types a key for a mistyped URL.
    let url = Client::new(url, "-")?.url().to_owned();
    let key = read_key(&url).await?;
    Client::new(&url, &key)?.info().await?;
    let path = Saved { url: url.clone(), key }.store()?;
    print::note(format_args!("saved the key for {url} in {}", path.display()));
    Ok(())
}

async fn read_key(url: &str) -> Result<String> {
    const MOST_BYTES: u64 = 4096;
    let mut interrupt = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    let hidden = io::stdin().is_terminal().then(Mode::without_echo).transpose()?;
    if hidden.is_some() {
        eprint!("API key for {url}: ");
    }
    let line = tokio::task::spawn_blocking(|| {
        io::BufRead::lines(io::stdin().lock().take(MOST_BYTES)).next().transpose()
    });
    let line = tokio::select! {
        line = line => line?.context("cannot read the key")?,
        _ = interrupt.recv() => bail!("interrupted"),
    };
    let key = line.map(|line| line.trim().to_owned()).filter(|key| !key.is_empty());
    key.ok_or_else(|| hinted("no key was given", "`aenv env` on the server prints it"))
}
