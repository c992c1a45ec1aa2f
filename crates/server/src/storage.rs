//! The server's options for its store and cache, and what the data directory remembers of them.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_catalog::Catalog;
use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::hinted;
use aenv_cli::units;
use aenv_disks::{
    DEFAULT_CACHE_SIZE, DaemonConfig, Location, MIN_CACHE_SIZE, Reserve, SharedStore,
};
use aenv_snapshots::Config;
use aenv_types::peers::Membership;
use aenv_types::random_hex;
use aenv_volumes::Volumes;
use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sharing;

/// The catalog's key for the random mark that it shares with its stores.
pub const OWNER: &str = "store owner";
const MOST_USUAL_RESERVE: u64 = 2 << 30;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "storage-args")]
#[command(next_help_heading = "Storage")]
pub struct Args {
    /// Upload snapshots to `s3://BUCKET/PREFIX`, by the usual AWS_ variables, or to a directory on a
    /// shared filesystem, and load them from there on demand; it is remembered
    #[arg(long, value_name = "URL|DIR")]
    store: Option<Location>,
    /// How long one request to that store may take, with its retries [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    store_timeout: Option<u32>,
    /// The most that is kept here of what the store and registries have; it is remembered
    /// [default: 20G]
    #[arg(long, value_name = "SIZE", value_parser = cache_size)]
    cache_size: Option<u64>,
    /// Keep this much of the disk free for pauses and for guests that write little [default: 2G, or a twentieth of a small disk]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    reserve: Option<u64>,
    /// Delete templates of images that nobody has started for this long, such as `7d`
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    expire_unused: Option<u32>,
    /// Fetch only what guests read, when they read it
    #[arg(long)]
    no_prefetch: bool,
    /// Keep volumes in this directory. A cluster has volumes only if every node is given the same
    /// one, on a shared filesystem [default: in the data directory]
    #[arg(long, value_name = "DIR")]
    volumes: Option<PathBuf>,
}

