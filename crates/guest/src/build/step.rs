//! Sets up and cleans up a `RUN` step. One guest runs many, and only the disk may outlast each.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aenv_types::agent::Purpose;
use aenv_types::build::guest::{CACHES_DIR, Entered, MountSource, STAGING_DIR, StepMount};
use rustix::mount::{self, MountFlags, UnmountFlags};
use rustix::process::{Pid, Signal, kill_process};

use super::At;
use super::place::follow_links;
use crate::accounts::Accounts;
use crate::additions;
use crate::wire::{Code, Fault, Result};

const KILL_TIMEOUT: Duration = Duration::from_secs(60);
/// The bit that marks a kernel thread in the flags of `/proc/PID/stat`.
const KERNEL_THREAD: u64 = 0x0020_0000;

pub fn enter(
    purpose: Purpose,
    user: &str,
    workdir: Option<&str>,
    mounts: &[StepMount],
) -> Result<Entered> {
    if Accounts::read("/").find(user).is_none() {
        let message = format!("invalid username: '{user}' does not exist");
        return Err(Fault::new(Code::Unauthenticated, message));
    }
    if let Some(workdir) = workdir {
        follow_links(workdir.as_ref())
            .and_then(fs::create_dir_all)
            .at("make the working directory", workdir)?;
    }
    let before = mount_table()?.into_iter().map(|(id, _)| id);
    let mut entered = Entered { mounts: before.collect(), made: Vec::new() };
    if purpose == Purpose::DockerfileSteps {
        lend_network_files(&mut entered.made).at("mount the network's files in", "/etc")?;
    }
    for mount in mounts {
        attach(mount, &mut entered.made).at("mount", &mount.target)?;
    }
    Ok(entered)
}

/// As under Docker, two files are mounts that hide the image's own, and `hostname` is not one of them.
fn lend_network_files(made: &mut Vec<String>) -> std::io::Result<()> {
    fs::create_dir_all(STAGING_DIR)?;
    let [_hostname, lent @ ..] = additions::network_files();
    for (target, text) in lent {
        let file = format!("{STAGING_DIR}/{}", target.trim_start_matches("/etc/"));
        fs::write(&file, text)?;
        attach(
            &StepMount { source: MountSource::Placed(file), target: target.into(), writable: true },
            made,
        )?;
    }
    Ok(())
}

fn attach(mount: &StepMount, made: &mut Vec<String>) -> std::io::Result<()> {
    let target = &follow_links(mount.target.as_ref())?;
    let source = match &mount.source {
        MountSource::Placed(path) => PathBuf::from(path),
        MountSource::Cache { name, mode, uid, gid } => {
            let path = Path::new(CACHES_DIR).join(name);
            if fs::create_dir(&path).is_ok() {
                chown(&path, Some(*uid), Some(*gid))?;
                fs::set_permissions(&path, Permissions::from_mode(*mode))?;
            }
            path
        }
        MountSource::Memory { size } => {
            make_mount_point(target, true, made)?;
            let options = CString::new(format!("size={}", size.as_deref().unwrap_or("50%")))?;
            return Ok(mount::mount("tmpfs", target, "tmpfs", MountFlags::empty(), &*options)?);
        }
    };
    make_mount_point(target, source.is_dir(), made)?;
    mount::mount_bind(&source, target)?;
    if !mount.writable {
        mount::mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}

fn make_mount_point(target: &Path, is_dir: bool, made: &mut Vec<String>) -> std::io::Result<()> {
    let missing: Vec<_> = target.ancestors().take_while(|path| !path.exists()).collect();
    for path in missing.into_iter().rev() {
        if path == target && !is_dir { fs::write(path, "") } else { fs::create_dir(path) }?;
        made.push(path.to_string_lossy().into_owned());
    }
    Ok(())
}

pub fn leave(entered: &Entered) -> Result<()> {
    end_processes()?;
    let added = |table: Vec<(u32, String)>| {
        table.into_iter().rev().filter(|(id, _)| !entered.mounts.contains(id))
    };
    for (_, path) in added(mount_table()?) {
        // One that went with its parent fails here, and one that stays is found below.
        let _ = mount::unmount(&path, UnmountFlags::DETACH);
    }
    if let Some((_, path)) = added(mount_table()?).next() {
        return Err(Fault::new(Code::Internal, format!("cannot unmount '{path}'")));
    }
    for path in entered.made.iter().rev() {
        // A directory in which the step has put something is the step's.
        let _ = fs::remove_dir(path).or_else(|_| fs::remove_file(path));
    }
    for directory in [STAGING_DIR, "/dev/shm"] {
        for path in fs::read_dir(directory).into_iter().flatten().flatten().map(|e| e.path()) {
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).at("remove", &path)?;
        }
    }
    Ok(())
}

/// Each mount's id and path.
fn mount_table() -> Result<Vec<(u32, String)>> {
    const TABLE: &str = "/proc/self/mountinfo";
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    let row = |line: &str| {
        let mut fields = line.split(' ');
        let (id, path) = (fields.next()?.parse().ok()?, fields.nth(3)?.to_owned());
        Some((id, escapes.iter().fold(path, |path, (code, c)| path.replace(code, c))))
    };
    let table = fs::read(TABLE).at("read", TABLE)?;
    Ok(String::from_utf8_lossy(&table).lines().filter_map(row).collect())
}

/// Kills every process but PID 1 and the agent, and waits until they have gone.
pub fn end_processes() -> Result<()> {
    let began = Instant::now();
    loop {
        let entries = fs::read_dir("/proc").at("list", "/proc")?.flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let left: Vec<_> = pids.filter(|&pid| is_leftover(pid)).filter_map(Pid::from_raw).collect();
        if left.is_empty() {
            return Ok(());
        }
        if began.elapsed() > KILL_TIMEOUT {
            return Err(Fault::new(Code::Internal, "a process that the step left will not end"));
        }
        for pid in left {
            let _ = kill_process(pid, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn is_leftover(pid: i32) -> bool {
    if pid == 1 || pid.cast_unsigned() == std::process::id() {
        return false;
    }
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    let flags = stat.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(6)?.parse().ok());
    flags.is_some_and(|flags: u64| flags & KERNEL_THREAD == 0)
}
