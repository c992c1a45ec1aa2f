//! `sudo` under gVisor, where no program can gain privileges by its set-user-id bit.
//!
//! A link early in `PATH` leads to this program instead. It sends its streams and its command to the
//! agent, which runs that for a user whom the image lets run anything without a password.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicI32, Ordering};
use std::{env, fs};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, UCred,
};
use rustix::process::{Pid, Signal, getgid, getpid, getuid, kill_process_group};
use serde::{Deserialize, Serialize};

use crate::accounts::Accounts;
use crate::boot::AGENT_NAME;
use crate::gvisor::root::original;
use crate::step::{Step, StepError};

/// What the link leads to. Captures and copies leave such a link out.
pub const STAND_IN: &str = "/dev/.aenv/sudo";
const LINK: &str = "/usr/local/bin/sudo";
const IMAGES_OWN: &str = "/usr/bin/sudo";
const SOCKET: &str = "/dev/.aenv/sudo.socket";
/// The agent sets it to `UID:GID` of the user who asked.
pub(super) const INVOKER: &str = "AENV_SUDO_INVOKER";
const MOST_REQUEST_BYTES: u64 = 32 << 20;
const RELAYED: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

#[derive(Serialize, Deserialize)]
struct Request {
    arguments: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    directory: OsString,
}

/// Makes the link, if the image has a `sudo`.
pub fn stand_in() -> Result<(), StepError> {
    symlink(AGENT_NAME, STAND_IN).step("make the stand-in for sudo")?;
    if !Path::new(IMAGES_OWN).exists() || fs::symlink_metadata(LINK).is_ok() {
        return Ok(());
    }
    fs::create_dir_all(Path::new(LINK).with_file_name(""))
        .and_then(|()| symlink(STAND_IN, LINK))
        .step("link sudo")
}

pub(super) fn invoker() -> Option<(u32, u32)> {
    let text = env::var(INVOKER).ok().filter(|_| getuid().is_root())?;
    let (uid, gid) = text.split_once(':')?;
    uid.parse().ok().zip(gid.parse().ok())
}

/// Root needs no help, so the stand-in becomes the image's own `sudo`, which knows every option.
pub(super) fn leave_to_images_own() {
    let is_stand_in = env::current_exe().is_ok_and(|own| own.ends_with(AGENT_NAME));
    if is_stand_in && invoker().is_none() {
        // If that has been removed, the small one does the work.
        let _ = Command::new(IMAGES_OWN).args(env::args_os().skip(1)).exec();
    }
}

/// Has the agent run this process's command, and waits for it.
pub(super) fn ask() -> io::Result<ExitCode> {
    static AGENT: AtomicI32 = AtomicI32::new(-1);
    extern "C" fn relay(signal: libc::c_int) {
        // SAFETY: `write` may be called in a handler, and reads one byte.
        unsafe {
            libc::write(AGENT.load(Ordering::Relaxed), signal.to_le_bytes().as_ptr().cast(), 1)
        };
    }
    let (mut agent, (input, output, error)) =
        (UnixStream::connect(SOCKET)?, (io::stdin(), io::stdout(), io::stderr()));
    let streams = [input.as_fd(), output.as_fd(), error.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3), ScmCredentials(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&streams));
    // The kernel checks these. gVisor does not say by itself who is at the other end of a socket.
    attached.push(SendAncillaryMessage::ScmCredentials(UCred {
        pid: getpid(),
        uid: getuid(),
        gid: getgid(),
    }));
    rustix::net::sendmsg(&agent, &[IoSlice::new(b" ")], &mut attached, SendFlags::empty())?;
    let request = Request {
        arguments: env::args_os().skip(1).collect(),
        variables: env::vars_os().collect(),
        directory: env::current_dir().unwrap_or_else(|_| "/".into()).into(),
    };
    agent.write_all(format!("{}\n", serde_json::to_string(&request)?).as_bytes())?;
    AGENT.store(agent.as_raw_fd(), Ordering::Relaxed);
    for signal in RELAYED {
        // SAFETY: the handler makes one system call.
        unsafe { libc::signal(signal, relay as extern "C" fn(_) as libc::sighandler_t) };
    }
    let mut code = [0];
    agent.read_exact(&mut code).map(|()| code[0].into())
}

