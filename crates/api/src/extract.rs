//! Reading a request's parts, with refusals in E2B's shape that name the field.

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;

use crate::error::{ApiError, Result};
use crate::limits::{Limits, MOST_JSON_BYTES, Patience};

/// A JSON body. An empty one stands for `{}`.
pub(crate) struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let bytes = read(request).await?;
        let text = if bytes.is_empty() { &b"{}"[..] } else { bytes.trim_ascii_start() };
        let refusal = |error: &dyn std::fmt::Display| {
            ApiError::invalid(format!("cannot read the request: {error}"))
        };
        // Serde would take an array for a struct, field by field.
        if !text.starts_with(b"{") {
            return Err(refusal(&"it is not a JSON object"));
        }
        let mut json = serde_json::Deserializer::from_slice(text);
        let value = serde_path_to_error::deserialize(&mut json).map_err(|error| refusal(&error))?;
        json.end().map_err(|error| refusal(&error))?;
        Ok(Self(value))
    }
}

pub(crate) async fn read(request: Request) -> Result<Vec<u8>> {
    let too_long = || {
        let message = format!("a request's body may have {} MiB at most", MOST_JSON_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    if declared_length(&request).is_some_and(|length| length > MOST_JSON_BYTES as u64) {
        return Err(too_long());
    }
    let patience = request.extensions().get().map_or(Limits::default().patience, |Patience(p)| *p);
    let whole = async {
        let (mut chunks, mut bytes) = (request.into_body().into_data_stream(), Vec::new());
        let broken = |error| ApiError::invalid(format!("cannot read the request: {error}"));
        while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
            if bytes.len() + chunk.len() > MOST_JSON_BYTES {
                return Err(too_long());
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    };
    tokio::select! {
        biased;
        () = tokio::time::sleep(patience) => {
            let message = format!("the request's body did not come within {} s", patience.as_secs());
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
        }
        whole = whole => whole,
    }
}

pub(crate) fn declared_length(request: &Request) -> Option<u64> {
    request.headers().get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

pub(crate) struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|error| ApiError::invalid(error.body_text()))
    }
}

pub(crate) struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|error| ApiError::invalid(error.body_text()))
    }
}
