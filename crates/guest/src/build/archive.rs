//! The route behind `docker cp`, which [`aenv_types::archive::PATH`] describes.

use std::fs::{self, Metadata};
use std::io::{self, BufRead};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_types::archive::{STAT_HEADER, Stat};
use aenv_types::build::guest::Placement;
use base64::prelude::*;
use flate2::bufread::MultiGzDecoder;
use hyper::{Method, StatusCode};

use super::At;
use super::pack::Sources;
use super::place::{follow_links, place};
use super::streams::{BodyReader, written_by};
use crate::context::Context;
use crate::wire::{self, Fault, Request, Response, Result};

fn asked_path(request: &Request) -> Result<String> {
    let path = wire::query(request, "path").filter(|path| !path.is_empty());
    let path = path.ok_or_else(|| Fault::invalid("`path` is missing"))?;
    Ok(format!("/{}", path.trim_start_matches('/')))
}

pub async fn read(request: Request) -> Result<Response> {
    let asked = asked_path(&request)?;
    let (path, stat) = wire::blocking(move || find(&asked)).await?;
    let mut response = match request.method() == Method::HEAD {
        true => wire::empty(StatusCode::OK),
        false => {
            let sources = Sources::Named(stat.name.clone().into(), path);
            wire::typed("application/x-tar", written_by(|out| sources.write(out)))
        }
    };
    let stat = BASE64_STANDARD.encode(wire::to_json(&stat)).try_into();
    response.headers_mut().insert(STAT_HEADER, stat.expect("base64 fits in a header"));
    Ok(response)
}

/// A link is followed only if `/` or `/.` comes after it. The second also leaves the name out.
fn find(asked: &str) -> Result<(PathBuf, Stat)> {
    let found = fs::symlink_metadata(asked).at("read", asked)?;
    let real = follow_links(asked.as_ref()).at("read", asked)?;
    let name = match Path::new(asked).file_name() {
        _ if asked.ends_with("/.") => ".".into(),
        Some(name) => name.to_string_lossy().into_owned(),
        None => "/".into(),
    };
    let (path, link_target) = match found.is_symlink() {
        true => (asked.into(), real.to_string_lossy().into_owned()),
        false => (real, String::new()),
    };
    let mtime = chrono::DateTime::from_timestamp(found.mtime(), 0).unwrap_or_default();
    Ok((path, Stat { name, size: found.len(), mode: go_mode(&found), mtime, link_target }))
}

fn go_mode(found: &Metadata) -> u32 {
    let (kind, has) = (found.file_type(), |bit| found.mode() & bit != 0);
    let bits = [
        (31, kind.is_dir()),
        (27, kind.is_symlink()),
        (26, kind.is_block_device() || kind.is_char_device()),
        (25, kind.is_fifo()),
        (24, kind.is_socket()),
        (23, has(0o4000)),
        (22, has(0o2000)),
        (21, kind.is_char_device()),
        (20, has(0o1000)),
    ];
    bits.into_iter()
        .fold(found.mode() & 0o777, |mode, (bit, is_set)| mode | u32::from(is_set) << bit)
}

pub async fn write(context: Arc<Context>, request: Request) -> Result<Response> {
    let placement = Placement {
        destination: asked_path(&request)?,
        owner: wire::query(&request, "owner"),
        replaces: wire::query(&request, "replaces").is_some(),
        ..Placement::default()
    };
    let mut body = BodyReader::new(request.into_body());
    let unpack = move || {
        let placed = unpack(&context, &placement, &mut body);
        // The host hears a refusal only once it has sent everything.
        let _ = io::copy(&mut body, &mut io::sink());
        placed
    };
    wire::blocking(unpack).await.map(|()| wire::empty(StatusCode::NO_CONTENT))
}

fn unpack(context: &Context, placement: &Placement, body: &mut BodyReader) -> Result<()> {
    let directory = Path::new(&placement.destination);
    if !directory.metadata().at("write in", directory)?.is_dir() {
        return Err(Fault::not_a_directory(directory));
    }
    match body.fill_buf().at("read files for", directory)? {
        [0x1f, 0x8b, ..] => place(context, placement, MultiGzDecoder::new(body)),
        _ => place(context, placement, body),
    }
}
