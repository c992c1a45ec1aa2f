//! `aenv snapshot export` and `import`.

use std::io::IsTerminal;
use std::path::Path;
use std::pin::pin;

use aenv_client::Client;
use anyhow::{Context, Result, bail};
use futures_util::TryStreamExt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use crate::failure::hinted;

const CHUNK_BYTES: usize = 256 << 10;

/// Writes a snapshot to `file`, atomically. Only its owner can read it: it has the guest's secrets.
pub async fn export(client: &Client, name: &str, file: &Path) -> Result<()> {
    if file == "-" {
        if std::io::stdout().is_terminal() {
            return Err(hinted("a snapshot is not for a terminal", "name a file, or use a pipe"));
        }
        return download(client, name, &mut tokio::io::stdout()).await;
    }
    let cannot = || format!("cannot write {}", file.display());
    if file.metadata().is_ok_and(|existing| !existing.is_file()) {
        bail!("{}: it is not a plain file", cannot());
    }
    let path = std::path::absolute(file).with_context(cannot)?;
    let partial =
        tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path)).with_context(cannot)?;
    let mut out = tokio::fs::File::from(partial.reopen().with_context(cannot)?);
    download(client, name, &mut out).await?;
    out.sync_all().await.with_context(cannot)?;
    partial.persist(path).map(drop).with_context(cannot)
}

async fn download(client: &Client, name: &str, out: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
    let mut chunks = pin!(client.export_snapshot(name).await?);
    while let Some(chunk) = chunks.try_next().await? {
        out.write_all(&chunk).await.context("cannot write the snapshot")?;
    }
    out.flush().await.context("cannot write the snapshot")
}

/// Uploads an exported file, and returns the new snapshot's id.
pub async fn import(client: &Client, file: &Path, name: Option<&str>) -> Result<String> {
    let input: Box<dyn AsyncRead + Send + Unpin> = if file == "-" {
        Box::new(tokio::io::stdin())
    } else if file.is_dir() {
        bail!("cannot read {}: it is a directory", file.display());
    } else {
        let opened = tokio::fs::File::open(file).await;
        Box::new(opened.with_context(|| format!("cannot read {}", file.display()))?)
    };
    Ok(client.import_snapshot(name, ReaderStream::with_capacity(input, CHUNK_BYTES)).await?)
}
