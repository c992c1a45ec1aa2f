//! The thread that takes a device's requests from the kernel, and gives it their answers.

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, ptr};

use io_uring::{IoUring, opcode, squeue, types};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFlags};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::thread::CapabilitySet;

use crate::abi::{self, Descriptor};
use crate::request::{Channel, Request};

/// How many requests can be in flight. Each has a tag below this.
pub(crate) const DEPTH: u16 = 64;
/// What the eventfd's completion has in place of a tag.
const WAKEUP: u64 = u64::MAX;

/// A device's thread. Dropping it ends the thread, which fails the unanswered requests.
#[derive(Debug)]
pub(crate) struct Queue {
    channel: Arc<Channel>,
    thread: Option<JoinHandle<()>>,
}

impl Queue {
    /// Returns once the driver has been asked for a request under every tag.
    pub(crate) fn start(
        file: File,
        serve: impl FnMut(Request) + Send + 'static,
    ) -> io::Result<Self> {
        let wakeup = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (answers, ending) = (Mutex::default(), AtomicBool::new(false));
        let channel = Arc::new(Channel { file, answers, wakeup, ending });
        let (shared, (report, started)) = (Arc::clone(&channel), mpsc::channel());
        let work = move || match Ring::open(shared) {
            Ok(ring) => {
                let _ = report.send(Ok(()));
                if let Err(error) = ring.run(serve) {
                    tracing::error!("a ublk device's queue has failed: {error}");
                }
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let thread = thread::Builder::new().name("ublk-queue".into()).spawn(work)?;
        let queue = Self { channel, thread: Some(thread) };
        started.recv().map_err(io::Error::other)??;
        Ok(queue)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.channel.ending.store(true, Ordering::SeqCst);
        self.channel.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

/// The driver binds a queue to the thread that first fetches from it.
struct Ring {
    ring: IoUring,
    descriptors: Descriptors,
    channel: Arc<Channel>,
}

impl Ring {
    fn open(channel: Arc<Channel>) -> io::Result<Self> {
        prepare_thread()?;
        let ring = IoUring::builder().setup_coop_taskrun().build(2 * u32::from(DEPTH))?;
        let mut opened = Self { ring, descriptors: Descriptors::map(&channel.file)?, channel };
        opened.await_wakeup()?;
        (0..DEPTH).try_for_each(|tag| opened.command(abi::FETCH, tag, 0))?;
        opened.ring.submit()?;
        // Nothing completes this early but a refusal, after which a start would wait for ever.
        if let Some(refusal) = opened.ring.completion().next() {
            return Err(io::Error::from_raw_os_error(-refusal.result()));
        }
        Ok(opened)
    }

    fn run(mut self, mut serve: impl FnMut(Request)) -> io::Result<()> {
        let (mut answers, mut completions) = (Vec::new(), Vec::new());
        while !self.channel.ending.load(Ordering::SeqCst) {
            {
                let mut shared = self.channel.answers.lock();
                shared.unattended = true;
                answers.append(&mut shared.ready);
            }
            for (tag, result) in answers.drain(..) {
                self.command(abi::ANSWER_AND_FETCH, tag, result)?;
            }
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => self.channel.answers.lock().unattended = false,
            }
            completions
                .extend(self.ring.completion().map(|done| (done.user_data(), done.result())));
            for (tag, result) in completions.drain(..) {
                match u16::try_from(tag) {
                    Ok(tag) if result == 0 => {
                        Request::deliver(&self.channel, tag, self.descriptors.get(tag), &mut serve);
                    }
                    // The device is being stopped.
                    Ok(_) => {}
                    Err(_) => self.await_wakeup()?,
                }
            }
        }
        Ok(())
    }

    fn command(&mut self, command: u32, tag: u16, result: i32) -> io::Result<()> {
        let file = types::Fd(self.channel.file.as_raw_fd());
        let entry = opcode::UringCmd16::new(file, command).cmd(abi::queue_command(tag, result));
        self.push(&entry.build().user_data(tag.into()))
    }

    fn await_wakeup(&mut self) -> io::Result<()> {
        // This resets the eventfd, and fails if its count is zero already.
        let _ = rustix::io::read(&self.channel.wakeup, &mut [0; 8]);
        let wakeup = types::Fd(self.channel.wakeup.as_raw_fd());
        let poll = opcode::PollAdd::new(wakeup, PollFlags::IN.bits().into());
        self.push(&poll.build().user_data(WAKEUP))
    }

    fn push(&mut self, entry: &squeue::Entry) -> io::Result<()> {
        // SAFETY: no entry here has an address, and the channel's files outlive the ring.
        unsafe { self.ring.submission().push(entry) }.map_err(io::Error::other)
    }
}

fn prepare_thread() -> io::Result<()> {
    // Dirty pages wait for this thread, so it must not wait for them when memory is short.
    if let Err(error) = rustix::process::configure_io_flusher_behavior(true) {
        tracing::warn!("cannot mark a ublk device's thread as one that writes back: {error}");
    }
    // The host must not parse what a guest wrote. Drivers that lack the flag for it skip the
    // search for partitions only if the queue's thread is not an administrator.
    let mut capabilities = rustix::thread::capabilities(None)?;
    capabilities.effective.remove(CapabilitySet::SYS_ADMIN);
    Ok(rustix::thread::set_capabilities(None, capabilities)?)
}

/// The driver's table of requests, by tag.
struct Descriptors(*mut c_void);

impl Descriptors {
    const BYTES: usize = DEPTH as usize * size_of::<Descriptor>();

    fn map(file: &File) -> io::Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let table = unsafe {
            rustix::mm::mmap(ptr::null_mut(), Self::BYTES, ProtFlags::READ, flags, file, 0)
        };
        Ok(Self(table?))
    }

    fn get(&self, tag: u16) -> Descriptor {
        assert!(tag < DEPTH, "only our own tags come back");
        // SAFETY: it is within the mapping, and any bytes are a valid descriptor.
        unsafe { self.0.cast::<Descriptor>().add(tag.into()).read_volatile() }
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from the mapping.
        let _ = unsafe { rustix::mm::munmap(self.0, Self::BYTES) };
    }
}
