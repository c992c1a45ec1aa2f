//! A request's body that streams, and can still be sent again while little of it has gone.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use hyper::body::Frame;
use parking_lot::Mutex;

use crate::limits::MOST_JSON_BYTES as MOST_KEPT;

struct Recording {
    source: Body,
    has_ended: bool,
    /// All that has been read, unless that is too much.
    kept: Option<Vec<Bytes>>,
    bytes: usize,
    /// The number of the one playback that may read.
    take: u32,
}

pub(super) struct Replay {
    recording: Arc<Mutex<Recording>>,
    length: Option<u64>,
}

/// The body from its start.
pub(super) struct Playback {
    recording: Arc<Mutex<Recording>>,
    number: u32,
    position: usize,
}

impl Replay {
    pub fn new(source: Body, length: Option<u64>) -> Self {
        let has_ended = source.is_end_stream();
        let recording = Recording { source, has_ended, kept: Some(Vec::new()), bytes: 0, take: 0 };
        Self { recording: Arc::new(Mutex::new(recording)), length }
    }

    /// False if its declared length is more than is kept.
    pub fn will_fit(&self) -> bool {
        self.length.is_none_or(|length| length <= MOST_KEPT as u64)
    }

    pub fn is_whole(&self) -> bool {
        self.recording.lock().kept.is_some()
    }

    /// Earlier playbacks fail from now on, and so does this one if the start has been forgotten.
    pub fn take(&self) -> Playback {
        let mut recording = self.recording.lock();
        recording.take += 1;
        let number = if recording.kept.is_some() { recording.take } else { 0 };
        Playback { recording: Arc::clone(&self.recording), number, position: 0 }
    }
}

impl HttpBody for Playback {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { recording, number, position } = self.get_mut();
        let recording = &mut *recording.lock();
        if recording.take != *number {
            return Poll::Ready(Some(Err(axum::Error::new("the body was sent elsewhere"))));
        }
        if let Some(chunk) = recording.kept.as_ref().and_then(|kept| kept.get(*position)) {
            *position += 1;
            return Poll::Ready(Some(Ok(Frame::data(chunk.clone()))));
        }
        if recording.has_ended {
            return Poll::Ready(None);
        }
        let frame = ready!(Pin::new(&mut recording.source).poll_frame(cx));
        match frame.as_ref().map(|frame| frame.as_ref().ok().and_then(Frame::data_ref)) {
            None => recording.has_ended = true,
            Some(Some(chunk)) if recording.bytes + chunk.len() <= MOST_KEPT => {
                (recording.bytes, *position) = (recording.bytes + chunk.len(), *position + 1);
                recording.kept.iter_mut().for_each(|kept| kept.push(chunk.clone()));
            }
            Some(_) => recording.kept = None,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let recording = self.recording.lock();
        recording.has_ended
            && recording.kept.as_ref().is_some_and(|kept| self.position == kept.len())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};
    use http_body_util::BodyExt;

    use super::*;

    fn replay(chunks: Vec<Vec<u8>>) -> Replay {
        Replay::new(
            Body::from_stream(stream::iter(chunks.into_iter().map(Ok::<_, axum::Error>))),
            None,
        )
    }

    fn rest(take: Playback) -> Option<Bytes> {
        take.collect().now_or_never().unwrap().ok().map(|all| all.to_bytes())
    }

    #[test]
    fn a_body_that_was_partly_sent_is_sent_whole_again() {
        let replay = replay(vec![b"one".into(), b"two".into(), b"three".into()]);
        let mut first = replay.take();
        first.frame().now_or_never().unwrap().unwrap().unwrap();
        assert_eq!(rest(replay.take()).unwrap(), "onetwothree");
        assert_eq!(rest(first), None);
        assert_eq!(rest(replay.take()).unwrap(), "onetwothree");
    }

    #[test]
    fn a_long_body_is_sent_once_and_never_from_its_middle() {
        let replay = replay(vec![vec![1; MOST_KEPT], vec![2], vec![3]]);
        assert_eq!(rest(replay.take()).unwrap().len(), MOST_KEPT + 2);
        assert!(!replay.is_whole());
        assert_eq!(rest(replay.take()), None);
    }
}
