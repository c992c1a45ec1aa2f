//! The limits that VMMs run under.

use std::num::NonZeroU64;
use std::path::{Component, Path, PathBuf};

use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::hinted;
use aenv_cli::units;
use aenv_vmm::{Cgroups, DiskLimit, Jails};
use anyhow::{Context, Result, ensure};

const NONE: &str = "none";

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Confinement")]
#[group(id = "confinement-args")]
pub struct Args {
    /// The control group under which VMMs get theirs, or `none` for no limits [default: the server's own, or the top under systemd with cgroup v2]
    #[arg(long, value_name = "PATH", value_parser = parent)]
    cgroup_parent: Option<PathBuf>,
    /// The most of a core that a VMM may use for each vCPU, devices included [default: a core for each, and one for the devices]
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u32).range(1..=1000))]
    cpu_limit: Option<u32>,
    /// The most that a guest may read and write in a second on each of its disks, such as `200M`
    #[arg(long, value_name = "SIZE", value_parser = rate)]
    disk_limit: Option<NonZeroU64>,
    /// The most reads and writes that a guest may make in a second on each of its disks
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    iops_limit: Option<u64>,
    /// The most bytes in a second between a guest and the outside, in each direction, such as `50M`
    #[arg(long, value_name = "SIZE", value_parser = rate)]
    pub network_limit: Option<NonZeroU64>,
}

fn rate(text: &str) -> Result<NonZeroU64> {
    let rate = NonZeroU64::new(units::bytes(text)?);
    rate.filter(|it| (64 << 10..=1 << 40).contains(&it.get())).context("it must be from 64K to 1T")
}

fn parent(text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    let is_plain = path.is_absolute() && path.components().all(|it| it != Component::ParentDir);
    ensure!(is_plain || text == NONE, "it must be `{NONE}`, or a path such as /sandboxes");
    Ok(path)
}

impl Args {
    /// Opens the jails, without ending any VMM that an earlier instance has left.
    pub fn jails(&self, data_dir: &DataDir) -> Result<Jails> {
        let disk_limit = DiskLimit {
            bytes_per_second: self.disk_limit,
            operations_per_second: self.iops_limit.and_then(NonZeroU64::new),
        };
        let jails = Jails::open(&data_dir.run().join("jails"), self.cgroups(data_dir)?, disk_limit);
        jails.context("cannot mount the jails")
    }

    /// Refuses the limits that only a VMM keeps to.
    pub fn check_without_vms(&self) -> Result<()> {
        if self.disk_limit.is_some() || self.iops_limit.is_some() {
            let problem =
                "--disk-limit and --iops-limit are for virtual machines, and this host gets gVisor";
            return Err(hinted(problem, "leave them out, or add --runtime qemu"));
        }
        Ok(())
    }

    fn cgroups(&self, data_dir: &DataDir) -> Result<Option<Cgroups>> {
        let parent = self.cgroup_parent.as_deref();
        if parent == Some(Path::new(NONE)) {
            ensure!(self.cpu_limit.is_none(), "--cpu-limit needs control groups");
            tracing::warn!("VMMs have no limits on memory, threads or processor time");
            return Ok(None);
        }
        let name = format!("aenv-{}", data_dir.instance());
        Cgroups::open(parent, &name, self.cpu_limit).map(Some).map_err(|error| {
            let hint =
                "/sys/fs/cgroup must be writable; --cgroup-parent names another place, or `none`";
            hinted(format!("cannot make control groups for the VMMs: {error}"), hint)
        })
    }
}
