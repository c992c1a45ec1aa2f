//! Dropping what a restored guest has cached of the files that it has open on volumes.
//!
//! Linux's NFS client checks a file when it is opened. It then trusts its cached pages for as long
//! as anybody has the file open for writing, and sends whole pages back. After a restore those
//! pages may be older than the file, and the guest would read them and write them over newer data.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use aenv_types::network::GATEWAY_ADDRESS;
use rustix::fs::{Advice, AtFlags, CWD, FileType, StatxFlags, fadvise, statx};

use crate::step::{Step, StepError};

pub fn read_anew() -> Result<(), StepError> {
    let table = fs::read("/proc/self/mountinfo").step("list the mounts")?;
    let (devices, mut seen) = (volume_devices(&String::from_utf8_lossy(&table)), HashSet::new());
    for link in open_and_mapped_files() {
        // This makes no call to the host, so a file on any other filesystem costs next to nothing.
        let fields = StatxFlags::TYPE | StatxFlags::INO;
        let Ok(file) = statx(CWD, &link, AtFlags::STATX_DONT_SYNC, fields) else { continue };
        let device = format!("{}:{}", file.stx_dev_major, file.stx_dev_minor);
        if !devices.contains(&device) || !FileType::from_raw_mode(file.stx_mode.into()).is_file() {
            continue;
        }
        let is_for_writing = link.symlink_metadata().is_ok_and(|link| link.mode() & 0o200 != 0);
        if seen.insert((device, file.stx_ino, is_for_writing)) {
            // A file that has been closed or deleted meanwhile has no cache that could do harm.
            let _ = if is_for_writing { drop_pages(&link) } else { revalidate(&link) };
        }
    }
    Ok(())
}

/// The `MAJOR:MINOR` of each volume in the kernel's `mountinfo`.
fn volume_devices(table: &str) -> HashSet<String> {
    let source = format!(" - nfs {GATEWAY_ADDRESS}:/");
    let volumes = table.lines().filter(|line| line.contains(&source));
    volumes.filter_map(|line| Some(line.split(' ').nth(2)?.to_owned())).collect()
}

fn open_and_mapped_files() -> impl Iterator<Item = PathBuf> {
    let list = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.path());
    let is_process = |dir: &PathBuf| {
        dir.file_name().is_some_and(|name| name.as_encoded_bytes()[0].is_ascii_digit())
    };
    let processes = list("/proc".into()).filter(is_process);
    processes.flat_map(|process| [process.join("fd"), process.join("map_files")]).flat_map(list)
}

/// Opening fetches the file's attributes, and a read then drops its pages if it has changed.
fn revalidate(path: &Path) -> io::Result<()> {
    File::open(path)?.read_at(&mut [0], 0).map(drop)
}

fn drop_pages(path: &Path) -> io::Result<()> {
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(path)?;
    // A direct read first takes the pages out of every mapping, which `fadvise` would not do.
    let _ = file.read_at(&mut [0], 0);
    fadvise(&file, 0, None, Advice::DontNeed)?;
    // The host refuses stale writes only until the agent has answered, so none may be left unsent.
    file.sync_all()
}
