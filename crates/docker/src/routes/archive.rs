//! `docker cp`.

use std::io;

use aenv_client::Unpacking;
use axum::body::Body;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use futures_util::{TryStreamExt, stream};

use super::Named;
use crate::error::{Error, Result, patiently};
use crate::options::Query;

fn asked_path(query: &mut Query) -> Result<String> {
    query.text("path").ok_or_else(|| Error::invalid("`path` is missing"))
}

pub async fn read(Named(container): Named, method: Method, mut query: Query) -> Result<Response> {
    let path = asked_path(&mut query)?;
    query.refuse_rest(&[])?;
    container.check_unpaused()?;
    let (stat, tar) = patiently(|| container.sandbox.pack(method.clone(), &path)).await?;
    let tar =
        stream::try_unfold(tar, async |mut tar| tar.chunk().await.map(|chunk| Some((chunk?, tar))));
    let head = [("content-type", "application/x-tar"), ("x-docker-container-path-stat", &stat)];
    Ok((head, Body::from_stream(tar)).into_response())
}

pub async fn write(Named(container): Named, mut query: Query, tar: Body) -> Result<()> {
    let path = asked_path(&mut query)?;
    let owner = container.spec.defaults.user.as_deref().filter(|_| query.flag("copyUIDGID"));
    let unpacking = Unpacking { owner, replaces: !query.flag("noOverwriteDirNonDir") };
    query.refuse_rest(&["copyUIDGID"])?;
    container.check_unpaused()?;
    Ok(container
        .sandbox
        .unpack(&path, unpacking, tar.into_data_stream().map_err(io::Error::other))
        .await?)
}
