//! A single server's catalog as a file: opening the right one, backing it up and restoring it.

use std::fs;
use std::path::{Path, PathBuf};

use aenv_catalog::Catalog;
use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::hinted;
use aenv_store::Store;
use aenv_types::{now, random_hex};
use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::claim::Claim;
use crate::log::say;
use crate::storage::{OWNER, Remembered};
use crate::{claim, storage};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Copy the catalog to a file, also while the server runs
    Backup {
        /// The file to write, which will hold tokens and secrets
        file: PathBuf,
    },
    /// Replace the catalog with a backup while the server is stopped, and keep the replaced one
    Restore {
        /// A file from `aenv catalog backup`
        file: PathBuf,
    },
}

pub async fn run(command: Command, data_dir: &DataDir) -> Result<()> {
    claim::require_root("catalog")?;
    match command {
        Command::Backup { file } => put(copy_beside(&data_dir.catalog(), &file).await?, &file),
        Command::Restore { file } => restore(&file, data_dir).await,
    }
}

/// Opens the catalog that the directory's store belongs to, and refuses any other. A server deletes
/// the blobs that its catalog does not know, so the wrong one would empty the store.
pub async fn open(data_dir: &DataDir) -> Result<Catalog> {
    let (path, mark) = (data_dir.catalog(), data_dir.store().join("owner.json"));
    let refusal = |problem: &str| {
        hinted(
            format!("{} {problem}, and the store here belongs to a catalog", path.display()),
            "put its own catalog back, or restore a backup with `aenv catalog restore FILE`; \
             to start with nothing, give another --data-dir",
        )
    };
    let marked: Option<String> = storage::load(&mark)?;
    let remembered: Option<Remembered> = storage::load(&data_dir.storage())?;
    // Opening it comes first, as that makes its directory again if a host has lost its local blobs.
    let is_in_use = !Store::open(&data_dir.store())?.list()?.is_empty()
        || marked.is_some()
        || remembered.as_ref().is_some_and(|remembered| remembered.store.is_some());
    if is_in_use && !path.try_exists()? {
        return Err(refusal("is missing"));
    }

    let catalog = Catalog::open(&path).await?;
    let own = catalog.agreements.get(OWNER).await?;
    // The catalogs of release 0.1.0 have no mark, and take the one of their directory.
    let is_blank = own.is_none() && !catalog.backups.has_been_used().await?;
    let marks = Vec::from_iter([own, marked, remembered.map(|it| it.owner)].into_iter().flatten());
    if (is_blank && is_in_use) || marks.iter().any(|other| *other != marks[0]) {
        catalog.close().await;
        return Err(refusal(if is_blank { "is empty" } else { "is another server's" }));
    }
    let proposed = marks.into_iter().next().unwrap_or_else(random_hex::<16>);
    let owner = catalog.agreements.agree(OWNER, &proposed).await?;
    catalog.sync().await?;
    storage::save(&mark, &owner)?;
    Ok(catalog)
}

async fn restore(backup: &Path, data_dir: &DataDir) -> Result<()> {
    let _claim = Claim::take(data_dir)?;
    let path = data_dir.catalog();
    let copy = copy_beside(backup, &path).await?;
    let replaced = format!("{}.replaced-{}", path.display(), now().format("%Y%m%dT%H%M%S%.3f"));
    // SQLite would apply the old file's log to the new one.
    for suffix in ["", "-wal", "-shm"] {
        let old = PathBuf::from(format!("{}{suffix}", path.display()));
        if old.try_exists()? {
            fs::rename(old, format!("{replaced}{suffix}"))?;
        }
    }
    put(copy, &path)?;
    if Path::new(&replaced).exists() {
        say(&format!("the catalog that was there is now {replaced}"));
    }
    Ok(())
}

/// Copies the catalog `from` to a temporary file in the directory of `to`.
async fn copy_beside(from: &Path, to: &Path) -> Result<NamedTempFile> {
    let copy = NamedTempFile::new_in(directory_of(to)?)
        .with_context(|| format!("cannot write {}", to.display()))?;
    Catalog::copy(from, copy.path()).await?;
    Ok(copy)
}

fn put(copy: NamedTempFile, path: &Path) -> Result<()> {
    let put = || {
        copy.as_file().sync_all()?;
        copy.persist(path)?;
        anyhow::Ok(fs::File::open(directory_of(path)?)?.sync_all()?)
    };
    put().with_context(|| format!("cannot write {}", path.display()))
}

fn directory_of(path: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(path)?.with_file_name(""))
}
