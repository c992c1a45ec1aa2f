//! The filesystem on a disk that a guest or a registry has written, which the host never mounts.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Output, Stdio};
use std::time::Duration;

use aenv_disks::{Disks, DisksError};
use aenv_types::BlobId;
use tokio::process::Command;

use crate::fetch::blocking;

/// Offsets on the disk, in ext4's superblock.
const BLOCKS: usize = 1024 + 0x4;
const BLOCK_SHIFT: usize = 1024 + 0x18;
const MOUNT_TIME: usize = 1024 + 0x2c;
const WRITE_TIME: usize = 1024 + 0x30;
const MAGIC: usize = 1024 + 0x38;
const INCOMPATIBLE_FEATURES: usize = 1024 + 0x60;
const BLOCKS_HIGH: usize = 1024 + 0x150;
const NEEDS_RECOVERY: u32 = 4;
const NOBODY: u32 = 65534;
/// Less than a block group may be too little to add.
const LEAST_GROWTH: u64 = 128 << 20;
const TOOL_LIMIT: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum FilesystemError {
    #[error("cannot open the image's disk")]
    Disks(#[from] DisksError),
    #[error("cannot read the image's disk")]
    Read(#[source] io::Error),
    #[error("the image's disk holds {0}, and guests boot only ext4")]
    NotExt4(&'static str),
    #[error("`e2fsck` cannot replay the disk's journal")]
    Replay(#[source] io::Error),
    #[error("`resize2fs` cannot grow the disk's filesystem")]
    Grow(#[source] io::Error),
    #[error("cannot write the guest's files on its disk")]
    Write(#[source] io::Error),
}

/// The first bytes of a disk, which hold its superblock.
struct DiskHead([u8; 2048]);

impl DiskHead {
    async fn of_ext4(disk: &Path) -> Result<Self, FilesystemError> {
        let (disk, mut bytes) = (disk.to_owned(), [0; 2048]);
        let read = blocking(move || File::open(disk)?.read_exact_at(&mut bytes, 0).map(|()| bytes));
        let bytes = read.await.map_err(FilesystemError::Read)?;
        let has = |at: usize, magic: &[u8]| bytes[at..].starts_with(magic);
        Err(FilesystemError::NotExt4(match () {
            () if has(MAGIC, b"\x53\xef") => return Ok(Self(bytes)),
            () if has(1024, b"\xe2\xe1\xf5\xe0") => "EROFS",
            () if has(0, b"XFSB") => "XFS",
            () => "no known filesystem",
        }))
    }

    fn field(&self, at: usize) -> u32 {
        u32::from_le_bytes([self.0[at], self.0[at + 1], self.0[at + 2], self.0[at + 3]])
    }
}

/// Checks that the disk holds ext4. Most images do not name their filesystem, and a guest that
/// cannot mount its root says little.
pub async fn check_ext4(
    disks: &Disks,
    layers: &[BlobId],
    disk_bytes: u64,
) -> Result<(), FilesystemError> {
    let export = disks.drive(layers, disk_bytes).await?;
    DiskHead::of_ext4(export.path()).await?;
    Ok(export.release().await?)
}

/// The layer that makes a flushed disk one that was unmounted, if it needs any. Without it, part
/// of the disk's state is in its journal, and it cannot be mounted read-only.
///
/// The same layers always give the same blocks.
pub async fn replay_journal(
    disks: &Disks,
    layers: &[BlobId],
    disk_bytes: u64,
) -> Result<Option<BlobId>, FilesystemError> {
    let export = disks.drive(layers, disk_bytes).await?;
    recover(export.path()).await?;
    Ok(export.seal().await?.get(layers.len()).cloned())
}

async fn recover(disk: &Path) -> Result<(), FilesystemError> {
    let head = DiskHead::of_ext4(disk).await?;
    if head.field(INCOMPATIBLE_FEATURES) & NEEDS_RECOVERY == 0 {
        return Ok(());
    }
    let time = head.field(MOUNT_TIME).max(head.field(WRITE_TIME)).max(1).to_string();
    let mut e2fsck = confined("e2fsck");
    e2fsck.envs(["E2FSCK_TIME", "E2FSPROGS_FAKE_TIME"].map(|name| (name, &time)));
    // It also brings the counts of free space up to date, and checks no more unless it must.
    // With 1 it says that it has mended something.
    run_on(e2fsck.arg("-p"), disk, &[0, 1]).await.map_err(FilesystemError::Replay)
}

/// Does what a kernel would before it writes to `disk`: it replays the journal, and has the
/// filesystem fill `bytes` if that is given.
pub(crate) async fn prepare_for_writes(
    disk: &Path,
    bytes: Option<u64>,
) -> Result<(), FilesystemError> {
    recover(disk).await?;
    let head = DiskHead::of_ext4(disk).await?;
    let blocks = u64::from(head.field(BLOCKS_HIGH)) << 32 | u64::from(head.field(BLOCKS));
    let own = blocks.saturating_mul(1024 << head.field(BLOCK_SHIFT).min(6));
    if bytes.is_none_or(|bytes| bytes.saturating_sub(own) < LEAST_GROWTH) {
        return Ok(());
    }
    let mut resize = confined("resize2fs");
    resize.env("RESIZE2FS_FORCE_LAZY_ITABLE_INIT", "1").arg("-f");
    run_on(&mut resize, disk, &[0]).await.map_err(FilesystemError::Grow)
}

/// A guest wrote the disk that such a program parses, so it gets that one file and no privilege.
pub(crate) fn confined(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", crate::convert::TOOL_PATH).env("E2FSCK_CONFIG", "/dev/null");
    command.current_dir("/").uid(NOBODY).gid(NOBODY).kill_on_drop(true);
    command
}

async fn run_on(command: &mut Command, disk: &Path, good_codes: &[i32]) -> io::Result<()> {
    let disk = tokio::fs::File::options().read(true).write(true).open(disk).await?;
    command.arg("/proc/self/fd/0").stdin(Stdio::from(disk.into_std().await));
    outcome(tokio::time::timeout(TOOL_LIMIT, command.output()).await??, good_codes)
}

pub(crate) fn outcome(output: Output, good_codes: &[i32]) -> io::Result<()> {
    if output.status.code().is_some_and(|code| good_codes.contains(&code)) {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let said = said.trim().escape_debug().to_string();
    Err(io::Error::other(format!("{}: {said:.500}", output.status)))
}
