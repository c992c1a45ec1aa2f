//! The Connect protocol, with JSON messages and no compression.

use std::pin::Pin;
use std::time::Duration;

use aenv_types::connect::{CONTENT_TYPE, Decoder, END, append};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use hyper::StatusCode;
use hyper::body::Incoming;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::{Instant, Sleep, sleep_until};

use super::body::{MESSAGE_LIMIT, read_more, too_large};
use super::{Body, Code, Fault, Request, Response, Result, header, read_all, to_json};

const UNARY: &str = "application/json";
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

/// The reply of a method that has nothing to say.
#[derive(Serialize)]
pub struct Empty {}

/// A request to a method, with what its headers ask for.
pub struct Call {
    pub user: Option<String>,
    pub pace: Pace,
    body: Incoming,
    unread: Decoder,
}

#[derive(Clone, Copy)]
pub struct Pace {
    pub deadline: Option<Instant>,
    keepalive: Duration,
}

impl Call {
    fn new(request: Request) -> Result<Self> {
        for name in ["content-encoding", "connect-content-encoding"] {
            if let Some(coding) = header(&request, name).filter(|coding| *coding != "identity") {
                let message = format!("messages compressed with {coding} are not supported");
                return Err(Fault::new(Code::Unimplemented, message));
            }
        }
        let timeout = positive(&request, "connect-timeout-ms")?.map(Duration::from_millis);
        let keepalive = positive(&request, "keepalive-ping-interval")?.map(Duration::from_secs);
        let pace = Pace {
            deadline: timeout.map(|timeout| Instant::now() + timeout),
            keepalive: keepalive.unwrap_or(DEFAULT_KEEPALIVE),
        };
        let user = user(&request)?;
        Ok(Self { user, pace, body: request.into_body(), unread: Decoder::default() })
    }

    /// The message of a unary call.
    pub async fn message<T: DeserializeOwned>(&mut self) -> Result<T> {
        let bytes = read_all(&mut self.body).await?;
        parse(if bytes.is_empty() { b"{}" } else { &bytes })
    }

    /// The message of a call whose reply is a stream.
    pub async fn only_message<T: DeserializeOwned>(&mut self) -> Result<T> {
        let message = self.next_message().await?;
        // Reading on to the end also lets hyper notice when the client leaves.
        match (message, self.next_message::<IgnoredAny>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(Fault::invalid("this method takes exactly one message")),
        }
    }

    pub async fn next_message<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            match self.unread.pop(MESSAGE_LIMIT).map_err(|_| too_large())? {
                Some((0, message)) => return parse(message).map(Some),
                Some((flags, _)) => {
                    return Err(Fault::invalid(format!("a message has the flags {flags:#x}")));
                }
                None => {}
            }
            let Some(piece) = read_more(&mut self.body).await? else {
                let cut = Fault::invalid("the request ends inside a message");
                return if self.unread.is_empty() { Ok(None) } else { Err(cut) };
            };
            self.unread.push(&piece);
        }
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|e| Fault::invalid(format!("invalid message: {e}")))
}

/// Reads a header's number, where 0 means none. Connect allows ten digits, so no clock overflows.
fn positive(request: &Request, name: &str) -> Result<Option<u64>> {
    let Some(text) = header(request, name) else { return Ok(None) };
    match text.parse() {
        Ok(0) => Ok(None),
        Ok(number @ ..10_000_000_000) => Ok(Some(number)),
        _ => Err(Fault::invalid(format!("{name} is not a number of up to 10 digits: '{text}'"))),
    }
}

fn user(request: &Request) -> Result<Option<String>> {
    let basic = header(request, "authorization").and_then(|value| value.strip_prefix("Basic "));
    let Some(encoded) = basic else { return Ok(None) };
    let text = decode_base64(encoded).and_then(|bytes| String::from_utf8(bytes).ok());
    let text =
        text.ok_or_else(|| Fault::new(Code::Unauthenticated, "the user is not in base64"))?;
    // The last colon starts the password, so that `uid:gid` can be a user.
    Ok(Some(text.rsplit_once(':').map_or(&*text, |(user, _)| user).to_owned()))
}

/// Protobuf's JSON allows both alphabets, with padding or without.
pub fn decode_base64(text: &str) -> Option<Vec<u8>> {
    let text = text.trim_end_matches('=');
    let url_safe = |_| STANDARD_NO_PAD.decode(text.replace('-', "+").replace('_', "/"));
    STANDARD_NO_PAD.decode(text).or_else(url_safe).ok()
}

