//! A volume's files. These routes take the volume's token, not the API key.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use aenv_control::Content;
use aenv_types::{Refusal, Time};
use aenv_volumes::{Attributes, ContentError, Entry, Listing, Volume};
use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use chrono::{DateTime, Utc};
use futures_util::{TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio_util::io::ReaderStream;
use utoipa::{IntoParams, ToSchema};

use crate::auth;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Path, Query};
use crate::route::{Place, Proof, Routes};
use crate::state::Api;

/// How much of a file or a listing moves in one step.
const CHUNK_BYTES: usize = 256 << 10;

pub(super) fn routes() -> Routes {
    routes! {
        describe_path: Place::AnyNode.key(Proof::None),
        change_path: Place::AnyNode.key(Proof::None),
        delete_path: Place::AnyNode.key(Proof::None),
        list_dir: Place::AnyNode.key(Proof::None),
        make_dir: Place::AnyNode.key(Proof::None),
        download_file: Place::AnyNode.key(Proof::None),
        upload_file: Place::AnyNode.key(Proof::None),
    }
}

/// The volume that a request names and has the token of.
struct Unlocked(Content);

impl<S: Send + Sync> FromRequestParts<S> for Unlocked {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let api: Arc<Api> = parts.extensions.get().cloned().ok_or_else(auth::nobody)?;
        let Path::<String>(id) = Path::from_request_parts(parts, &()).await?;
        let refusal = |problem| {
            ApiError::new(StatusCode::UNAUTHORIZED, format!("the volume's token is {problem}"))
                .hint("GET /volumes/{id} gives it, for `Authorization: Bearer`")
        };
        let given = parts.headers.get(header::AUTHORIZATION);
        let given = given.and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let (_, token) = given.ok_or_else(|| refusal("missing"))?;
        let volume = api.control.volumes.volume(&id).await?;
        if !auth::same(token.as_bytes(), &volume.token) {
            return Err(refusal("wrong"));
        }
        Ok(Self(api.control.volumes.content(volume).await?))
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = VolumeEntryStat)]
struct Stat {
    name: String,
    /// `file`, `directory`, `symlink` or `unknown`.
    r#type: &'static str,
    path: String,
    size: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    atime: DateTime<Utc>,
    mtime: DateTime<Utc>,
    ctime: DateTime<Utc>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

impl From<Entry> for Stat {
    fn from(entry: Entry) -> Self {
        let time = |seconds, nanos: i64| {
            Time::from_timestamp(seconds, nanos.try_into().unwrap_or(0)).unwrap_or_default()
        };
        let file = &entry.metadata;
        Self {
            name: entry.name().to_owned(),
            r#type: match file.file_type() {
                kind if kind.is_file() => "file",
                kind if kind.is_dir() => "directory",
                kind if kind.is_symlink() => "symlink",
                _ => "unknown",
            },
            size: file.size(),
            mode: file.mode() & 0o7777,
            uid: file.uid(),
            gid: file.gid(),
            atime: time(file.atime(), file.atime_nsec()),
            mtime: time(file.mtime(), file.mtime_nsec()),
            ctime: time(file.ctime(), file.ctime_nsec()),
            path: entry.path,
            target: entry.target,
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct At {
    path: String,
}

/// Describe a path. A symlink is not followed.
#[utoipa::path(get, path = "/volumecontent/{id}/path", params(("id" = String, Path), At),
    security(("volumeToken" = [])), responses((status = 200, body = Stat)))]
async fn describe_path(Unlocked(content): Unlocked, Query(at): Query<At>) -> Result<Json<Stat>> {
    Ok(Json(content.at("describe", &at.path, Volume::entry).await?.into()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct VolumeEntryUpdate {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

/// Change a path's owner or mode.
#[utoipa::path(patch, path = "/volumecontent/{id}/path", params(("id" = String, Path), At),
    request_body = VolumeEntryUpdate, security(("volumeToken" = [])),
    responses((status = 200, body = Stat)))]
async fn change_path(
    Unlocked(content): Unlocked,
    Query(at): Query<At>,
    Body(VolumeEntryUpdate { uid, gid, mode }): Body<VolumeEntryUpdate>,
) -> Result<Json<Stat>> {
    let wanted = Attributes { uid, gid, mode };
    let changed = content.at("change", &at.path, move |volume, path| volume.change(path, wanted));
    Ok(Json(changed.await?.into()))
}

/// Delete a path, and all that is under it.
#[utoipa::path(delete, path = "/volumecontent/{id}/path", params(("id" = String, Path), At),
    security(("volumeToken" = [])), responses((status = 204)))]
async fn delete_path(Unlocked(content): Unlocked, Query(at): Query<At>) -> Result<StatusCode> {
    content.at("delete", &at.path, Volume::remove).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Tree {
    path: String,
    /// How many levels to list, from 1, the default, to 255.
    depth: Option<u8>,
}

/// List a directory, in no particular order.
#[utoipa::path(get, path = "/volumecontent/{id}/dir", params(("id" = String, Path), Tree),
    security(("volumeToken" = [])), responses((status = 200, body = Vec<Stat>)))]
