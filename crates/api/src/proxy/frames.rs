//! A Connect stream from a guest, passed on in whole frames so that the proxy can end it properly,
//! with the cause, when the guest goes away in the middle.

use std::convert::Infallible;
use std::fmt::Display;
use std::pin::Pin;

use aenv_control::End;
use aenv_types::Blame;
use aenv_types::connect::{self, END, TooLong};
use axum::http::{HeaderMap, header};
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use serde_json::json;

use super::failure::not_running;

/// The agent sends far less in a frame. A guest that has replaced it could claim any length.
const MOST_FRAME_BYTES: usize = 4 << 20;

#[derive(Default)]
struct Framer {
    partial: BytesMut,
    /// The guest has sent its own last frame.
    finished: bool,
}

impl Framer {
    /// The whole frames that `chunk` completes.
    fn push(&mut self, chunk: &[u8]) -> Result<Bytes, TooLong> {
        self.partial.extend_from_slice(chunk);
        let mut rest = &self.partial[..];
        while !self.finished
            && let Some((flags, _)) = connect::take(&mut rest, MOST_FRAME_BYTES)?
        {
            self.finished = flags & END != 0;
        }
        Ok(self.partial.split_to(self.partial.len() - rest.len()).freeze())
    }
}

fn last_frame(code: &str, message: &str) -> Bytes {
    let text = json!({"error": {"code": code, "message": message}}).to_string();
    connect::frame(END, text.as_bytes()).into()
}

pub(crate) fn is_stream(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind == connect::CONTENT_TYPE)
}

pub(super) fn agent_failed(problem: &str) -> Bytes {
    last_frame("aborted", &format!("the guest's agent failed: {problem}"))
}

pub(crate) fn node_failed(problem: &str) -> Bytes {
    last_frame(
        "internal",
        &format!("a fault of the platform broke the stream at its node: {problem}"),
    )
}

fn frame_for(end: &End) -> Bytes {
    match end {
        // Another code is another type of exception, so a trainer can tell this from the rest.
        _ if end.blame() == Blame::Platform => last_frame("internal", &end.to_string()),
        _ => last_frame("unavailable", &not_running(end)),
    }
}

struct State<S, F> {
    chunks: S,
    ended: Pin<Box<F>>,
    framer: Framer,
}

/// `broken` gives the last frame of a stream that fails before `ended` has resolved.
pub(crate) fn until_end<E: Display>(
    chunks: impl Stream<Item = Result<Bytes, E>> + Unpin,
    ended: impl Future<Output = End>,
    broken: fn(&str) -> Bytes,
) -> impl Stream<Item = Result<Bytes, Infallible>> {
    let state = State { chunks, ended: Box::pin(ended), framer: Framer::default() };
    let frames = stream::unfold(Some(state), move |state| async move {
        let mut state = state?;
        loop {
            let chunk = tokio::select! {
                biased;
                chunk = state.chunks.next() => chunk.map(|chunk| chunk.map_err(|error| error.to_string())),
                end = &mut state.ended => return (!state.framer.finished).then(|| (frame_for(&end), None)),
            };
            // Reading on to the body's end, after the last frame, is what frees the connection.
            if state.framer.finished {
                return None;
            }
            let problem = match chunk {
                Some(Ok(chunk)) => match state.framer.push(&chunk) {
                    Ok(whole) if whole.is_empty() => continue,
                    Ok(whole) => return Some((whole, Some(state))),
                    Err(error) => error.to_string(),
                },
                Some(Err(error)) => error,
                None => "it ended the stream early".to_owned(),
            };
            return Some((broken(&problem), None));
        }
    });
    frames.map(Ok)
}

#[cfg(test)]
mod tests {
    use aenv_types::connect::frame;
    use proptest::prelude::*;

    use super::*;

    fn passed_on(chunks: Vec<Vec<u8>>) -> Vec<u8> {
        let chunks = stream::iter(chunks).map(|chunk| Ok::<_, Infallible>(Bytes::from(chunk)));
        let frames =
            until_end(chunks.chain(stream::pending()), async { End::Killed }, agent_failed);
        let collected = frames.map(|frame| frame.unwrap().to_vec()).concat();
        futures_util::FutureExt::now_or_never(collected).unwrap()
    }

    #[test]
    fn a_frame_of_a_hostile_length_ends_the_stream() {
        let output = passed_on(vec![vec![0, 0xff, 0xff, 0xff, 0xff]]);
        assert!(String::from_utf8_lossy(&output).contains("too long"));
    }

    #[test]
    fn a_stream_that_has_ended_gets_no_second_end() {
        assert_eq!(passed_on(vec![frame(END, b"{}")]), frame(END, b"{}"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_stream_cut_anywhere_ends_after_its_last_whole_frame(
            payloads in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 1..6),
            cut in any::<prop::sample::Index>(),
            chunk_size in 1..30_usize,
        ) {
            let frames: Vec<_> = payloads.iter().map(|payload| frame(0, payload)).collect();
            let all = frames.concat();
            let sent = &all[..cut.index(all.len() + 1)];
            let mut expected = Vec::new();
            for frame in &frames {
                if expected.len() + frame.len() > sent.len() {
                    break;
                }
                expected.extend(frame);
            }
            expected.extend(frame_for(&End::Killed));
            prop_assert_eq!(passed_on(sent.chunks(chunk_size).map(<[u8]>::to_vec).collect()), expected);
        }
    }
}
