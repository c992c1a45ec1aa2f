//! The guest's kernel, its modules and its initramfs.
//!
//! Each installation is a directory named after its `modules_id`. `kernel.json` names the
//! current one, so replacing that file is the only step that changes the kernel.

mod bundled;
mod elf;
mod initramfs;
mod modules;
mod package;

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use aenv_types::BlobId;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

pub use self::elf::ImageError;
use crate::files::{self, At, FileError};
use crate::{DistributionError, ToolError};

const RECORD: &str = "kernel.json";
const IMAGE: &str = "vmlinux";
const MODULES_IMAGE: &str = "modules.ext4";
const BOOT_MODULES: &str = "boot-modules";
const INITRAMFS: &str = "initramfs-";
/// How the `source` of an operator's own kernel begins.
const OWN_FILES: &str = "files ";
const STAGING: &str = "staging-";
/// Raised when an installation's contents change, so that `aenv setup` makes them anew.
const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    pub release: String,
    /// An uncompressed ELF file, which both VMMs boot.
    pub image: PathBuf,
    /// An ext4 whose root is the contents of `/lib/modules/RELEASE`.
    pub modules_image: PathBuf,
    /// A random id, which is made anew whenever `modules_image` is.
    pub modules_id: BlobId,
    home: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KernelSource {
    /// The host distribution's package, unpacked and not installed.
    Distribution,
    /// A bzImage or ELF file, and its `/lib/modules/RELEASE` unless its drivers are built in.
    Files { image: PathBuf, modules: Option<PathBuf> },
}

#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Tool(#[from] ToolError),
    #[error(transparent)]
    Distribution(#[from] DistributionError),
    #[error("apt knows no {0}: run `apt-get update`, and check that the security suite is on")]
    NoPackage(&'static str),
    #[error("cannot download {packages}; if apt's lists are old, run `apt-get update`")]
    Download { packages: String, source: ToolError },
    #[error("the kernel's package has no {0}")]
    IncompletePackage(String),
    #[error("{} is not a kernel that guests can boot", path.display())]
    Image { path: PathBuf, source: ImageError },
    #[error("the kernel has `{0}` neither built in nor as a module, and guests need it")]
    MissingModule(&'static str),
    #[error("the module `{module}` was not built for the kernel {release}")]
    ForeignModule { module: String, release: String },
    #[error("the guest kernel in {} is damaged: install aenv again", .0.display())]
    DamagedBundle(PathBuf),
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("no guest kernel is installed in {}: run `aenv setup`", .0.display())]
    Absent(PathBuf),
    #[error("the guest kernel in {} is damaged or out of date: run `aenv setup`", .0.display())]
    Unusable(PathBuf),
    #[error(transparent)]
    File(#[from] FileError),
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    source: String,
    release: String,
    modules_id: BlobId,
}

impl Kernel {
    /// Makes the kernel from `source` the one in `dir`, unless it already is.
    pub fn install(
        dir: &Path,
        source: &KernelSource,
        progress: &dyn Fn(&str),
    ) -> Result<Self, InstallError> {
        let fingerprint = source.fingerprint()?;
        files::make_dir(dir)?;
        let _lock = files::lock(dir)?;
        if let Ok((record, kernel)) = Self::read(dir)
            && record.source == fingerprint
        {
            return Ok(kernel);
        }

        let staging = tempfile::TempDir::with_prefix_in(STAGING, dir).at("write to", dir)?;
        let home = staging.path().join("home");
        let release = assemble(source, staging.path(), &home, progress)?;
        let record =
            Record { format: FORMAT, source: fingerprint, release, modules_id: BlobId::random() };
        Ok(Self::switch(dir, &home, &record)?)
    }

    /// Makes the finished `home` the current installation, and removes all others.
    fn switch(dir: &Path, home: &Path, record: &Record) -> Result<Self, FileError> {
        let kernel = Self::describe(dir, record);
        // A damaged or unfinished copy of this same kernel.
        files::sweep(dir, |name| name == kernel.modules_id.as_str())?;
        fs::rename(home, &kernel.home).at("create", &kernel.home)?;
        let path = dir.join(RECORD);
        files::publish(&path, &serde_json::to_vec_pretty(record).at("write", &path)?)?;
        files::sweep(dir, |name| {
            name.starts_with(STAGING)
                || name.parse().is_ok_and(|id: BlobId| id != kernel.modules_id)
        })?;
        Ok(kernel)
    }

    pub fn load(dir: &Path) -> Result<Self, LoadError> {
        Self::read(dir).map(|(_, kernel)| kernel)
    }

    /// The initramfs whose `/init` is `agent`. Those of other agents are removed.
    pub fn initramfs(&self, agent: &[u8]) -> Result<PathBuf, FileError> {
        let name = format!("{INITRAMFS}{}.cpio", hex::encode(&Sha256::digest(agent)[..16]));
        let path = self.home.join(&name);
        if !path.is_file() {
            let _lock = files::lock(&self.home)?;
            files::publish(&path, &initramfs::build(agent, &self.home.join(BOOT_MODULES))?)?;
            files::sweep(&self.home, |other| other.starts_with(INITRAMFS) && other != name)?;
        }
        Ok(path)
    }

    fn read(dir: &Path) -> Result<(Record, Self), LoadError> {
        let path = dir.join(RECORD);
        let text = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(LoadError::Absent(dir.to_owned()));
            }
            other => other.at("read", &path)?,
        };
        let unusable = || LoadError::Unusable(dir.to_owned());
        let record: Record = serde_json::from_slice(&text).map_err(|_| unusable())?;
        let kernel = Self::describe(dir, &record);
        let whole = kernel.image.is_file()
            && kernel.modules_image.is_file()
            && kernel.home.join(BOOT_MODULES).is_dir();
        if whole && record.format == FORMAT { Ok((record, kernel)) } else { Err(unusable()) }
    }

    fn describe(dir: &Path, record: &Record) -> Self {
        let home = dir.join(record.modules_id.as_str());
        Self {
            release: record.release.clone(),
            image: home.join(IMAGE),
            modules_image: home.join(MODULES_IMAGE),
            modules_id: record.modules_id.clone(),
            home,
        }
    }
}

