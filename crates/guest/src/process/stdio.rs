//! The pipes or the terminal between the agent and a process.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;
use std::task::{Context, Poll};

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::Interest;
use tokio::sync::Mutex;

use super::messages::{self, Size};
use super::output::{CHUNK, Stream};
use crate::accounts::User;
use crate::pollable;
use crate::pollable::Pollable;
use crate::wire::connect::decode_base64;
use crate::wire::{Code, Fault, Result};

type Channel = Rc<Pollable>;

/// The process's ends, which the agent closes once the process has them.
pub enum ChildEnds {
    Pipes([OwnedFd; 3]),
    Terminal(OwnedFd),
}

impl ChildEnds {
    pub fn streams(&self) -> [BorrowedFd<'_>; 3] {
        match self {
            Self::Pipes(pipes) => pipes.each_ref().map(AsFd::as_fd),
            Self::Terminal(terminal) => [terminal.as_fd(); 3],
        }
    }
}

pub fn pipes(user: &User, with_stdin: bool) -> io::Result<(ChildEnds, Input, Sources)> {
    let (stdin, input) = if with_stdin {
        let (read, write) = pipe(user)?;
        (read, Some(channel(write, Interest::WRITABLE)?))
    } else {
        (rustix::fs::open(c"/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?, None)
    };
    let ((out, stdout), (err, stderr)) = (pipe(user)?, pipe(user)?);
    let sources = vec![
        (Stream::Stdout, channel(out, Interest::READABLE)?),
        (Stream::Stderr, channel(err, Interest::READABLE)?),
    ];
    Ok((ChildEnds::Pipes([stdin, stdout, stderr]), Input::new(input, false), Sources(sources)))
}

pub fn terminal(user: &User, size: Size) -> io::Result<(ChildEnds, Input, Sources)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    resize(&ours, size)?;
    // gVisor cannot open the other end but by its name.
    let by_name = |_| rustix::fs::open(ptsname(&ours, Vec::new())?, flags.into(), Mode::empty());
    let theirs = ioctl_tiocgptpeer(&ours, flags).or_else(by_name)?;
    give(&theirs, user)?;
    let ours = channel(ours, Interest::READABLE | Interest::WRITABLE)?;
    let input = Input::new(Some(ours.clone()), true);
    Ok((ChildEnds::Terminal(theirs), input, Sources(vec![(Stream::Pty, ours)])))
}

/// Makes two named pipes for a shell to open. The returned write ends keep them open.
pub fn fifos(paths: [&Path; 2], user: &User) -> io::Result<(Sources, Vec<OwnedFd>)> {
    let (mut sources, mut writers) = (Vec::new(), Vec::new());
    for (stream, path) in [Stream::Stdout, Stream::Stderr].into_iter().zip(paths) {
        rustix::fs::mkfifoat(rustix::fs::CWD, path, Mode::RUSR | Mode::WUSR)?;
        let flags = OFlags::NONBLOCK | OFlags::CLOEXEC;
        let open = |access| rustix::fs::open(path, access | flags, Mode::empty());
        let read = open(OFlags::RDONLY)?;
        writers.push(open(OFlags::WRONLY)?);
        give(&read, user)?;
        sources.push((stream, channel(read, Interest::READABLE)?));
    }
    Ok((Sources(sources), writers))
}

fn pipe(user: &User) -> io::Result<(OwnedFd, OwnedFd)> {
    let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
    give(&read, user)?;
    Ok((read, write))
}

/// Gives a pipe or terminal to the user: only its owner can reopen it, as `> /dev/stderr` does.
fn give(fd: &OwnedFd, user: &User) -> io::Result<()> {
    if user.uid == 0 { Ok(()) } else { std::os::unix::fs::fchown(fd, Some(user.uid), None) }
}

fn channel(fd: OwnedFd, interest: Interest) -> io::Result<Channel> {
    ioctl_fionbio(&fd, true)?;
    pollable::register(fd.into(), interest).map(Rc::new)
}

fn resize(terminal: impl AsFd, size: Size) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(terminal, size)?)
}

/// The streams that may still bring output.
pub struct Sources(Vec<(Stream, Channel)>);

impl Sources {
    pub fn is_open(&self) -> bool {
        !self.0.is_empty()
    }

