//! The initramfs, in the kernel's `newc` cpio format.

use std::fs;
use std::path::Path;

use aenv_types::agent::BOOT_MODULES_DIR;

use crate::files::{At, FileError};

const PAGE: usize = 4096;
const DIRECTORY: usize = 0o040_000;
const FILE: usize = 0o100_000;
const CHARACTER_DEVICE: usize = 0o020_000;
const NO_DEVICE: (usize, usize) = (0, 0);

pub(super) fn build(agent: &[u8], boot_modules: &Path) -> Result<Vec<u8>, FileError> {
    let mut archive = Cpio::default();
    archive.add("dev", DIRECTORY | 0o755, NO_DEVICE, &[]);
    archive.add("dev/console", CHARACTER_DEVICE | 0o600, (5, 1), &[]);
    archive.add("init", FILE | 0o755, NO_DEVICE, agent);
    archive.add(BOOT_MODULES_DIR, DIRECTORY | 0o755, NO_DEVICE, &[]);
    let mut names = fs::read_dir(boot_modules)
        .and_then(|dir| dir.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>, _>>())
        .at("list", boot_modules)?;
    names.sort();
    for name in names {
        let path = boot_modules.join(&name);
        let name = format!("{BOOT_MODULES_DIR}/{}", name.display());
        archive.add(&name, FILE | 0o644, NO_DEVICE, &fs::read(&path).at("read", &path)?);
    }
    archive.add("TRAILER!!!", 0, NO_DEVICE, &[]);
    // QEMU's microvm ends it just short of the top of memory. Only a size in whole pages keeps it
    // out of the last page, where it would overwrite the ACPI tables and hang the boot.
    archive.bytes.resize(archive.bytes.len().next_multiple_of(PAGE), 0);
    Ok(archive.bytes)
}

#[derive(Default)]
struct Cpio {
    bytes: Vec<u8>,
    inodes: usize,
}

impl Cpio {
    fn add(&mut self, name: &str, mode: usize, (major, minor): (usize, usize), data: &[u8]) {
        self.inodes += 1;
        let (inode, size, name_size) = (self.inodes, data.len(), name.len() + 1);
        let (uid, gid, links, mtime, checksum) = (0, 0, 1, 0, 0);
        self.bytes.extend(b"070701");
        for field in
            [inode, mode, uid, gid, links, mtime, size, 0, 0, major, minor, name_size, checksum]
        {
            self.bytes.extend(format!("{field:08x}").as_bytes());
        }
        self.push_aligned(format!("{name}\0").as_bytes());
        self.push_aligned(data);
    }

    fn push_aligned(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }
}
