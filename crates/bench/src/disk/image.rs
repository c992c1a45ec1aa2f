//! The bytes that every export starts with.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use aenv_disks::Disks;
use aenv_types::BlobId;
use anyhow::{Context, Result, ensure};

/// The size of a qcow2 cluster.
const PIECE: usize = 64 << 10;

#[derive(Debug)]
pub struct Image {
    pub path: PathBuf,
    pub bytes: u64,
    file: File,
}

impl Image {
    /// Writes random bytes, so that there are no holes or zeros for an export to skip.
    pub fn random(path: &Path, bytes: u64) -> Result<Self> {
        let mut file = File::create_new(path)?;
        io::copy(&mut File::open("/dev/urandom")?.take(bytes), &mut file)
            .with_context(|| format!("cannot write {}", path.display()))?;
        file.sync_all()?;
        Ok(Self { path: path.to_owned(), bytes, file })
    }

    /// Deals the pieces out among `count` layers, so that no two neighbours are in the same one.
    pub async fn deal(&self, disks: &Disks, count: usize) -> Result<Vec<BlobId>> {
        let drive = disks.drive(&[], self.bytes).await?;
        let (disk, mut piece) = (File::options().write(true).open(drive.path())?, vec![0; PIECE]);
        let mut layers = Vec::new();
        for layer in 0..count {
            for offset in self.offsets().skip(layer).step_by(count) {
                self.file.read_exact_at(&mut piece, offset)?;
                disk.write_all_at(&piece, offset)?;
            }
            layers = drive.seal().await?;
        }
        ensure!(layers.len() == count, "the image is too small for {count} layers");
        Ok(layers)
    }

    pub fn equals(&self, disk: &Path) -> Result<bool> {
        let (disk, mut ours, mut theirs) = (File::open(disk)?, vec![0; PIECE], vec![0; PIECE]);
        for offset in self.offsets() {
            self.file.read_exact_at(&mut ours, offset)?;
            disk.read_exact_at(&mut theirs, offset)?;
            if ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn offsets(&self) -> impl Iterator<Item = u64> {
        (0..self.bytes).step_by(PIECE)
    }
}