/// Answers on threads of its own for as long as the agent lives.
pub fn serve() -> Result<(), StepError> {
    let listen = || {
        // An earlier agent may have left one.
        let _ = fs::remove_file(SOCKET);
        let listener = UnixListener::bind(SOCKET)?;
        fs::set_permissions(SOCKET, PermissionsExt::from_mode(0o666))?;
        std::thread::Builder::new().spawn(move || {
            for client in listener.incoming().flatten() {
                // A client whose request fails sees its socket close.
                let _ = std::thread::Builder::new().spawn(move || answer(&client));
            }
        })
    };
    listen().map(drop).step("listen for sudo")
}

fn receive(client: &UnixStream) -> io::Result<(UCred, [OwnedFd; 3])> {
    rustix::net::sockopt::set_socket_passcred(client, true)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3), ScmCredentials(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(
        client,
        &mut [IoSliceMut::new(&mut [0])],
        &mut attached,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    let (mut sender, mut streams) = (None, Vec::new());
    for message in attached.drain() {
        match message {
            RecvAncillaryMessage::ScmCredentials(credentials) => sender = Some(credentials),
            RecvAncillaryMessage::ScmRights(files) => streams.extend(files),
            _ => {}
        }
    }
    Ok(sender.zip(streams.try_into().ok()).ok_or(io::ErrorKind::InvalidData)?)
}

fn answer(mut client: &UnixStream) -> io::Result<()> {
    let (UCred { uid, gid, .. }, [input, output, error]) = receive(client)?;
    let (mut reader, mut line) = (BufReader::new(client), Vec::new());
    reader.by_ref().take(MOST_REQUEST_BYTES).read_until(b'\n', &mut line)?;
    let Request { arguments, variables, directory } = serde_json::from_slice(&line)?;
    if !may_run_anything(uid.as_raw()) {
        let refusal =
            "sudo: under gVisor, only a user who may run anything without a password can use sudo";
        return writeln!(fs::File::from(error), "{refusal}").and_then(|()| client.write_all(&[1]));
    }
    let mut command = Command::new(STAND_IN);
    command.args(arguments).env_clear().envs(variables).current_dir(directory).process_group(0);
    command.env(INVOKER, format!("{}:{}", uid.as_raw(), gid.as_raw()));
    let mut child = command.stdin(input).stdout(output).stderr(error).spawn()?;
    // It holds the streams, whose readers wait for them to close.
    drop(command);
    let (group, has_ended) = (Pid::from_child(&child), std::sync::OnceLock::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // A client that is killed takes its command with it.
            let signals = reader
                .bytes()
                .map_while(Result::ok)
                .filter_map(|it| Signal::from_named_raw(it.into()));
            for signal in signals.chain([Signal::KILL]).take_while(|_| has_ended.get().is_none()) {
                let _ = kill_process_group(group, signal);
            }
        });
        let status = child.wait();
        has_ended.get_or_init(|| ());
        let code = status.map_or(1, |it| it.code().unwrap_or(128 + it.signal().unwrap_or(0)));
        client.write_all(&code.to_le_bytes()[..1])
    })
}

fn may_run_anything(uid: u32) -> bool {
    let accounts = Accounts::read("/");
    let Some(user) = accounts.find(&uid.to_string()) else { return false };
    // The small `sudo` that a build adds has no policy but its file's group.
    let own = fs::metadata(original(0).join(&IMAGES_OWN[1..]));
    if let Some(own) = own.ok().filter(|it| it.mode() & 0o7777 == 0o4750) {
        return user.gid == own.gid() || user.groups.contains(&own.gid());
    }
    let mut list = Command::new(IMAGES_OWN);
    let listed = list.args(["-n", "-l", "-U", &accounts.user_name(uid)]).env_clear().output();
    // The last rule that matches is the one that holds.
    let listed =
        String::from_utf8_lossy(&listed.map(|it| it.stdout).unwrap_or_default()).into_owned();
    listed
        .trim()
        .lines()
        .last()
        .map(str::trim)
        .is_some_and(|rule| rule.starts_with("(ALL") && rule.ends_with("NOPASSWD: ALL"))
}