fn refuse_codec(request: &Request, wanted: &str) -> Option<Response> {
    let given = super::media_type(request);
    (!given.eq_ignore_ascii_case(wanted)).then(|| {
        let message = format!("the content type '{given}' is not supported: send {wanted}");
        super::json(StatusCode::UNSUPPORTED_MEDIA_TYPE, &Fault::new(Code::Unimplemented, message))
    })
}

pub async fn unary<T: Serialize>(
    request: Request,
    method: impl AsyncFnOnce(Call) -> Result<T>,
) -> Response {
    if let Some(refusal) = refuse_codec(&request, UNARY) {
        return refusal;
    }
    let outcome = async {
        let call = Call::new(request)?;
        within(call.pace.deadline, method(call)).await
    };
    match outcome.await {
        Ok(reply) => super::json(StatusCode::OK, &reply),
        Err(fault) => super::json(fault.status(), &fault),
    }
}

pub async fn streaming(
    request: Request,
    method: impl AsyncFnOnce(Call) -> Result<Body>,
) -> Response {
    if let Some(refusal) = refuse_codec(&request, CONTENT_TYPE) {
        return refusal;
    }
    let body = async { method(Call::new(request)?).await }.await.unwrap_or_else(|fault| {
        let mut frames = Frames::default();
        frames.end(Some(&fault));
        Body::whole(frames.bytes)
    });
    super::typed(CONTENT_TYPE, body)
}

pub async fn within<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let Some(deadline) = deadline else { return work.await };
    tokio::time::timeout_at(deadline, work).await.unwrap_or_else(|_| Err(too_late()))
}

fn too_late() -> Fault {
    Fault::new(Code::DeadlineExceeded, "the deadline has passed")
}

pub fn unknown_method(request: &Request) -> Response {
    let message = format!("there is no method {}", request.uri().path());
    super::json(StatusCode::NOT_FOUND, &Fault::new(Code::Unimplemented, message))
}

/// Messages on their way out, which leave in one write.
#[derive(Default)]
pub struct Frames {
    bytes: Vec<u8>,
    ended: bool,
}

impl Frames {
    /// Adds the message whose JSON is these parts, joined.
    pub fn push(&mut self, parts: &[&[u8]]) {
        append(&mut self.bytes, 0, parts);
    }

    pub fn end(&mut self, fault: Option<&Fault>) {
        match fault {
            None => append(&mut self.bytes, END, &[b"{}"]),
            Some(fault) => append(&mut self.bytes, END, &[br#"{"error":"#, &to_json(fault), b"}"]),
        }
        self.ended = true;
    }

    pub fn into_body(self) -> Body {
        Body::whole(self.bytes)
    }
}

/// Where a stream's messages come from.
pub trait Source: 'static {
    const KEEPALIVE: &'static str;

    /// Waits for messages and adds them. Dropping the future must lose none.
    async fn fill(&mut self, frames: &mut Frames);
}

/// Sends `first`, and then what the source gives until it ends or the deadline passes.
pub fn stream<S: Source>(first: Frames, source: S, pace: Pace) -> Body {
    let timer = Box::pin(sleep_until(pace.next_alarm()));
    let state = Some((first, source, timer));
    Body::Stream(Box::pin(futures_util::stream::unfold(state, move |state| async move {
        let (mut frames, mut source, mut timer) = state?;
        if frames.bytes.is_empty() {
            timer.as_mut().reset(pace.next_alarm());
            pace.next(&mut source, &mut frames, timer.as_mut()).await;
        }
        let state = (!frames.ended).then(|| (Frames::default(), source, timer));
        Some((Ok(frames.bytes.into()), state))
    })))
}

impl Pace {
    fn next_alarm(self) -> Instant {
        let keepalive = Instant::now() + self.keepalive;
        self.deadline.map_or(keepalive, |deadline| deadline.min(keepalive))
    }

    async fn next<S: Source>(self, source: &mut S, frames: &mut Frames, timer: Pin<&mut Sleep>) {
        tokio::select! {
            // A command that its deadline killed must show as late, not as killed.
            biased;
            () = timer => if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                frames.end(Some(&too_late()));
            } else {
                frames.push(&[S::KEEPALIVE.as_bytes()]);
            },
            () = source.fill(frames) => {}
        }
    }
}
