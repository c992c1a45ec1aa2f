//! Escapes the characters that clients such as curl leave bare in a request's target.
//!
//! Most servers accept `/?q="x"`, so the port proxy must. Our HTTP library refuses it before any code
//! of ours sees the request, so the bytes are changed on their way there.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use tokio::io::{AsyncRead, ReadBuf};

const BARE: &[u8] = b"\"<>`";
/// The start of a line says all that matters here.
const KEPT_BYTES: usize = 64;
/// After a line that starts in one of these ways, what follows may not be requests of HTTP/1.
const OTHER_FRAMINGS: [&str; 4] = ["pri ", "connect ", "upgrade:", "transfer-encoding:"];

#[derive(Debug)]
pub(crate) struct Escaping<R> {
    stream: R,
    place: Place,
    /// The line so far, in lower case.
    line: String,
    /// What has been read and has not yet found room with the reader.
    waiting: BytesMut,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    RequestLine,
    /// It has the length of the body that will follow.
    Headers(u64),
    Body(u64),
    /// Nothing more is changed on this connection.
    Unknown,
}

impl<R> Escaping<R> {
    pub fn new(stream: R) -> Self {
        Self { stream, place: Place::RequestLine, line: String::new(), waiting: BytesMut::new() }
    }

    /// Follows `bytes` up to the first that must be escaped, and returns its position.
    fn scan(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        while let Some(&byte) = bytes.get(at) {
            match self.place {
                Place::Unknown => return None,
                Place::Body(left) => {
                    let passed = usize::try_from(left).unwrap_or(usize::MAX).min(bytes.len() - at);
                    self.place = after_head(left - passed as u64);
                    at += passed;
                    continue;
                }
                Place::RequestLine if BARE.contains(&byte) => return Some(at),
                _ if byte == b'\n' => self.end_line(),
                _ if self.line.len() < KEPT_BYTES => {
                    self.line.push(byte.to_ascii_lowercase().into())
                }
                _ => {}
            }
            at += 1;
        }
        None
    }

    fn end_line(&mut self) {
        let line = self.line.trim_end_matches('\r');
        self.place = match (self.place, line.strip_prefix("content-length:")) {
            _ if OTHER_FRAMINGS.iter().any(|start| line.starts_with(start)) => Place::Unknown,
            (Place::RequestLine, _) if !line.is_empty() => Place::Headers(0),
            (Place::Headers(length), _) if line.is_empty() => after_head(length),
            (Place::Headers(_), Some(length)) => {
                let whole = length.trim().parse().ok().filter(|_| line.len() < KEPT_BYTES);
                whole.map_or(Place::Unknown, Place::Headers)
            }
            (place, _) => place,
        };
        self.line.clear();
    }
}

fn after_head(body_bytes: u64) -> Place {
    if body_bytes == 0 { Place::RequestLine } else { Place::Body(body_bytes) }
}

impl<R: AsyncRead + Unpin> AsyncRead for Escaping<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.waiting.is_empty() {
            let start = buffer.filled().len();
            ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
            let mut rest = &buffer.filled()[start..];
            while let Some(at) = self.scan(rest) {
                self.waiting.extend_from_slice(&rest[..at]);
                self.waiting.extend_from_slice(format!("%{:02X}", rest[at]).as_bytes());
                rest = &rest[at + 1..];
            }
            if self.waiting.is_empty() {
                return Poll::Ready(Ok(()));
            }
            self.waiting.extend_from_slice(rest);
            buffer.set_filled(start);
        }
        let count = self.waiting.len().min(buffer.remaining());
        buffer.put_slice(&self.waiting.split_to(count));
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn only_targets_are_changed_however_the_bytes_arrive() {
        let requests = |target: &str| {
            format!(
                "POST {target} HTTP/1.1\r\nETag: \"a\"\r\nContent-Length: 12\r\n\r\n\r\n\r\nGET <a>\n\r\n\
                 GET {target} HTTP/1.1\r\nUpgrade: websocket\r\n\r\nGET <a>\n"
            )
        };
        let sent = requests("/`?q=\"<b>\"");
        for size in 1..=sent.len() {
            let (mut stream, mut piece, mut all) =
                (Escaping::new(sent.as_bytes()), vec![0; size], Vec::new());
            while let count @ 1.. = stream.read(&mut piece).await.unwrap() {
                all.extend_from_slice(&piece[..count]);
            }
            assert_eq!(String::from_utf8(all).unwrap(), requests("/%60?q=%22%3Cb%3E%22"));
        }
    }
}
