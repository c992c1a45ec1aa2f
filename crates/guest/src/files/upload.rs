//! Serves POST `/files`, which writes the request's body, or each file of its form.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use flate2::read::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Incoming;
use serde::Serialize;
use tokio::sync::mpsc;

use super::metadata::{self, Metadata};
use super::multipart::{self, Form};
use super::{as_caller, entry, tree};
use crate::context::{Caller, Context};
use crate::links::{Act, Place};
use crate::wire::{self, Fault, Request, Response, Result};

const WRITE_SIZE: usize = 128 << 10;

#[derive(Serialize)]
struct Written {
    name: String,
    path: String,
    #[serde(rename = "type")]
    kind: &'static str,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

/// What a request's head says.
struct Upload {
    path: Option<String>,
    /// The form's boundary, which is absent if the body is the file itself.
    boundary: Option<String>,
    gzip: bool,
    metadata: Metadata,
}

pub async fn upload(context: Arc<Context>, request: Request) -> Result<Response> {
    let (upload, user) = (Upload::new(&request), wire::query(&request, "username"));
    let (sender, receiver) = mpsc::channel(2);
    let body = BodyReader { receiver, piece: Bytes::new(), ended: false };
    let store = as_caller(context, user, move |caller| upload?.store(caller, body));
    let ((), written) = tokio::join!(forward(request.into_body(), sender), store);
    Ok(wire::json(StatusCode::OK, &written?))
}

/// Reads to the end even after a failure, because a client that is cut off never sees the cause.
async fn forward(mut body: Incoming, sender: mpsc::Sender<Option<Bytes>>) {
    while let Some(frame) = body.frame().await {
        let Ok(frame) = frame else { return };
        let _ = sender.send(Some(frame.into_data().unwrap_or_default())).await;
    }
    let _ = sender.send(None).await;
}

/// The request's body, on the thread that writes it. `None` marks its proper end.
struct BodyReader {
    receiver: mpsc::Receiver<Option<Bytes>>,
    piece: Bytes,
    ended: bool,
}

impl Read for BodyReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() && !self.ended {
            match self.receiver.blocking_recv() {
                Some(Some(piece)) => self.piece = piece,
                Some(None) => self.ended = true,
                None => return Err(io::Error::other("the connection broke")),
            }
        }
        (&mut self.piece).reader().read(out)
    }
}

impl Upload {
    fn new(request: &Request) -> Result<Self> {
        let gzip = match wire::header(request, "content-encoding").unwrap_or("identity") {
            coding if coding.eq_ignore_ascii_case("identity") => false,
            coding if coding.eq_ignore_ascii_case("gzip") => true,
            other => return Err(Fault::invalid(format!("unsupported Content-Encoding: {other}"))),
        };
        let boundary = match &*wire::media_type(request).to_ascii_lowercase() {
            "application/octet-stream" => None,
            "multipart/form-data" => {
                let content_type = wire::header(request, "content-type").unwrap_or_default();
                let boundary = multipart::parameter(content_type, "boundary");
                Some(boundary.ok_or_else(|| Fault::invalid("the form names no boundary"))?)
            }
            other => {
                let hint = "send multipart/form-data or application/octet-stream";
                return Err(Fault::invalid(format!("unsupported content type '{other}': {hint}")));
            }
        };
        let metadata = metadata::from_headers(request.headers())?;
        Ok(Self { path: wire::query(request, "path"), boundary, gzip, metadata })
    }

    fn store(&self, caller: &Caller<'_>, body: BodyReader) -> Result<Vec<Written>> {
        let mut body: Box<dyn Read + Send> =
            if self.gzip { Box::new(MultiGzDecoder::new(body)) } else { Box::new(body) };
        let Some(boundary) = &self.boundary else {
            let unnamed = || Fault::invalid("an upload without a form needs the `path` parameter");
            let path = caller.resolve(self.path.as_ref().ok_or_else(unnamed)?)?;
            return Ok(vec![self.write(caller, &path, &mut body)?]);
        };
        let mut form = Form::new(&mut body, boundary);
        let (mut written, mut seen) = (Vec::new(), HashSet::new());
        while let Some(mut part) = form.next_part().map_err(unreadable)? {
            if part.name.as_deref() != Some("file") {
                continue;
            }
            let unnamed = || Fault::invalid("a part has no filename, and there is no `path`");
            let path = self.path.as_ref().or(part.filename.as_ref()).ok_or_else(unnamed)?;
            let path = caller.resolve(path)?;
            if !seen.insert(path.clone()) {
                let message = format!("the upload has several files for '{}'", path.display());
                return Err(Fault::invalid(message));
            }
            written.push(self.write(caller, &path, &mut part)?);
        }
        // Only at its end does gzip say whether the bytes were right.
        drop(form);
        io::copy(&mut body, &mut io::sink()).map_err(unreadable)?;
        if written.is_empty() {
            return Err(Fault::invalid("the form has no part named `file`"));
        }
        Ok(written)
    }

    /// Writes the file in place, so that links and open descriptors see the new content.
    fn write(&self, caller: &Caller<'_>, path: &Path, content: &mut dyn Read) -> Result<Written> {
        let failed = |error| Fault::io("write", path, &error);
        if let Ok(found) = fs::metadata(path) {
            tree::require_file(path, &found)?;
        }
        // Full pieces, so that a watcher sees one write for a small file. The first is read ahead,
        // so that a body that is no good from the start costs nobody their file.
        let mut piece = Vec::new();
        let mut read = |piece: &mut Vec<u8>| {
            piece.clear();
            content.take(WRITE_SIZE as u64).read_to_end(piece).map_err(unreadable)
        };
        read(&mut piece)?;
        caller.make_dirs(path.parent().unwrap_or(path))?;
        let mut file = caller.follow(path, Act::Write).and_then(create).map_err(failed)?;
        std::os::unix::fs::fchown(&file, Some(caller.user.uid), Some(caller.user.gid))
            .map_err(|error| Fault::io("set the owner of", path, &error))?;
        while !piece.is_empty() {
            file.write_all(&piece).map_err(failed)?;
            read(&mut piece)?;
        }
        metadata::replace(&file, &self.metadata)
            .map_err(|error| Fault::io("store the metadata of", path, &error))?;
        let (name, path) = (entry::name(path), path.to_string_lossy().into_owned());
        Ok(Written { name, path, kind: "file", metadata: self.metadata.clone() })
    }
}

fn create(place: Place) -> io::Result<File> {
    // It may have become a FIFO since it was looked at.
    let mut options = File::options();
    options.write(true).truncate(true).custom_flags(libc::O_NONBLOCK);
    if let Ok(found) = place.found() {
        return options.open(found);
    }
    options.create(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(place.name())
}

fn unreadable(error: io::Error) -> Fault {
    Fault::invalid(format!("cannot read the upload: {error}"))
}
