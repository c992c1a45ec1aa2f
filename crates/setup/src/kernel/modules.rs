//! The kernel's modules: the few that a boot needs, and a drive with all of them.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use aenv_types::MIB;
use walkdir::WalkDir;

use super::{InstallError, elf};
use crate::files::{self, At, FileError};
use crate::tool::{self, DEPMOD, MKE2FS};

/// The guest's devices, and what the agent needs to close the connections that a pause broke.
const BOOT: [&str; 5] = ["virtio_mmio", "virtio_blk", "virtio_net", "inet_diag", "tcp_diag"];
const BLOCK: u64 = 4096;

/// A private copy of `/lib/modules/RELEASE`, indexed by depmod.
pub(super) struct Tree {
    dir: PathBuf,
    release: String,
    /// A kernel that comes without modules is taken to have its drivers built in.
    modular: bool,
}

impl Tree {
    pub fn stage(from: Option<&Path>, release: &str, scratch: &Path) -> Result<Self, InstallError> {
        let root = scratch.join("modules");
        let dir = root.join("usr/lib/modules").join(release);
        files::make_dir(&dir)?;
        if let Some(from) = from {
            copy_tree(from, &dir)?;
            // Which of the two places depmod reads is chosen when it is built.
            symlink("usr/lib", root.join("lib")).at("write to", &root)?;
            tool::run(DEPMOD.command()?.arg("--basedir").arg(&root).arg(release))?;
        }
        Ok(Self { dir, release: release.to_owned(), modular: from.is_some() })
    }

    /// Writes the boot modules, decompressed and named so that name order is load order.
    pub fn write_boot_modules(&self, to: &Path) -> Result<(), InstallError> {
        files::make_dir(to)?;
        if !self.modular {
            return Ok(());
        }
        let index = self.dir.join("modules.dep");
        let dependencies = fs::read_to_string(&index).at("read", &index)?;
        let built_in = fs::read_to_string(self.dir.join("modules.builtin")).unwrap_or_default();
        for (position, file) in load_order(&dependencies, &built_in)?.into_iter().enumerate() {
            let (path, module) = (self.dir.join(file), module_name(file));
            let bytes = fs::read(&path).and_then(|packed| elf::decompress(&packed));
            let bytes = bytes.at("read", &path)?;
            let magic = format!("vermagic={} ", self.release);
            if memchr::memmem::find(&bytes, magic.as_bytes()).is_none() {
                return Err(InstallError::ForeignModule { module, release: self.release.clone() });
            }
            files::publish(&to.join(format!("{position:02}-{module}.ko")), &bytes)?;
        }
        Ok(())
    }

    pub fn write_image(&self, image: &Path) -> Result<(), InstallError> {
        let (mut inodes, mut bytes) = (64, 0);
        for entry in WalkDir::new(&self.dir) {
            let entry = entry.at("read", &self.dir)?;
            let meta = entry.metadata().at("read", entry.path())?;
            files::set_mode(entry.path(), if meta.is_dir() { 0o755 } else { 0o644 })?;
            inodes += 1;
            bytes += meta.len().next_multiple_of(BLOCK);
        }
        let size = (bytes + bytes / 32 + inodes * 512 + MIB).next_multiple_of(BLOCK);
        File::create(image).and_then(|file| file.set_len(size)).at("create", image)?;
        // An empty configuration and the plainest type, so that only these features are on.
        let mut command = MKE2FS.command()?;
        command.env("MKE2FS_CONFIG", "/dev/null").args(["-qF", "-t", "ext2", "-T", "default"]);
        command.args(["-O", "none,extent,filetype,sparse_super,large_file,flex_bg,dir_index"]);
        command.args(["-b", "4096", "-I", "256", "-m", "0", "-N", &inodes.to_string()]);
        tool::run(command.arg("-d").arg(&self.dir).arg(image))?;
        files::set_mode(image, 0o644)?;
        Ok(files::sync(image)?)
    }
}

/// Leaves out symbolic links: `build` and `source` point into the host.
fn copy_tree(from: &Path, to: &Path) -> Result<(), FileError> {
    for entry in fs::read_dir(from).at("list", from)? {
        let entry = entry.at("list", from)?;
        let (source, target) = (entry.path(), to.join(entry.file_name()));
        let kind = entry.file_type().at("inspect", &source)?;
        if kind.is_dir() {
            files::make_dir(&target)?;
            copy_tree(&source, &target)?;
        } else if kind.is_file() {
            fs::copy(&source, &target).at("copy", &source)?;
        }
    }
    Ok(())
}

fn module_name(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    file.split('.').next().unwrap_or(file).replace('-', "_")
}

/// A line of `modules.dep` lists all that a module needs, to be loaded from the right.
fn load_order<'a>(dependencies: &'a str, built_in: &str) -> Result<Vec<&'a str>, InstallError> {
    let mut order = Vec::new();
    for wanted in BOOT {
        if built_in.lines().any(|path| module_name(path) == wanted) {
            continue;
        }
        let mut entries = dependencies.lines().filter_map(|line| line.split_once(':'));
        let entry = entries.find(|(path, _)| module_name(path) == wanted);
        let (module, needs) = entry.ok_or(InstallError::MissingModule(wanted))?;
        for path in needs.split_whitespace().rev().chain([module]) {
            if !order.contains(&path) {
                order.push(path);
            }
        }
    }
    Ok(order)
}