/// Fills `home` and returns the kernel's release.
fn assemble(
    source: &KernelSource,
    scratch: &Path,
    home: &Path,
    progress: &dyn Fn(&str),
) -> Result<String, InstallError> {
    files::make_dir(home)?;
    let (image, modules) = match source {
        KernelSource::Distribution => package::unpack(scratch, home, progress)
            .map(|(image, modules)| (image, Some(modules)))?,
        KernelSource::Files { image, modules } => (image.clone(), modules.clone()),
    };
    let elf = elf::extract(fs::read(&image).at("read", &image)?)
        .map_err(|source| InstallError::Image { path: image, source })?;
    files::publish(&home.join(IMAGE), &elf.bytes)?;

    progress(&format!("preparing the modules of Linux {}", elf.release));
    let tree = modules::Tree::stage(modules.as_deref(), &elf.release, scratch)?;
    tree.write_boot_modules(&home.join(BOOT_MODULES))?;
    tree.write_image(&home.join(MODULES_IMAGE))?;
    files::sync(home)?;
    Ok(elf.release)
}

impl KernelSource {
    /// Changes when the operator's files do, so that a rebuilt kernel at the same path is taken.
    fn fingerprint(&self) -> Result<String, FileError> {
        let Self::Files { image, modules } = self else { return Ok("distribution".to_owned()) };
        let mut hash = Sha256::new();
        for root in [image].into_iter().chain(modules) {
            for entry in WalkDir::new(root.canonicalize().at("read", root)?).sort_by_file_name() {
                let entry = entry.at("read", root)?;
                let meta = entry.metadata().at("read", entry.path())?;
                hash.update(entry.path().as_os_str().as_bytes());
                hash.update(format!("\0{} {} {}\0", meta.len(), meta.mtime(), meta.mtime_nsec()));
            }
        }
        Ok(format!("{OWN_FILES}{}", hex::encode(hash.finalize())))
    }
}
