//! HTTP bodies for code that blocks.

use std::io::{self, BufRead, BufWriter, Read, Write};

use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::wire::Body;

const CHUNK_BYTES: usize = 256 << 10;

pub struct BodyReader {
    body: Incoming,
    unread: Bytes,
    runtime: Handle,
}

impl BodyReader {
    pub fn new(body: Incoming) -> Self {
        Self { body, unread: Bytes::new(), runtime: Handle::current() }
    }
}

impl BufRead for BodyReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty()
            && let Some(frame) = self.runtime.block_on(self.body.frame())
        {
            self.unread = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
        }
        Ok(&self.unread)
    }

    fn consume(&mut self, count: usize) {
        self.unread.advance(count);
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

struct Sender(mpsc::Sender<io::Result<Bytes>>);

impl Write for Sender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A body that breaks off if `write` fails.
pub fn written_by(
    write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()> + Send + 'static,
) -> Body {
    let (sender, mut chunks) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, Sender(sender.clone()));
        if let Err(error) = write(&mut out).and_then(|()| out.flush()) {
            let _ = sender.blocking_send(Err(error));
        }
    });
    Body::Stream(Box::pin(futures_util::stream::poll_fn(move |context| chunks.poll_recv(context))))
}
