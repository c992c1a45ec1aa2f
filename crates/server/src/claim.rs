//! Taking a data directory for one process.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};

use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::hinted;
use aenv_types::random_hex;
use anyhow::{Context, Result, bail};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit};

pub fn require_root(command: &str) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        let why = format!("`aenv {command}` needs root, to make mounts and network namespaces");
        return Err(hinted(why, format!("run `sudo aenv {command}`")));
    }
    // VMMs run as other users and must read their kernel. Directories keep everybody else out.
    rustix::process::umask(Mode::from_raw_mode(0o022));
    Ok(())
}

/// Raises the limit on open files, because each sandbox and each connection holds descriptors.
pub fn allow_many_files() -> Result<()> {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    Ok(rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?)
}

pub fn create(data_dir: &DataDir) -> Result<()> {
    let create = || -> io::Result<()> {
        fs::create_dir_all(data_dir.path())?;
        DirBuilder::new().recursive(true).mode(0o700).create(data_dir.run())
    };
    create().with_context(|| format!("cannot make {}", data_dir.path().display()))
}

/// The lock on a data directory, held for as long as this process is its server.
#[derive(Debug)]
pub struct Claim {
    _lock: File,
}

impl Claim {
    pub fn take(data_dir: &DataDir) -> Result<Self> {
        create(data_dir)?;
        let lock =
            File::create(data_dir.run().join("lock")).context("cannot make the lock file")?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                let problem = format!("another server is using {}", data_dir.path().display());
                Err(hinted(problem, "stop it, or give this one its own --data-dir"))
            }
            Err(TryLockError::Error(error)) => Err(error).context("cannot lock the data directory"),
        }
    }
}

/// The API key, made if this is the first start.
pub fn key(data_dir: &DataDir) -> Result<String> {
    let path = data_dir.key();
    let read = || -> io::Result<String> {
        if !path.exists() {
            let mut file = tempfile::Builder::new()
                .permissions(Permissions::from_mode(0o600))
                .tempfile_in(data_dir.path())?;
            // Older SDKs refuse a key of any other form.
            writeln!(file, "e2b_{}", random_hex::<20>())?;
            file.as_file().sync_all()?;
            // Whoever could start the server as root may use it without sudo.
            let owner = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
            std::os::unix::fs::fchown(&file, owner, None)?;
            file.persist(&path)?;
        }
        fs::read_to_string(&path)
    };
    let key = read().with_context(|| format!("cannot read or make {}", path.display()))?;
    if key.trim().len() < 16 {
        bail!("the key in {} is too short; delete the file to get a new one", path.display());
    }
    Ok(key.trim().to_owned())
}

/// A pod's processes may start with an OOM score of nearly 1000, above that of VMMs. The kernel
/// would then kill the server or its daemons before any one sandbox.
pub fn outlast_sandboxes() {
    const SCORE: &str = "/proc/self/oom_score_adj";
    let inherited =
        std::fs::read_to_string(SCORE).ok().and_then(|it| it.trim().parse::<i32>().ok());
    if inherited > Some(0)
        && let Err(error) = std::fs::write(SCORE, "0")
    {
        tracing::warn!("cannot lower the server's OOM score below its sandboxes': {error}");
    }
}
