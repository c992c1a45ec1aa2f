//! The things that are compared, all with the same content.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aenv_cli::data_dir::DataDir;
use aenv_disks::{DiskExport, Disks};
use aenv_types::BlobId;
use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise};
use serde::Serialize;

use super::fio::Fio;
use super::image::Image;
use super::qemu;

const DEEP: usize = 100;
const TIMED_EXPORTS: usize = 21;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Fuse,
    #[serde(rename = "fuse_100_layers")]
    FuseDeep,
    Qemu,
    /// With `O_DIRECT`, as QEMU opens a device.
    UblkDirect,
    /// Through the host's cache, as Firecracker does.
    UblkCached,
}

impl Subject {
    pub fn heading(self) -> &'static str {
        match self {
            Self::Fuse => "FUSE",
            Self::FuseDeep => "100 layers",
            Self::Qemu => "qcow2",
            Self::UblkDirect => "ublk, direct",
            Self::UblkCached => "ublk, cached",
        }
    }

    pub fn is_direct(self) -> bool {
        self != Self::UblkCached
    }
}

#[derive(Debug)]
pub enum Exported {
    Ours(aenv_disks::Export),
    Qemu(qemu::Export),
}

impl Exported {
    pub fn path(&self) -> &Path {
        match self {
            Self::Ours(export) => export.path(),
            Self::Qemu(export) => &export.path,
        }
    }

    pub async fn release(self) -> Result<()> {
        if let Self::Ours(export) = self {
            export.release().await?;
        }
        Ok(())
    }
}

#[derive(Debug)]
pub struct Subjects<'a> {
    disks: &'a Disks,
    store: PathBuf,
    bytes: u64,
    one_layer: Vec<BlobId>,
    many_layers: Vec<BlobId>,
    pub chain: Option<qemu::Chain>,
}

impl<'a> Subjects<'a> {
    pub async fn prepare(
        wanted: &[Subject],
        disks: &'a Disks,
        data_dir: &DataDir,
        image: Image,
    ) -> Result<Self> {
        let (store, bytes, one_layer) =
            (data_dir.store(), image.bytes, image.deal(disks, 1).await?);
        let mut subjects =
            Self { disks, store, bytes, one_layer, many_layers: Vec::new(), chain: None };
        if wanted.contains(&Subject::FuseDeep) {
            subjects.many_layers = image.deal(disks, DEEP).await?;
        }
        if wanted.contains(&Subject::Qemu) {
            let dir = data_dir.path().join("qcow2");
            subjects.chain = Some(qemu::Chain::convert(&image.path, dir).await?);
        }
        for &subject in wanted {
            let exported = subjects.export(subject).await?;
            ensure!(image.equals(exported.path())?, "{} has wrong bytes", subject.heading());
            exported.release().await?;
        }
        Ok(subjects)
    }

    /// Makes a new export, to which nothing has been written.
    pub async fn export(&self, subject: Subject) -> Result<Exported> {
        let (export, layers) = match subject {
            Subject::Fuse => (DiskExport::Fuse, &self.one_layer),
            Subject::FuseDeep => (DiskExport::Fuse, &self.many_layers),
            Subject::UblkDirect | Subject::UblkCached => (DiskExport::Ublk, &self.one_layer),
            Subject::Qemu => {
                let chain = self.chain.as_ref().context("the qcow2 chain was not made")?;
                return Ok(Exported::Qemu(chain.export().await?));
            }
        };
        Ok(Exported::Ours(self.disks.drive_as(export, layers, self.bytes).await?))
    }

    /// Drops the layers and the qcow2 base from the host's cache, and nothing else.
    pub fn drop_from_cache(&self) -> Result<()> {
        let layers =
            fs::read_dir(self.store.join("blobs"))?.map(|blob| blob.map(|blob| blob.path()));
        for path in layers.chain(self.chain.iter().map(|chain| Ok(chain.base()))) {
            let file = File::open(path?)?;
            file.sync_data()?;
            fadvise(file, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    }

    /// The median times to make an export and to release it.
    pub async fn time_exports(&self, subject: Subject) -> Result<[Duration; 2]> {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..TIMED_EXPORTS {
            let start = Instant::now();
            let exported = self.export(subject).await?;
            times[0].push(start.elapsed());
            File::open(exported.path())?;
            let start = Instant::now();
            exported.release().await?;
            times[1].push(start.elapsed());
        }
        Ok(times.map(|mut times| *times.select_nth_unstable(TIMED_EXPORTS / 2).1))
    }

    /// By how many times the image the host's cache grows when `readers` exports each read it all.
    pub async fn copies_in_memory(&self, subject: Subject, fio: &Fio, readers: u32) -> Result<f64> {
        self.drop_from_cache()?;
        let (before, mut exports) = (cached_bytes()?, Vec::new());
        for _ in 0..readers {
            let exported = self.export(subject).await?;
            fio.read_all(exported.path(), subject.is_direct()).await?;
            exports.push(exported);
        }
        let grown = cached_bytes()? - before;
        for exported in exports {
            exported.release().await?;
        }
        Ok(grown / self.bytes as f64)
    }
}

/// Returns the size of the whole host's page cache, for files and for block devices.
fn cached_bytes() -> Result<f64> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let kib = |name| {
        let line = text.lines().find_map(|line| line.strip_prefix(name));
        let value = line.and_then(|line| line.trim_end_matches("kB").trim().parse::<f64>().ok());
        value.context("cannot understand /proc/meminfo")
    };
    Ok((kib("Cached:")? + kib("Buffers:")?) * 1024.0)
}