fn cache_size(text: &str) -> Result<u64> {
    let size = units::bytes(text)?;
    ensure!(size >= MIN_CACHE_SIZE, "the least is {}", HumanBytes(MIN_CACHE_SIZE));
    Ok(size)
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Remembered {
    /// The mark by which a shared store knows whose it is.
    pub owner: String,
    pub store: Option<String>,
    cache_size: u64,
}

impl Args {
    /// Runs once the data directory is claimed, and before the disk daemon starts.
    pub async fn open(
        &self,
        data_dir: &DataDir,
        catalog: &Catalog,
        membership: Option<Membership>,
        logins: Option<PathBuf>,
    ) -> Result<(Config, Volumes)> {
        let owner = catalog.agreements.agree(OWNER, &random_hex::<16>()).await?;
        let Some(membership) = membership else {
            let volumes = self.volumes.clone().unwrap_or_else(|| data_dir.volumes());
            return Ok((self.configure_alone(data_dir, owner, logins)?, Volumes::open(&volumes)?));
        };
        let location = self.store.clone().ok_or_else(|| {
            hinted("a node needs a shared store", "give every node the same --store")
        })?;
        sharing::check_volumes(self.volumes.as_deref(), catalog).await?;
        // Apart from what the directory has as a single machine, none of which this catalog holds.
        let home = data_dir.private().join("clusters").join(&owner);
        let volumes = self.volumes.clone().unwrap_or_else(|| home.join("volumes"));
        let volumes = Volumes::open_shared(&volumes, &membership.node)?;

        let mut shared = self.with_timeout(SharedStore::new(location, owner));
        // A daemon is taken over only if nothing in its configuration has changed.
        let earlier = daemon_config(data_dir)?.shared;
        let earlier =
            earlier.filter(|it| it.owner == shared.owner && it.location == shared.location);
        shared.in_use = match earlier {
            Some(earlier) => earlier.in_use,
            None => catalog.uploads.has_any().await?,
        };
        let cache_size = self.cache_size.unwrap_or(DEFAULT_CACHE_SIZE);
        let config = Config {
            membership: Some(membership),
            lacks_volumes: self.volumes.is_none(),
            ..self.configure(data_dir, home.join("store"), Some(shared), cache_size, logins)?
        };
        Ok((config, volumes))
    }

    fn configure_alone(
        &self,
        data_dir: &DataDir,
        owner: String,
        logins: Option<PathBuf>,
    ) -> Result<Config> {
        let first = Remembered { owner, store: None, cache_size: DEFAULT_CACHE_SIZE };
        let mut remembered = load(&data_dir.storage())?.unwrap_or(first);
        let shared = self.shared_store(data_dir, &remembered)?;
        remembered.cache_size = self.cache_size.unwrap_or(remembered.cache_size);
        save(&data_dir.storage(), &remembered)?;
        self.configure(data_dir, data_dir.store(), shared, remembered.cache_size, logins)
    }

    fn configure(
        &self,
        data_dir: &DataDir,
        dir: PathBuf,
        shared: Option<SharedStore>,
        cache_size: u64,
        registry_logins: Option<PathBuf>,
    ) -> Result<Config> {
        let space = rustix::fs::statvfs(data_dir.private())?;
        let usual_reserve = (space.f_blocks * space.f_frsize / 20).min(MOST_USUAL_RESERVE);
        let reserve = Reserve(self.reserve.unwrap_or(usual_reserve));
        let config = Config {
            dir: dir.clone(),
            shared: shared.as_ref().map(|shared| shared.location.to_string()),
            reserve,
            no_prefetch: self.no_prefetch,
            expire_unused_seconds: self.expire_unused,
            ..Config::default()
        };
        let daemon = DaemonConfig {
            shared,
            cache_size,
            reserve,
            registry_logins,
            ..DaemonConfig::new(dir, data_dir.run())
        };
        save(&data_dir.daemon_config(), &daemon)?;
        Ok(config)
    }

    fn shared_store(
        &self,
        data_dir: &DataDir,
        remembered: &Remembered,
    ) -> Result<Option<SharedStore>> {
        let location = match (&self.store, &remembered.store) {
            (Some(given), Some(known)) if given.to_string() != *known => {
                let dir = data_dir.path().display();
                let file = data_dir.storage().display().to_string();
                let hint = format!("leave out --store; to move to a whole copy of it, edit {file}");
                let problem = format!("the snapshots of {dir} are in {known}, not in {given}");
                return Err(hinted(problem, hint));
            }
            (Some(given), _) => given.clone(),
            (None, Some(known)) => known.parse()?,
            (None, None) if self.store_timeout.is_some() => {
                return Err(hinted("--store-timeout is for a shared store", "give --store too"));
            }
            (None, None) => return Ok(None),
        };
        Ok(Some(self.with_timeout(SharedStore::new(location, remembered.owner.clone()))))
    }

    fn with_timeout(&self, mut shared: SharedStore) -> SharedStore {
        let given = self.store_timeout.map(|seconds| Duration::from_secs(seconds.into()));
        shared.patience = given.unwrap_or(shared.patience);
        shared
    }
}

/// What [`Args::open`] last left for the daemon.
pub fn daemon_config(data_dir: &DataDir) -> Result<DaemonConfig> {
    let local_only = || DaemonConfig::new(data_dir.store(), data_dir.run());
    Ok(load(&data_dir.daemon_config())?.unwrap_or_else(local_only))
}

/// Runs once the daemon has accepted the shared store, so that a mistyped one is not kept.
pub fn remember_store(data_dir: &DataDir) -> Result<()> {
    let Some(shared) = daemon_config(data_dir)?.shared else { return Ok(()) };
    match load::<Remembered>(&data_dir.storage())? {
        Some(remembered) if remembered.store.is_none() && remembered.owner == shared.owner => save(
            &data_dir.storage(),
            &Remembered { store: Some(shared.location.to_string()), ..remembered },
        ),
        _ => Ok(()),
    }
}

pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(None),
        text => Ok(Some(serde_json::from_slice(&text?)?)),
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// A file that is right already is left alone, so that a server still starts on a full disk.
pub fn save(path: &Path, value: &impl Serialize) -> Result<()> {
    let write = || {
        let (text, dir) = (serde_json::to_vec_pretty(value)?, path.parent().unwrap_or(path));
        if fs::read(path).is_ok_and(|old| old == text) {
            return anyhow::Ok(());
        }
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(&text)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(fs::File::open(dir)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
