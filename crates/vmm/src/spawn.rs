//! Starting a VMM in namespaces and a control group of its own.
//!
//! A thread that then ends enters the namespaces. That needs no hook between fork and exec, so
//! `posix_spawn` does the rest and the server's page tables are not copied.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use aenv_types::Machine;
use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::process::{Gid, Uid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::jail::{CONSOLE, Jail};
use crate::{Process, Spec, StartError, process};

/// When the host runs out of memory, the kernel should take one sandbox and not the server.
const OOM_SCORE: &str = "500";

/// What a VMM is given to start with, besides its console.
#[derive(Debug, Default)]
pub(crate) struct Descriptors {
    pub input: Option<OwnedFd>,
    /// They are numbered from 3.
    pub more: Vec<OwnedFd>,
    /// The user to start it as, if it does not give up root by itself.
    pub user: Option<u32>,
}

/// Of `command`, only the program and its arguments count. `prepare` runs in the VMM's namespaces,
/// on the thread from which it inherits.
pub(crate) async fn spawn(
    command: Command,
    jail: Jail,
    spec: &Spec<'_>,
    prepare: impl FnOnce(&Jail) -> io::Result<Descriptors> + Send + 'static,
) -> Result<Process, StartError> {
    let network = spec.namespace.try_clone_to_owned().map_err(StartError::Jail)?;
    let (machine, confined) = (spec.machine, spec.uid.is_some());
    let runtime = tokio::runtime::Handle::current();
    let work = move || {
        let _context = runtime.enter();
        let cgroup = jail.make_cgroup(machine).map_err(StartError::Cgroup)?;
        let output = make_console(&jail).map_err(StartError::Jail)?;
        let given = enter(&network, confined).and_then(|()| prepare(&jail));
        let failed = |source| StartError::Spawn { program: command.get_program().into(), source };
        let given = given.map_err(StartError::Jail)?;
        let process = start(&command, jail, machine, given, &output).map_err(failed)?;
        // The kernel is slow at this, and the VMM loads meanwhile. It has no guest before we return.
        cgroup.map_or(Ok(()), |group| group.add(process.pid())).map_err(StartError::Cgroup)?;
        Ok(process)
    };
    on_own_thread("spawn-vmm", work).await.map_err(StartError::Jail)?
}

/// Runs `work`, which changes its thread for good, on a new thread. An unwanted result is dropped.
pub(crate) async fn on_own_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name(name.into()).spawn(move || drop(sender.send(work())))?;
    receiver.await.map_err(io::Error::other)
}

/// Gives this thread what `flags` name, for itself alone.
pub(crate) fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: the table of file descriptors stays shared.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags - UnshareFlags::FILES) }?)
}

fn enter(network: &OwnedFd, confined: bool) -> io::Result<()> {
    rustix::thread::move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
    unshare(UnshareFlags::FS)?;
    if confined {
        unshare(UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)?;
        rustix::system::sethostname(b"vmm")?;
    }
    Ok(())
}

fn make_console(jail: &Jail) -> io::Result<OwnedFd> {
    let console = jail.dir.join(CONSOLE);
    rustix::fs::mknodat(CWD, &console, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
    // It reads too, so that the FIFO does not break while no server does.
    Ok(rustix::fs::open(&console, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?)
}

/// Runs `spawn` with this thread as the user `id`, so that the program which it starts can never
/// be root again.
fn as_user<T>(id: u32, spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    rustix::thread::set_no_new_privs(true)?;
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    rustix::thread::set_thread_res_uid(uid, uid, Uid::ROOT)?;
    let spawned = spawn();
    rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    spawned
}

fn start(
    command: &Command,
    jail: Jail,
    machine: Machine,
    fds: Descriptors,
    output: &OwnedFd,
) -> io::Result<Process> {
    let input = fds.input.map_or_else(|| File::open("/dev/null").map(Into::into), Ok)?;
    let all: Vec<_> = [&input, output, output].into_iter().chain(&fds.more).collect();
    std::env::set_current_dir(&jail.root)?;
    let spawn = || posix_spawn(command, &all);
    let pid = fds.user.map_or_else(spawn, |id| as_user(id, spawn))?;
    // While `output` is open, a VMM that fails at once cannot take its last words with it.
    let process = Process::watch(pid, process::open(pid)?, jail, machine)?;
    process::note_process(&process.jail, pid)?;
    // It fails if the VMM has ended, which its console will explain.
    let _ = fs::write(format!("/proc/{pid}/oom_score_adj"), OOM_SCORE);
    Ok(process)
}

/// Runs `command` in a session of its own, with no environment and with `descriptors` alone.
fn posix_spawn(command: &Command, descriptors: &[&OwnedFd]) -> io::Result<u32> {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let words = words.map(|word| CString::new(word.as_bytes())).collect::<Result<Vec<_>, _>>()?;
    let end = [std::ptr::null_mut()];
    let arguments: Vec<_> = words.iter().map(|it| it.as_ptr().cast_mut()).chain(end).collect();
    let count = i32::try_from(descriptors.len()).map_err(io::Error::other)?;
    // Above all of their places, so that putting one in its place closes none of the others.
    let copies = descriptors.iter().map(|it| rustix::io::fcntl_dupfd_cloexec(it, count));
    let copies = copies.collect::<Result<Vec<_>, _>>()?;
    let check = |code| if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) };

    let (mut actions, mut attributes, mut pid) = (MaybeUninit::zeroed(), MaybeUninit::zeroed(), 0);
    let (actions, attributes) = (actions.as_mut_ptr(), attributes.as_mut_ptr());
    // SAFETY: both structures are initialised before they are used and destroyed once. Both lists
    // end in a null, and all that they point to outlives the call.
    unsafe {
        check(libc::posix_spawnattr_init(attributes))?;
        check(libc::posix_spawn_file_actions_init(actions))?;
        let mut run = || {
            check(libc::posix_spawnattr_setflags(attributes, libc::POSIX_SPAWN_SETSID))?;
            for (place, copy) in (0..).zip(&copies) {
                check(libc::posix_spawn_file_actions_adddup2(actions, copy.as_raw_fd(), place))?;
            }
            check(libc::posix_spawn_file_actions_addclosefrom_np(actions, count))?;
            let (program, words, none) = (arguments[0], arguments.as_ptr(), end.as_ptr());
            check(libc::posix_spawnp(&raw mut pid, program, actions, attributes, words, none))
        };
        let spawned = run();
        libc::posix_spawn_file_actions_destroy(actions);
        libc::posix_spawnattr_destroy(attributes);
        spawned.map(|()| pid.cast_unsigned())
    }
}
