//! The streams of the Connect protocol, and the events that one about a process carries.
//!
//! A stream is a series of frames. Each has a byte of flags, a length, and that much JSON.

use serde::{Deserialize, Serialize};

pub const CONTENT_TYPE: &str = "application/connect+json";
/// The flag of a stream's last frame, which may hold an error.
pub const END: u8 = 2;
/// The tag of a template's start command.
pub const START_TAG: &str = "start";
/// The tag of a container's main process.
pub const MAIN_TAG: &str = "aenv.main";
const HEADER_BYTES: usize = 5;

#[derive(Debug, thiserror::Error)]
#[error("it sent a frame that is too long")]
pub struct TooLong;

/// Appends the frame whose message is `parts`, joined.
pub fn append(stream: &mut Vec<u8>, flags: u8, parts: &[&[u8]]) {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    stream.reserve(HEADER_BYTES + length);
    stream.push(flags);
    // Every reader refuses a frame long before its length stops fitting.
    stream.extend(u32::try_from(length).unwrap_or(u32::MAX).to_be_bytes());
    parts.iter().for_each(|part| stream.extend_from_slice(part));
}

pub fn frame(flags: u8, message: &[u8]) -> Vec<u8> {
    let mut stream = Vec::new();
    append(&mut stream, flags, &[message]);
    stream
}

/// Takes the flags and the message of the first frame off `stream`, if that frame is whole.
/// A message of more than `most` bytes is refused as soon as its length is known.
pub fn take<'a>(stream: &mut &'a [u8], most: usize) -> Result<Option<(u8, &'a [u8])>, TooLong> {
    let Some((&[flags, a, b, c, d], rest)) = stream.split_first_chunk() else { return Ok(None) };
    let length = Some(u32::from_be_bytes([a, b, c, d]) as usize).filter(|it| *it <= most);
    let Some((message, rest)) = rest.split_at_checked(length.ok_or(TooLong)?) else {
        return Ok(None);
    };
    *stream = rest;
    Ok(Some((flags, message)))
}

/// Holds the bytes of a stream until they make whole frames.
#[derive(Debug, Default)]
pub struct Decoder {
    bytes: Vec<u8>,
    taken: usize,
}

impl Decoder {
    pub fn push(&mut self, chunk: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.extend_from_slice(chunk);
    }

    /// As [`take`], from what has been pushed.
    pub fn pop(&mut self, most: usize) -> Result<Option<(u8, &[u8])>, TooLong> {
        let mut unread = &self.bytes[self.taken..];
        let frame = take(&mut unread, most)?;
        self.taken = self.bytes.len() - unread.len();
        Ok(frame)
    }

    pub fn is_empty(&self) -> bool {
        self.taken == self.bytes.len()
    }
}

/// aenv's addition to `Start`, under the name `container`. The process gets Docker's variables, its
/// events are numbered, and its latest output can be read again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Contained {
    /// Every other process ends with the main one, which continues the output of the one before it.
    pub is_main: bool,
    pub limits: Vec<Limit>,
}

/// The arguments of `setrlimit`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limit {
    pub resource: u32,
    pub soft: u64,
    pub hard: u64,
}

/// aenv's addition to `Connect`, under the name `reading`. The events are then numbered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reading {
    /// The output from this chunk on, or from the nearest one that the agent has.
    From(usize),
    /// No output.
    EndOnly,
}

/// The message of a frame about a process. One with no field is a keepalive, or a plain end.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Message {
    pub event: Event,
    /// Only the last frame has one.
    pub error: Option<Failure>,
}

#[derive(Debug, Default, Deserialize)]
pub struct Event {
    pub start: Option<Start>,
    pub data: Option<Data>,
    pub end: Option<End>,
    /// Only a numbered event has this.
    pub at: Option<Position>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The number of this chunk of output. A start and an end have the number of chunks so far.
    pub chunk: usize,
    /// When the chunk was written, or when the start or the end was.
    pub time: crate::Time,
}

#[derive(Debug, Deserialize)]
pub struct Start {
    pub pid: u32,
}

/// Output, in base64.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Data {
    Stdout(String),
    Stderr(String),
    Pty(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct End {
    /// -1 if a signal ended it.
    #[serde(rename = "exitCode")]
    pub code: i32,
    /// Such as `exit status 1` or `signal: killed`.
    pub status: String,
    /// Absent if it succeeded.
    pub error: Option<String>,
}

/// The names that Go gives to signals, and that envd therefore has in a process's status.
const SIGNALS: [(i32, &str); 11] = [
    (1, "hangup"),
    (2, "interrupt"),
    (3, "quit"),
    (4, "illegal instruction"),
    (6, "aborted"),
    (7, "bus error"),
    (8, "floating point exception"),
    (9, "killed"),
    (11, "segmentation fault"),
    (13, "broken pipe"),
    (15, "terminated"),
];

/// The status of a process that this signal of Linux has ended.
pub fn signal_status(signal: i32) -> String {
    match SIGNALS.iter().find(|known| known.0 == signal) {
        Some((_, name)) => format!("signal: {name}"),
        None => format!("signal: signal {signal}"),
    }
}

impl End {
    /// The exit code as a shell has it, where a signal gives 128 and its number.
    pub fn shell_code(&self) -> Option<u8> {
        let by_signal = || (1..=64).find(|signal| signal_status(*signal) == self.status);
        u8::try_from(self.code).ok().or_else(|| u8::try_from(128 + by_signal()?).ok())
    }

    pub fn is_out_of_memory(&self) -> bool {
        self.error.as_deref().is_some_and(|error| error.starts_with("out of memory"))
    }
}

#[derive(Debug, Deserialize)]
pub struct Failure {
    /// A name such as `not_found`, or the status of a reply that is not a stream.
    #[serde(default)]
    pub code: serde_json::Value,
    pub message: String,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_frame_of_a_hostile_length_is_refused_before_it_is_read() {
        let mut decoder = Decoder::default();
        decoder.push(&[0, 0xff, 0xff, 0xff, 0xff]);
        assert!(decoder.pop(1 << 20).is_err());
    }

    #[test]
    fn a_death_by_signal_has_a_shells_code() {
        let code = |status: &str| End { code: -1, status: status.into(), error: None }.shell_code();
        let statuses = ["signal: killed", "signal: signal 10", "signal: signal 999", "?"];
        assert_eq!(statuses.map(code), [Some(137), Some(138), None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_survive_any_chunking(
            messages in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 0..6),
            chunk_size in 1..30_usize,
        ) {
            let stream: Vec<u8> = messages.iter().flat_map(|message| frame(0, message)).collect();
            let (mut decoder, mut seen) = (Decoder::default(), Vec::new());
            for chunk in stream.chunks(chunk_size) {
                decoder.push(chunk);
                seen.extend(std::iter::from_fn(|| decoder.pop(20).unwrap().map(|(_, message)| message.to_vec())));
            }
            prop_assert_eq!(seen, messages);
        }
    }
}
