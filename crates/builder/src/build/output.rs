//! A command's output as lines of a log, without its secrets.

use std::collections::VecDeque;
use std::sync::Arc;

use aenv_types::build::LogKind;

/// Takes each line of a build's log.
pub type Log = Arc<dyn Fn(LogKind, String) + Send + Sync>;

const MOST_LINE_BYTES: usize = 4096;
const LAST_LINES: usize = 20;
const MASK: &[u8] = b"***";
/// Hiding shorter pieces, such as the braces of a JSON key, would only garble the log.
const LEAST_PIECE_BYTES: usize = 4;

pub(super) struct Output {
    log: Log,
    /// Each line of each secret, longest first.
    hidden: Vec<Vec<u8>>,
    /// For stdout and stderr: the bytes that may yet turn out to be a secret, and the open line.
    streams: [(Vec<u8>, Vec<u8>); 2],
    last: VecDeque<String>,
}

impl Output {
    pub fn new<'a>(log: Log, secrets: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut hidden = Vec::new();
        for secret in secrets.map(<[u8]>::trim_ascii).filter(|secret| !secret.is_empty()) {
            let lines = secret.split(|byte| b"\r\n".contains(byte)).map(<[u8]>::trim_ascii);
            let telling = lines.filter(|line| line.len() >= LEAST_PIECE_BYTES.min(secret.len()));
            hidden.extend(telling.map(<[u8]>::to_vec));
        }
        hidden.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self { log, hidden, streams: Default::default(), last: VecDeque::new() }
    }

    pub fn push(&mut self, stream: usize, bytes: &[u8]) {
        self.streams[stream].0.extend_from_slice(bytes);
        self.advance(stream, false);
    }

    /// Logs what is still buffered, and returns the last lines.
    pub fn finish(mut self) -> Vec<String> {
        for stream in 0..2 {
            self.advance(stream, true);
            self.end_line(stream);
        }
        self.last.into()
    }

    fn advance(&mut self, stream: usize, is_end: bool) {
        let undecided = std::mem::take(&mut self.streams[stream].0);
        let mut rest = &undecided[..];
        while let Some((&byte, after)) = rest.split_first() {
            let may_become =
                |secret: &Vec<u8>| secret.len() > rest.len() && secret.starts_with(rest);
            if !is_end && self.hidden.iter().any(may_become) {
                break;
            }
            let line = &mut self.streams[stream].1;
            if let Some(secret) = self.hidden.iter().find(|secret| rest.starts_with(secret)) {
                line.extend_from_slice(MASK);
                rest = &rest[secret.len()..];
                continue;
            }
            rest = after;
            let starts_character = byte & 0xc0 != 0x80;
            if b"\r\n".contains(&byte)
                || line.len() >= MOST_LINE_BYTES && starts_character
                || line.len() >= 2 * MOST_LINE_BYTES
            {
                self.end_line(stream);
            }
            self.streams[stream].1.extend((!b"\r\n".contains(&byte)).then_some(byte));
        }
        self.streams[stream].0 = rest.to_vec();
    }

    fn end_line(&mut self, stream: usize) {
        let line = std::mem::take(&mut self.streams[stream].1);
        if line.is_empty() {
            return;
        }
        let line = String::from_utf8_lossy(&line).into_owned();
        if self.last.len() == LAST_LINES {
            self.last.pop_front();
        }
        self.last.push_back(line.clone());
        (self.log)(LogKind::Output, line);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_wherever_the_output_is_cut() {
        let secrets = [&b"hunter2\n"[..], b"{\n  first-line\n  second-line\n}"];
        let padding = "x".repeat(MOST_LINE_BYTES - 3);
        let text = format!("a hunter2 b\r\n{{ second-line\n{padding}hunter2\nhunt");
        for size in [1, 2, 5, 100_000] {
            let mut output = Output::new(Arc::new(|_, _| {}), secrets.into_iter());
            text.as_bytes().chunks(size).for_each(|chunk| output.push(1, chunk));
            assert_eq!(output.finish(), ["a *** b", "{ ***", &format!("{padding}***"), "hunt"]);
        }
    }
}
