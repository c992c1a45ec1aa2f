//! The daemon's socket, with a thread for each connection.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, mem};

use aenv_types::MIB;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::SigId;
use signal_hook::consts::SIGTERM;

use super::answers::Service;
use super::fence::Serial;
use crate::protocol::{Greeting, Reply, Request, VERSION, encode};
use crate::storage::Answer;

/// Enough for every other page of a 64 GiB guest.
const MAX_REQUEST: u64 = 256 * MIB;
/// How long to leave a client queued when there is no descriptor or thread for it.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

/// What a connection's thread needs in order to end the daemon.
#[derive(Debug)]
struct Stop {
    trigger: UnixStream,
    /// The clients that asked for it, and wait to hear that it is done.
    waiting: Mutex<Vec<UnixStream>>,
}

#[derive(Debug)]
pub(super) struct Socket {
    /// Absent once the socket's file is removed.
    listener: Option<UnixListener>,
    path: PathBuf,
    stop: Arc<Stop>,
    /// Readable once a client or SIGTERM has asked for the end.
    stopped: UnixStream,
    signal: SigId,
    clients: Vec<(Weak<UnixStream>, JoinHandle<()>)>,
    /// Connections kept open to the very end, as clients take their closing for the daemon's.
    lingering: Vec<Arc<UnixStream>>,
}

impl Socket {
    pub(super) fn bind(path: PathBuf) -> io::Result<Self> {
        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let listener = UnixListener::bind(&path)?;
        listener.set_nonblocking(true)?;
        let (trigger, stopped) = UnixStream::pair()?;
        let signal = signal_hook::low_level::pipe::register(SIGTERM, trigger.try_clone()?)?;
        let stop = Arc::new(Stop { trigger, waiting: Mutex::default() });
        let (clients, lingering) = (Vec::new(), Vec::new());
        Ok(Self { listener: Some(listener), path, stop, stopped, signal, clients, lingering })
    }

    /// Takes clients until the daemon is asked to end.
    pub(super) fn serve(&mut self, service: &Arc<Service>) -> io::Result<()> {
        while let Some(listener) = &self.listener {
            let mut ready =
                [PollFd::new(&self.stopped, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut ready, None))?;
            if !ready[0].revents().is_empty() {
                break;
            }
            match listener.accept().and_then(|(stream, _)| self.start_client(stream, service)) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    tracing::error!("cannot take a client of the disk daemon: {error}");
                    thread::sleep(ACCEPT_BACKOFF);
                }
                _ => {}
            }
        }
        service.fence.close();
        // Or the end would wait for uploads, and for reads from a remote that is down.
        service.exports.store.close();
        Ok(())
    }

    fn start_client(&mut self, stream: UnixStream, service: &Arc<Service>) -> io::Result<()> {
        self.clients.retain(|(_, thread)| !thread.is_finished());
        let stream = Arc::new(stream);
        let weak = Arc::downgrade(&stream);
        let (service, stop) = (Arc::clone(service), Arc::clone(&self.stop));
        let serial = service.fence.number();
        let thread = thread::Builder::new().name("disks-client".into()).spawn(move || {
            if let Err(error) = answer_requests(&stream, serial, &service, &stop) {
                tracing::debug!("lost a client of the disk daemon: {error}");
            }
        })?;
        self.clients.push((weak, thread));
        Ok(())
    }

    /// Takes no more clients or calls, waits for the calls under way, and returns the clients
    /// that asked for the end.
    pub(super) fn finish_calls(&mut self) -> Vec<UnixStream> {
        if self.listener.take().is_some() {
            // A file that stays is harmless: the next daemon removes it.
            let _ = fs::remove_file(&self.path);
        }
        for (stream, thread) in self.clients.drain(..) {
            if let Some(stream) = stream.upgrade() {
                let _ = stream.shutdown(Shutdown::Read);
                self.lingering.push(stream);
            }
            let _ = thread.join();
        }
        mem::take(&mut self.stop.waiting.lock())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.finish_calls();
        signal_hook::low_level::unregister(self.signal);
    }
}

fn answer_requests(
    mut stream: &UnixStream,
    serial: Serial,
    service: &Service,
    stop: &Stop,
) -> io::Result<()> {
    stream.write_all(&encode(&Greeting { version: VERSION }))?;
    let (mut reader, mut trace) = (BufReader::new(stream), None);
    loop {
        let mut line = Vec::new();
        reader.by_ref().take(MAX_REQUEST).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            return Ok(());
        }
        let answer = match serde_json::from_slice(&line) {
            Ok(Request::Shutdown) => {
                stop.waiting.lock().push(stream.try_clone()?);
                return (&stop.trigger).write_all(&[0]);
            }
            Ok(request) => service.answer(serial, &mut trace, request),
            Err(error) => Reply::Failed(format!("the disk daemon got a bad request: {error}")),
        };
        stream.write_all(&encode(&answer))?;
        if let Reply::Storage(Answer::Bytes { bytes, .. }) = answer {
            stream.write_all(&bytes)?;
        }
    }
}
