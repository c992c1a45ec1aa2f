//! `aenv auth`.

use std::fs;
use std::io::{self, ErrorKind, IsTerminal, Read};

use aenv_client::Client;
use anyhow::{Context, Result, bail};
use serde_json::json;

use crate::attach::terminal::Mode;
use crate::discover::{self, Saved};
use crate::failure::hinted;
use crate::global::Global;
use crate::print;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The server to use from now on. Its key is asked for, or read from standard input
    url: Option<String>,
    /// Remove what was saved
    #[arg(long, conflicts_with = "url")]
    forget: bool,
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
