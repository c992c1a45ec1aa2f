//! The directory that holds all volumes, and the making, opening and deleting of one.
//!
//! ```text
//! ID/root/          the volume's files
//! ID/key            signs its file handles
//! replies/SANDBOX   what a guest was last told
//! scratch/          uploads under way, and trees being deleted
//! ```

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_store::Reserve;
use aenv_types::{Kind, NodeId, Refusable, SandboxId, Team, VolumeId, random_bytes};
use parking_lot::Mutex;
use rustix::fs::CWD;
use serde::{Deserialize, Serialize};

use crate::nfs;
use crate::room::Allowance;
use crate::scratch::Scratch;

#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    #[error("cannot prepare {}", .0.display())]
    Prepare(PathBuf, #[source] io::Error),
    #[error("cannot make the volume's directory")]
    Create(#[source] io::Error),
    #[error(
        "volumes need file handles: a data directory on a filesystem such as ext4, XFS or Btrfs, \
         and CAP_DAC_READ_SEARCH"
    )]
    NoHandles(#[source] io::Error),
    #[error("cannot open the directory of volume {0}")]
    Open(VolumeId, #[source] io::Error),
    #[error("cannot delete the files of volume {0}")]
    Delete(VolumeId, #[source] io::Error),
    #[error("cannot serve volumes to the guest")]
    Serve(#[source] io::Error),
}

impl Refusable for VolumeError {
    fn kind(&self) -> Kind {
        Kind::Fault
    }
}

/// What another process needs in order to serve volumes that are open in this one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Location {
    dir: PathBuf,
    scratch: Scratch,
    reserve: Reserve,
}

#[derive(Clone, Debug)]
pub struct Volumes {
    location: Location,
    allowances: Arc<Mutex<HashMap<Team, Arc<Allowance>>>>,
    /// The allowance of the team whose volumes this value opens.
    allowance: Arc<Allowance>,
}

#[derive(Debug)]
pub struct Volume {
    pub(crate) id: VolumeId,
    pub(crate) root: File,
    pub(crate) root_inode: u64,
    pub(crate) key: [u8; 32],
    pub(crate) scratch: Scratch,
    pub(crate) reserve: Reserve,
    pub(crate) allowance: Arc<Allowance>,
}

impl Volumes {
    pub fn open(dir: &Path) -> Result<Self, VolumeError> {
        Self::open_with(dir, dir.join("scratch"))
    }

    /// Opens a `dir` that several nodes share. Each node clears only its own scratch directory.
    pub fn open_shared(dir: &Path, node: &NodeId) -> Result<Self, VolumeError> {
        Self::open_with(dir, dir.join(format!("scratch-{node}")))
    }

    fn open_with(dir: &Path, scratch: PathBuf) -> Result<Self, VolumeError> {
        let prepare = || {
            DirBuilder::new().recursive(true).mode(0o700).create(dir.join("replies"))?;
            // Guests choose owners and modes, setuid included, so no user of the host may get in.
            fs::set_permissions(dir, Permissions::from_mode(0o700))?;
            Scratch::open(scratch)
        };
        let scratch = prepare().map_err(|error| VolumeError::Prepare(dir.to_owned(), error))?;
        Ok(Self::at(Location { dir: dir.to_owned(), scratch, reserve: Reserve::default() }))
    }

    /// Uses volumes that are open elsewhere. It changes no file, and has allowances of its own.
    pub fn at(location: Location) -> Self {
        Self { location, allowances: Arc::default(), allowance: Arc::default() }
    }

    pub fn location(&self) -> Location {
        self.location.clone()
    }

    pub fn reserving(self, reserve: Reserve) -> Self {
        Self { location: Location { reserve, ..self.location }, ..self }
    }

    /// The same volumes. What is added to those that it opens counts against `team`.
    pub fn for_team(&self, team: &Team) -> Self {
        let mut allowances = self.allowances.lock();
        Self { allowance: Arc::clone(allowances.entry(team.clone()).or_default()), ..self.clone() }
    }

    /// Lets `team` add this many bytes from now on, to all of its volumes together.
    pub fn allow(&self, team: &Team, bytes: u64) {
        self.for_team(team).allowance.set(bytes);
    }

    /// Makes an empty volume in which any user of a guest may write.
    pub fn create(&self) -> Result<VolumeId, VolumeError> {
        let (id, staged) = (VolumeId::random(), self.location.scratch.temp_path());
        let root = staged.path.join("root");
        let fill = || {
            fs::create_dir_all(&root)?;
            fs::set_permissions(&root, Permissions::from_mode(0o777))?;
            let mut key = File::create_new(staged.path.join("key"))?;
            key.write_all(&random_bytes::<32>())?;
            key.sync_all()?;
            File::open(&staged.path)?.sync_all()?;
            File::open(&root)
        };
        let root = fill().map_err(VolumeError::Create)?;
        nfs::check_handles(&root).map_err(VolumeError::NoHandles)?;
        fs::rename(&staged.path, self.location.dir.join(id.as_str()))
            .and_then(|()| File::open(&self.location.dir)?.sync_all())
            .map_err(VolumeError::Create)?;
        Ok(id)
    }

    pub fn volume(&self, id: &VolumeId) -> Result<Volume, VolumeError> {
        let dir = self.location.dir.join(id.as_str());
        let open = || {
            let (root, mut key) = (File::open(dir.join("root"))?, [0; 32]);
            File::open(dir.join("key"))?.read_exact(&mut key)?;
            let root_inode = root.metadata()?.ino();
            let Self { location: Location { scratch, reserve, .. }, allowance, .. } = self.clone();
            Ok(Volume { id: id.clone(), root, root_inode, key, scratch, reserve, allowance })
        };
        open().map_err(|error| VolumeError::Open(id.clone(), error))
    }

    pub fn delete(&self, id: &VolumeId) -> Result<(), VolumeError> {
        let discarded = self.location.scratch.discard(CWD, &self.location.dir.join(id.as_str()));
        discarded.map_err(|error| VolumeError::Delete(id.clone(), error))
    }

    /// Drops what was kept for a sandbox that will never resume.
    pub fn forget(&self, sandbox: &SandboxId) {
        // Most sandboxes have none.
        let _ = fs::remove_file(self.replies(sandbox));
    }

    pub(crate) fn replies(&self, sandbox: &SandboxId) -> PathBuf {
        self.location.dir.join("replies").join(sandbox.as_str())
    }
}
