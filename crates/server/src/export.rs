//! How guests' disks reach their VMMs.

use aenv_cli::failure::hinted;
use aenv_disks::DiskExport;
use aenv_disks::export::UblkError;
use aenv_types::causes;
use anyhow::Result;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "export-args")]
pub struct Args {
    /// How guests' disks reach their VMMs [default: fuse]
    #[arg(long, env = "AENV_DISK_EXPORT", value_name = "KIND")]
    disk_export: Option<Wanted>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Wanted {
    /// A file of the disk daemon's mount
    Fuse,
    /// A block device, which needs the kernel's ublk driver
    Ublk,
}

impl Args {
    /// On no runtime has ublk measured better in both speed and memory, so none has it by default.
    pub fn choose(&self) -> Result<DiskExport> {
        match self.disk_export {
            Some(Wanted::Ublk) => ublk("or serve with `--disk-export fuse`"),
            Some(Wanted::Fuse) | None => Ok(DiskExport::Fuse),
        }
    }
}

/// Refuses unless this host can make such devices. `otherwise` ends the hint.
pub fn ublk(otherwise: &str) -> Result<DiskExport> {
    let Err(error) = DiskExport::Ublk.check() else { return Ok(DiskExport::Ublk) };
    let mend = match error {
        UblkError::Open { .. } => "run `modprobe ublk_drv`, and give a container the host's /dev",
        UblkError::Ring(_) => {
            "allow io_uring, in `kernel.io_uring_disabled` and any seccomp profile"
        }
        _ => "use Linux 6.5 or later, as root outside any user namespace",
    };
    let problem = format!("cannot export disks by ublk: {}", causes(&error));
    Err(hinted(problem, format!("{mend}; {otherwise}")))
}
