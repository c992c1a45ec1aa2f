//! Serves GET `/files`, which sends a file or a range of it.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use flate2::Compression;
use flate2::read::GzEncoder;
use hyper::StatusCode;
use hyper::header::{self, HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{as_caller, entry, tree};
use crate::context::{Caller, Context};
use crate::links::Act;
use crate::wire::{self, Body, Fault, Request, Response, Result};

const PIECE: usize = 128 << 10;
/// Below this, setting up the compressor takes longer than sending the file.
const WORTH_COMPRESSING: u64 = 16 << 10;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

type Content = Box<dyn Read + Send>;

/// A response with its first piece read and the rest unread, so a small file changes threads once.
type Opened = hyper::Response<(Vec<u8>, Content)>;

pub async fn download(context: Arc<Context>, request: Request) -> Result<Response> {
    let path = wire::query(&request, "path").unwrap_or_default();
    let accepted = wire::header(&request, "accept-encoding").unwrap_or_default().to_owned();
    // No validator is ever sent, so an `If-Range` cannot match, and that asks for the whole file.
    let range =
        wire::header(&request, "range").filter(|_| wire::header(&request, "if-range").is_none());
    let range = range.map(str::to_owned);
    let opened = as_caller(context, wire::query(&request, "username"), move |caller| {
        open(caller, &caller.resolve(&path)?, range.as_deref(), &accepted)
    });
    Ok(opened.await?.map(|(first, rest)| body(first, rest)))
}

fn open(caller: &Caller<'_>, path: &Path, range: Option<&str>, accepted: &str) -> Result<Opened> {
    let failed = |error| Fault::io("read", path, &error);
    let place = caller.follow(path, Act::Read).map_err(failed)?;
    let held = place.found().map_err(failed)?;
    let found = fs::metadata(&held).map_err(failed)?;
    tree::require_file(path, &found)?;
    let (mut file, size) = (File::open(held).map_err(failed)?, found.len());
    let mut headers = common_headers(path);
    let (mut status, mut length) = (StatusCode::OK, None);
    let mut rest: Content = match range.and_then(|range| parse_range(range, size)) {
        Some(range) if range.is_empty() => {
            status = StatusCode::RANGE_NOT_SATISFIABLE;
            headers.insert(header::CONTENT_RANGE, text(format!("bytes */{size}")));
            Box::new(io::empty())
        }
        Some(Range { start, end }) => {
            (status, length) = (StatusCode::PARTIAL_CONTENT, Some(end - start));
            headers
                .insert(header::CONTENT_RANGE, text(format!("bytes {start}-{}/{size}", end - 1)));
            file.seek(SeekFrom::Start(start)).map_err(failed)?;
            Box::new(file.take(end - start))
        }
        None if wants_gzip(accepted, size) => {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
            Box::new(GzEncoder::new(file, Compression::fast()))
        }
        // Files under /proc have content and a size of zero.
        None if size == 0 => Box::new(file),
        None => {
            length = Some(size);
            Box::new(file.take(size))
        }
    };
    let first = read_piece(&mut rest).map_err(failed)?;
    if let Some(length) = length.filter(|_| first.len() == PIECE) {
        headers.insert(header::CONTENT_LENGTH, length.into());
    }
    let mut opened = Opened::new((first, rest));
    (*opened.status_mut(), *opened.headers_mut()) = (status, headers);
    Ok(opened)
}

fn common_headers(path: &Path) -> HeaderMap {
    let name = entry::name(path);
    let disposition = format!("inline; filename*=utf-8''{}", utf8_percent_encode(&name, ESCAPED));
    HeaderMap::from_iter([
        (header::CONTENT_TYPE, HeaderValue::from_static("application/octet-stream")),
        (header::CONTENT_DISPOSITION, text(disposition)),
        (header::ACCEPT_RANGES, HeaderValue::from_static("bytes")),
        (header::VARY, HeaderValue::from_static("Accept-Encoding")),
    ])
}

fn text(value: String) -> HeaderValue {
    value.try_into().expect("it is printable ASCII")
}

fn read_piece(content: &mut Content) -> io::Result<Vec<u8>> {
    let mut piece = Vec::with_capacity(PIECE);
    content.take(PIECE as u64).read_to_end(&mut piece)?;
    Ok(piece)
}

/// Holds a thread only while it reads, however slow the client is.
fn body(first: Vec<u8>, rest: Content) -> Body {
    if first.len() < PIECE {
        return Body::whole(first);
    }
    let pieces = futures_util::stream::try_unfold((Some(first), rest), |(first, mut rest)| async {
        let (piece, rest) = match first {
            Some(first) => (first, rest),
            None => {
                let read = move || read_piece(&mut rest).map(|piece| (piece, rest));
                tokio::task::spawn_blocking(read).await??
            }
        };
        Ok((!piece.is_empty()).then(|| (piece.into(), (None, rest))))
    });
    Body::Stream(Box::pin(pieces))
}

/// A client that names gzip alone has asked for it. Most name it among others out of habit.
fn wants_gzip(accepted: &str, size: u64) -> bool {
    let allows = |item: &str| {
        let (coding, weight) = item.split_once(';').unwrap_or((item, ""));
        let refused = weight.trim().strip_prefix("q=").is_some_and(|q| q.parse() == Ok(0.0));
        coding.trim().eq_ignore_ascii_case("gzip") && !refused
    };
    accepted.split(',').any(allows) && (size >= WORTH_COMPRESSING || !accepted.contains(','))
}

/// An empty range cannot be satisfied. Anything but one range of bytes gets the whole file, as
/// HTTP allows.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    let after = |last: &str| last.parse().ok().map(|last: u64| last.saturating_add(1));
    match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", last) => Some(size.saturating_sub(last.parse().ok()?)..size),
        (start, "") => Some(start.parse().ok()?..size),
        (start, end) => Some(start.parse().ok()?..size.min(after(end)?)),
    }
}