    /// Reads once from each stream that is ready, and gives the number of bytes.
    pub async fn read(&mut self, sink: impl Fn(Stream, Vec<u8>)) -> usize {
        std::future::poll_fn(|context| {
            let mut total = None;
            self.0.retain(|(stream, channel)| match poll_read(channel, context) {
                Poll::Pending => true,
                Poll::Ready(bytes) => {
                    *total.get_or_insert(0) += bytes.as_ref().map_or(0, Vec::len);
                    bytes.map(|bytes| sink(*stream, bytes)).is_some()
                }
            });
            total.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Reads and drops all output until every stream has closed.
    pub async fn discard(&mut self) {
        while self.is_open() {
            self.read(|_, _| {}).await;
        }
    }

    /// Takes what has been written so far, however full the output is and whoever writes on.
    pub fn flush(&self, sink: impl Fn(Stream, Vec<u8>)) {
        for (stream, channel) in &self.0 {
            let waiting = ioctl_fionread(channel).ok().and_then(|size| usize::try_from(size).ok());
            // A terminal counts only the first of its buffers.
            let mut left = waiting.unwrap_or(0).max(2 * CHUNK);
            while let Some(bytes) = read(channel).ok().filter(|bytes| !bytes.is_empty()) {
                left = left.saturating_sub(bytes.len());
                sink(*stream, bytes);
                if left == 0 {
                    break;
                }
            }
        }
    }
}

fn read(channel: &Channel) -> Result<Vec<u8>, Errno> {
    let mut bytes = Vec::with_capacity(CHUNK);
    rustix::io::read(channel, spare_capacity(&mut bytes))?;
    bytes.shrink_to_fit();
    Ok(bytes)
}

/// Gives `None` at the stream's end, which a terminal reports as an error.
fn poll_read(channel: &Channel, context: &mut Context<'_>) -> Poll<Option<Vec<u8>>> {
    loop {
        let Ok(mut guard) = std::task::ready!(channel.poll_read_ready(context)) else {
            return Poll::Ready(None);
        };
        match read(channel) {
            // Tokio never forgets a hang-up, so waiting after one would spin.
            Err(Errno::AGAIN) if !guard.ready().is_read_closed() => guard.clear_ready(),
            bytes => return Poll::Ready(bytes.ok().filter(|bytes| !bytes.is_empty())),
        }
    }
}

pub struct Input {
    channel: RefCell<Option<Channel>>,
    is_terminal: bool,
    /// Keeps writes whole and in order, and a close behind them.
    write_lock: Mutex<()>,
}

impl Input {
    fn new(channel: Option<Channel>, is_terminal: bool) -> Self {
        Self { channel: RefCell::new(channel), is_terminal, write_lock: Mutex::new(()) }
    }

    pub async fn write(&self, input: messages::Input) -> Result<()> {
        let text = match (input.stdin, input.pty, self.is_terminal) {
            (Some(text), None, false) | (None, Some(text), true) => text,
            (_, _, false) => return Err(refusal("the process has no PTY: send `stdin` input")),
            (_, _, true) => return Err(refusal("the process has a PTY: send `pty` input")),
        };
        let bytes =
            decode_base64(&text).ok_or_else(|| Fault::invalid("the input is not base64"))?;
        drop(text);
        self.write_bytes(&bytes).await
    }

    pub async fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        let _guard = self.write_lock.lock().await;
        let written = write_all(&self.open()?, bytes).await;
        written.map_err(|error| refusal(&format!("cannot write to the process: {error}")))
    }

    pub async fn close(&self) -> Result<()> {
        if self.is_terminal {
            return Err(refusal("cannot close the stdin of a PTY: send Ctrl+D (0x04) instead"));
        }
        let _guard = self.write_lock.lock().await;
        self.release();
        Ok(())
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        if !self.is_terminal {
            return Err(refusal("the process has no PTY to resize"));
        }
        resize(self.open()?, size).map_err(|error| Fault::internal(&error))
    }

    pub fn release(&self) {
        self.channel.take();
    }

    fn open(&self) -> Result<Channel> {
        self.channel.borrow().clone().ok_or_else(|| refusal("stdin is not enabled, or is closed"))
    }
}

fn refusal(message: &str) -> Fault {
    Fault::new(Code::FailedPrecondition, message)
}

async fn write_all(channel: &Channel, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut guard = channel.writable().await?;
        match rustix::io::write(channel, bytes) {
            Ok(size) => bytes = &bytes[size..],
            Err(Errno::AGAIN) if guard.ready().is_write_closed() => return Err(Errno::PIPE.into()),
            Err(Errno::AGAIN) => guard.clear_ready(),
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
