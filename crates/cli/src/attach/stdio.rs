//! This process's streams, unbuffered. Another process may have made them non-blocking.

use std::io;
use std::os::fd::AsFd;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use tokio::sync::mpsc;

const READ_BYTES: usize = 256 << 10;

fn when_ready(
    fd: impl AsFd,
    flags: PollFlags,
    mut attempt: impl FnMut() -> Result<usize, Errno>,
) -> io::Result<usize> {
    loop {
        match attempt() {
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&fd, flags)], None)),
            Err(Errno::INTR) => {}
            result => return Ok(result?),
        }
    }
}

/// Standard input in pieces, read no further ahead than the next one.
pub fn read() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        loop {
            let (stdin, mut piece) = (io::stdin(), Vec::with_capacity(READ_BYTES));
            let read = || rustix::io::read(&stdin, spare_capacity(&mut piece));
            let read = when_ready(&stdin, PollFlags::IN, read);
            if matches!(read, Ok(0)) || sender.blocking_send(read.map(|_| piece)).is_err() {
                return;
            }
        }
    });
    receiver
}

/// Writes on another thread, so that signals are still forwarded while a reader is slow.
pub async fn write(fd: impl AsFd + Send + 'static, bytes: Vec<u8>) -> io::Result<()> {
    tokio::task::spawn_blocking(move || {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            rest = &rest[when_ready(&fd, PollFlags::OUT, || rustix::io::write(&fd, rest))?..];
        }
        Ok(())
    })
    .await?
}
