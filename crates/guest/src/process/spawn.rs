//! Starts a process without copying the agent's page tables.
//!
//! `std::process::Command` forks once it has a user to change to. After a fork every page that the
//! agent writes is copied, which is slow under emulation and swells the next snapshot.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::{Pid, WaitOptions, waitpid};

use super::launch::Launch;
use super::stdio::ChildEnds;
use crate::accounts::User;

const STACK: usize = 32 << 10;

#[derive(Debug, thiserror::Error)]
pub enum SpawnError {
    #[error("cannot make a process")]
    Clone(#[source] io::Error),
    #[error("cannot give the process its session, streams, limits and user")]
    Prepare(#[source] io::Error),
    #[error("cannot enter the directory")]
    Directory(#[source] io::Error),
    #[error("cannot run the program")]
    Exec(#[source] io::Error),
}

/// Shared with the child, which runs in the agent's memory until it calls `execve`.
struct Handover<'a> {
    launch: &'a Launch,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    user: &'a User,
    streams: [BorrowedFd<'a>; 3],
    terminal: bool,
    failure: Option<SpawnError>,
}

/// Returns the child's pid.
/// `ends` must not be descriptors 0 to 2, which holds as long as the agent keeps its own open.
pub fn spawn(launch: &Launch, user: &User, ends: &ChildEnds) -> Result<Pid, SpawnError> {
    let (streams, terminal) = (ends.streams(), matches!(ends, ChildEnds::Terminal(_)));
    let (arguments, environment) = (pointers(&launch.arguments), pointers(&launch.environment));
    let mut handover =
        Handover { launch, arguments, environment, user, streams, terminal, failure: None };
    // On the heap, where only the page that the child uses is touched.
    let mut stack = Box::<[u128]>::new_uninit_slice(STACK / size_of::<u128>());
    let top: *mut MaybeUninit<u128> = stack.as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;

    // SAFETY: CLONE_VFORK holds this thread until the child has called `execve` or exited, so the
    // stack and the handover outlive its use of them, and nothing else touches them. The agent
    // handles only SIGCHLD, which a process with no children does not get.
    let pid = unsafe { libc::clone(child, top.cast(), flags, (&raw mut handover).cast()) };
    let pid =
        Pid::from_raw(pid.max(0)).ok_or_else(|| SpawnError::Clone(io::Error::last_os_error()))?;
    match handover.failure {
        None => Ok(pid),
        Some(error) => {
            let _ = waitpid(Some(pid), WaitOptions::empty());
            Err(error)
        }
    }
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

extern "C" fn child(handover: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its handover, and is held until this function is done with it.
    let handover = unsafe { &mut *handover.cast::<Handover<'_>>() };
    handover.failure = Some(become_command(handover));
    127
}

/// Returns only if it fails. It must not allocate or take a lock: other threads are running.
fn become_command(handover: &Handover<'_>) -> SpawnError {
    let Handover { launch, arguments, environment, user, streams, terminal, .. } = handover;
    let error = io::Error::last_os_error;
    // SAFETY: these are plain system calls on strings and null-ended arrays that `handover` keeps
    // alive. The ids are set by `syscall` because libc's wrappers would set them on every thread.
    unsafe {
        // The agent's own exemption from the OOM killer is inherited.
        let score =
            libc::open(c"/proc/self/oom_score_adj".as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
        libc::write(score, c"0".as_ptr().cast(), 1);
        // Rust ignores it, and that would outlast `execve`.
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        // As root, so that an image's WORKDIR holds for every user, as under Docker.
        if libc::chdir(launch.directory.as_ptr()) != 0 {
            return SpawnError::Directory(error());
        }
        let prepared = libc::setsid() >= 0
            && (0..).zip(streams).all(|(number, fd)| libc::dup2(fd.as_raw_fd(), number) >= 0)
            && (!terminal || libc::ioctl(0, libc::TIOCSCTTY, 0) == 0)
            && launch.limits.iter().all(|limit| {
                libc::syscall(libc::SYS_setrlimit, limit.resource, &[limit.soft, limit.hard]) == 0
            })
            && libc::syscall(libc::SYS_setgroups, user.groups.len(), user.groups.as_ptr()) == 0
            && libc::syscall(libc::SYS_setgid, user.gid) == 0
            && libc::syscall(libc::SYS_setuid, user.uid) == 0;
        if !prepared {
            return SpawnError::Prepare(error());
        }
        // The agent opens nothing that outlasts `execve`, but it may have inherited something.
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
        libc::execve(launch.program.as_ptr(), arguments.as_ptr(), environment.as_ptr());
    }
    SpawnError::Exec(error())
}
