//! Stops Firecracker in the middle of loading a snapshot, so that pages can be written into it.
//!
//! One API call maps the guest's memory, creates the VM, and restores the devices, which read and
//! write that memory. A seccomp filter holds the `KVM_CREATE_VM` call between the first two steps
//! until the server lets it go on. Firecracker itself is unchanged.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use tokio::io::unix::AsyncFd;

use crate::seccomp::{Filter, SECOND_ARGUMENT};

const KVM_CREATE_VM: u32 = 0xae01;

/// Dropping it makes the held call fail, so a VMM never runs on half-written memory.
#[derive(Debug)]
pub(super) struct Breakpoint {
    listener: OwnedFd,
    /// The kernel's number for the call that is being held.
    held: Option<u64>,
}

impl Breakpoint {
    /// Applies to this thread and to the processes that it starts.
    pub fn set() -> io::Result<Self> {
        let mut filter = Filter::default();
        let request = [(SECOND_ARGUMENT, KVM_CREATE_VM)];
        filter.add(libc::SYS_ioctl, &request, libc::SECCOMP_RET_USER_NOTIF);
        let listener = filter.install(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?;
        // SAFETY: the kernel has just made this descriptor, and nothing else has it.
        Ok(Self { listener: unsafe { OwnedFd::from_raw_fd(listener) }, held: None })
    }

    /// The kernel allows one listener for each process, and some container runtimes take it.
    pub fn is_possible() -> bool {
        std::thread::spawn(|| Self::set().is_ok()).join().unwrap_or(false)
    }

    /// Waits until the call is held. It fails if the process ends first.
    pub async fn reached(&mut self) -> io::Result<()> {
        // SAFETY: the copy is owned, so it stays open and the same for as long as this lives.
        let watched = unsafe { AsyncFd::register(self.listener.try_clone()?) }?;
        if watched.readable().await?.ready().is_read_closed() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // SAFETY: the structure holds only integers, and the kernel wants it zeroed.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call)?;
        self.held = Some(call.id);
        Ok(())
    }

    /// Lets the held call go on.
    #[expect(clippy::cast_possible_truncation, reason = "the flag is bit 0")]
    pub async fn release(&mut self) -> io::Result<()> {
        loop {
            let id = self.held.take().ok_or(io::ErrorKind::NotFound)?;
            let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
            let mut answer = libc::seccomp_notif_resp { id, val: 0, error: 0, flags };
            match self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) {
                // A signal has interrupted the call, and the process is making it again.
                Err(error) if error.kind() == io::ErrorKind::NotFound => self.reached().await?,
                sent => return sent,
            }
        }
    }

    fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
        // SAFETY: both callers pass the structure that their request reads or fills.
        match unsafe { libc::ioctl(self.listener.as_raw_fd(), request, &raw mut *argument) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::time::Duration;

    use tokio::sync::oneshot;

    use super::*;

    /// Starts a thread that sends `KVM_CREATE_VM` to `/dev/null`, and reports the error number.
    async fn held_thread() -> (Breakpoint, oneshot::Receiver<Option<i32>>) {
        let ((give, given), (report, reported)) = (oneshot::channel(), oneshot::channel());
        std::thread::spawn(move || {
            give.send(Breakpoint::set().unwrap()).unwrap();
            let null = File::open("/dev/null").unwrap();
            // SAFETY: the request takes no pointer.
            unsafe { libc::ioctl(null.as_raw_fd(), KVM_CREATE_VM.into(), 0) };
            report.send(io::Error::last_os_error().raw_os_error()).unwrap();
        });
        let mut breakpoint = given.await.unwrap();
        breakpoint.reached().await.unwrap();
        (breakpoint, reported)
    }

    #[tokio::test]
    async fn the_call_is_made_only_once_it_is_released() {
        let (mut breakpoint, mut reported) = held_thread().await;
        assert!(tokio::time::timeout(Duration::from_millis(50), &mut reported).await.is_err());
        breakpoint.release().await.unwrap();
        assert_eq!(reported.await.unwrap(), Some(libc::ENOTTY));
    }

    #[tokio::test]
    async fn the_call_is_never_made_if_the_breakpoint_is_dropped() {
        let (breakpoint, reported) = held_thread().await;
        drop(breakpoint);
        assert_eq!(reported.await.unwrap(), Some(libc::ENOSYS));
    }
}