async fn list_dir(Unlocked(content): Unlocked, Query(tree): Query<Tree>) -> Result<Response> {
    let depth = tree.depth.unwrap_or(1);
    let listing = content.at("list", &tree.path, move |v, path| v.list(path, depth)).await?;
    let chunks = stream::try_unfold((Some(listing), true), async |(listing, first)| {
        let Some(listing) = listing else { return io::Result::Ok(None) };
        let (chunk, rest) = tokio::task::spawn_blocking(move || encode(listing, first)).await??;
        Ok(Some((chunk, (rest, false))))
    });
    let body = axum::body::Body::from_stream(chunks);
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// The next part of the JSON array, and the listing unless that part is the last.
fn encode(mut listing: Listing, mut first: bool) -> io::Result<(Vec<u8>, Option<Listing>)> {
    let mut chunk = if first { vec![b'['] } else { Vec::new() };
    while chunk.len() < CHUNK_BYTES {
        let Some(entry) = listing.next().transpose().map_err(io::Error::other)? else {
            chunk.push(b']');
            return Ok((chunk, None));
        };
        if !std::mem::take(&mut first) {
            chunk.push(b',');
        }
        serde_json::to_writer(&mut chunk, &Stat::from(entry))?;
    }
    Ok((chunk, Some(listing)))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct New {
    path: String,
    /// The default is 1000, as is that of `gid`.
    uid: Option<u32>,
    gid: Option<u32>,
    /// The default is 0o644 for a file and 0o755 for a directory.
    mode: Option<u32>,
    /// Make missing parents, and replace a file or keep a directory that exists.
    #[serde(default)]
    force: bool,
}

impl New {
    fn options(&self) -> (Attributes, bool) {
        (Attributes { uid: self.uid, gid: self.gid, mode: self.mode }, self.force)
    }
}

type Created = Result<(StatusCode, Json<Stat>)>;

/// Make a directory.
#[utoipa::path(post, path = "/volumecontent/{id}/dir", params(("id" = String, Path), New),
    security(("volumeToken" = [])), responses((status = 201, body = Stat)))]
async fn make_dir(Unlocked(content): Unlocked, Query(new): Query<New>) -> Created {
    let (wanted, force) = new.options();
    let made = content.at("make", &new.path, move |v, path| v.make_dir(path, wanted, force));
    Ok((StatusCode::CREATED, Json(made.await?.into())))
}

/// Download a file.
#[utoipa::path(get, path = "/volumecontent/{id}/file", params(("id" = String, Path), At),
    security(("volumeToken" = [])),
    responses((status = 200, content_type = "application/octet-stream")))]
async fn download_file(Unlocked(content): Unlocked, Query(at): Query<At>) -> Result<Response> {
    let opened = content.at("read", &at.path, |volume, path| {
        let file = volume.read(path)?;
        Ok((file.metadata()?.len(), file))
    });
    let (size, file) = opened.await?;
    let chunks = ReaderStream::with_capacity(tokio::fs::File::from(file).take(size), CHUNK_BYTES);
    let kind = [(header::CONTENT_TYPE, "application/octet-stream")];
    let length = [(header::CONTENT_LENGTH, size)];
    Ok((kind, length, axum::body::Body::from_stream(chunks)).into_response())
}

/// Upload a file. It appears whole or not at all.
#[utoipa::path(put, path = "/volumecontent/{id}/file", params(("id" = String, Path), New),
    request_body(content_type = "application/octet-stream"), security(("volumeToken" = [])),
    responses((status = 201, body = Stat)))]
async fn upload_file(
    Unlocked(content): Unlocked,
    Query(new): Query<New>,
    body: axum::body::Body,
) -> Created {
    let (wanted, force) = new.options();
    let begun = content.at("write", &new.path, move |v, path| v.upload(path, wanted, force));
    let upload = begun.await?;
    let failed = |error: std::io::Error| ApiError::from(Refusal::from(ContentError::from(error)));
    let broken = |error| ApiError::invalid(format!("cannot read the upload: {error}"));
    let file = tokio::fs::File::from(upload.writer().map_err(failed)?);
    let (mut file, mut body) =
        (BufWriter::with_capacity(CHUNK_BYTES, file), body.into_data_stream());
    while let Some(chunk) = body.try_next().await.map_err(broken)? {
        content.admit(chunk.len())?;
        file.write_all(&chunk).await.map_err(failed)?;
    }
    file.flush().await.map_err(failed)?;
    let written = content.at("write", &new.path, |_, _| upload.finish()).await?;
    Ok((StatusCode::CREATED, Json(written.into())))
}
