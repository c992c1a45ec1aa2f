//! Keeps an agent running, and reaps every orphan.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use aenv_types::agent::PORT;
use aenv_types::agent::gvisor::ARGUMENT;
use aenv_types::network::GUEST_ADDRESS;
use rustix::fs::{MemfdFlags, Mode, memfd_create};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, WaitOptions, WaitStatus, wait};

use super::{AGENT_NAME, OWN_DIR, handover};
use crate::step::Step;
use crate::step::StepError;
use crate::{console, gvisor};

/// An agent that dies this many times in a row, each within `SHORT_LIFE`, will never work.
const SHORT_LIVES: u32 = 10;
const SHORT_LIFE: Duration = Duration::from_millis(500);

pub fn agent() -> Result<Infallible, StepError> {
    // Both outlive any one agent: callers wait out a restart, and the next agent has the last Init.
    let listener = listen().step(format_args!("listen on port {PORT}"))?;
    let memory = memfd_create("init", MemfdFlags::CLOEXEC).step("make the agent's memory")?;
    // Under gVisor any user can open it through `/proc`, as far as its mode allows.
    rustix::fs::fchmod(&memory, Mode::RUSR | Mode::WUSR).step("close the agent's memory")?;
    handover::listen();
    let mut short_lives = 0;
    while short_lives < SHORT_LIVES {
        let born = Instant::now();
        match start(&listener, &memory).step("start the agent") {
            Ok(agent) => console::warn(&reap_until(agent)?),
            Err(error) => {
                console::tolerate(Err(error));
                std::thread::sleep(SHORT_LIFE / 2);
            }
        }
        short_lives = if born.elapsed() < SHORT_LIFE { short_lives + 1 } else { 0 };
    }
    Err(io::Error::other("it dies as soon as it starts")).step("keep the agent running")
}

fn listen() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    let address = if gvisor::is_kernel() { Ipv4Addr::LOCALHOST } else { GUEST_ADDRESS };
    net::bind(&socket, &SocketAddrV4::new(address, PORT))?;
    net::listen(&socket, 4096)?;
    Ok(socket)
}

/// The agent finds the listener as its standard input and the memory as its standard output.
fn start(listener: &OwnedFd, memory: &OwnedFd) -> io::Result<Pid> {
    let mut command = Command::new(format!("{OWN_DIR}/{AGENT_NAME}"));
    command.arg0(AGENT_NAME).env_clear().stdin(listener.try_clone()?).stdout(memory.try_clone()?);
    command.args(gvisor::is_kernel().then_some(ARGUMENT));
    // This also keeps std from `posix_spawn`, which leaves two signals ignored in every descendant.
    // SAFETY: it makes one system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    Ok(Pid::from_child(&command.spawn()?))
}

/// Says how the agent ended.
fn reap_until(agent: Pid) -> Result<String, StepError> {
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == agent => return Ok(describe(status)),
            Ok(_) => {}
            Err(Errno::INTR) => {
                if let Some(words) = handover::requested() {
                    return handover::run(&words, agent).map(|()| "the agent died".into());
                }
            }
            Err(errno) => return Err(errno).step("wait for the agent"),
        }
    }
}

fn describe(status: WaitStatus) -> String {
    match status.terminating_signal() {
        Some(signal) => format!("the agent died of signal {signal}"),
        None => format!("the agent exited with {}", status.exit_status().unwrap_or_default()),
    }
}
