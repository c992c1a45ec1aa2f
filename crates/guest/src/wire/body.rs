//! Bodies of requests and responses.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::Stream;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming, SizeHint};

use super::{Fault, Result};

/// The most that one message may hold. Files are streamed, and have no limit.
pub const MESSAGE_LIMIT: usize = 16 << 20;

pub enum Body {
    Whole(Option<Bytes>),
    /// Polled only while the connection has room, so a slow reader slows its source.
    Stream(Pin<Box<dyn Stream<Item = io::Result<Bytes>>>>),
}

impl Body {
    pub fn whole(bytes: Vec<u8>) -> Self {
        Self::Whole(Some(bytes.into()))
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.get_mut() {
            Self::Whole(bytes) => Poll::Ready(bytes.take().map(Ok)),
            Self::Stream(stream) => stream.as_mut().poll_next(context),
        }
        .map_ok(Frame::data)
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(None))
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.as_ref().map_or(0, Bytes::len) as u64),
            Self::Stream(_) => SizeHint::default(),
        }
    }
}

/// The next piece of a body, or `None` at its end.
pub async fn read_more(body: &mut Incoming) -> Result<Option<Bytes>> {
    let frame = body.frame().await.transpose();
    let frame = frame.map_err(|e| Fault::invalid(format!("cannot read the request: {e}")))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

pub async fn read_all(body: &mut Incoming) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    while let Some(piece) = read_more(body).await? {
        buffer.extend_from_slice(&piece);
        if buffer.len() > MESSAGE_LIMIT {
            // The host hears a refusal only once it has sent everything.
            while read_more(body).await?.is_some() {}
            return Err(too_large());
        }
    }
    Ok(buffer)
}

pub fn too_large() -> Fault {
    let message = format!(
        "the message is larger than {} MiB; send input in pieces of 8 MiB, or upload it as a file",
        MESSAGE_LIMIT >> 20
    );
    Fault::invalid(message)
}
