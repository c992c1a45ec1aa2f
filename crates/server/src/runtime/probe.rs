//! Trying a runtime on one guest, before any user's depends on it.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use aenv_cli::data_dir::DataDir;
use aenv_setup::Kernel;
use aenv_types::agent::READY_LINE;
use aenv_types::agent::gvisor::DISK_ROOT;
use aenv_types::{MIB, Machine};
use aenv_vmm::{Files, Jails, Known, Restore, Runtime, Spec, Vm};
use anyhow::{Context, Result, anyhow, bail};
use rustix::thread::UnshareFlags;

use super::boot_files;

/// A guest on KVM is up in about a second, and in some tens when that KVM is itself emulated.
const PROBE_LIMIT: Duration = Duration::from_secs(120);
const NOBODY: u32 = 65534;

/// Some hosts have a `/dev/kvm` that makes machines in which no kernel runs. A success is
/// remembered for as long as the host's kernel and processor are the same.
pub(super) async fn vm(runtime: &dyn Runtime, data_dir: &DataDir, kernel: &Kernel) -> Result<()> {
    let record = data_dir.private().join("kvm-confirmed");
    let host = rustix::system::uname().release().to_string_lossy().into_owned();
    let what = format!("{} on {host} boots {}\n", runtime.platform(), kernel.release);
    if fs::read_to_string(&record).is_ok_and(|confirmed| confirmed == what) {
        return Ok(());
    }
    let scratch = tempfile::tempdir_in(data_dir.run())?;
    let blank = scratch.path().join("blank");
    File::create(&blank)?.set_len(MIB)?;
    std::os::unix::fs::chown(&blank, Some(NOBODY), Some(NOBODY))?;
    let (jails, namespace) = (Jails::mount(&scratch.path().join("jails"))?, namespace(true)?);
    let machine = Machine { memory_mib: 256, ..Machine::default() };
    let spec = Spec { machine, jails: &jails, uid: Some(NOBODY), namespace: namespace.as_fd() };
    let files =
        Files { disk: &blank, modules: &kernel.modules_image, drives: Vec::new(), changes: &blank };
    let vm = runtime.boot(&spec, &files, &boot_files(kernel)?).await?;
    // The guest's init complains of the blank disk, which is proof enough that it runs.
    let spoke =
        tokio::time::timeout(PROBE_LIMIT, vm.process().console().shows("aenv: fatal:")).await;
    let end = end(vm).await;
    if spoke != Ok(true) {
        bail!("{end}");
    }
    Ok(fs::write(record, what)?)
}

/// The interface through which `runsc` is driven may change in any version. So a guest is booted on
/// an empty disk, saved, and restored, and its agent must answer.
pub(super) async fn gvisor(
    runtime: &dyn Runtime,
    data_dir: &DataDir,
    kernel: &Kernel,
) -> Result<()> {
    let scratch = tempfile::tempdir_in(data_dir.run())?;
    let (disk, memory) = (scratch.path().join("disk"), scratch.path().join("memory"));
    fs::create_dir_all(disk.join(DISK_ROOT)).and_then(|()| fs::write(&memory, ""))?;
    for dir in [&disk, &disk.join(DISK_ROOT)] {
        fs::set_permissions(dir, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    }
    let (jails, namespace) = (Jails::mount(&scratch.path().join("jails"))?, namespace(false)?);
    let machine = Machine::default();
    let spec = Spec { machine, jails: &jails, uid: Some(NOBODY), namespace: namespace.as_fd() };
    let files =
        Files { disk: &disk, modules: &kernel.modules_image, drives: Vec::new(), changes: &memory };

    let mut vm = runtime.boot(&spec, &files, &boot_files(kernel)?).await?;
    if tokio::time::timeout(PROBE_LIMIT, vm.process().console().shows(READY_LINE)).await != Ok(true)
    {
        bail!("{}", end(vm).await);
    }
    vm.stop().await?;
    let devices = vm.save(false).await?.devices;
    end(vm).await;
    let mut waiting =
        runtime.spawn(&spec, Known::Everything { files: &files, memory: &memory }).await?;
    waiting.map(Restore { machine, files: &files, memory: &memory, devices: &devices }).await?;
    let vm = waiting.run().await?;
    let answer =
        tokio::time::timeout(PROBE_LIMIT, vm.agent_port().context("it has no port")?.dial()).await;
    let end = end(vm).await;
    answer?.map(drop).with_context(|| format!("its agent did not answer ({end})"))
}

async fn end(vm: Box<dyn Vm>) -> aenv_vmm::Ending {
    vm.process().kill();
    vm.process().ended().await
}

/// A VMM in a jail cannot make a tap of its own.
fn namespace(has_tap: bool) -> Result<OwnedFd> {
    let made = std::thread::spawn(move || {
        // SAFETY: the table of file descriptors stays shared, and this thread ends here.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        if has_tap {
            aenv_net::create_tap(NOBODY)?;
        }
        File::open("/proc/thread-self/ns/net").map(OwnedFd::from)
    });
    let namespace = made.join().map_err(|_| anyhow!("the thread panicked"))?;
    namespace.context("cannot make a network namespace")
}
