//! Paged lists: a bare array, and the next page's token in a header.

use aenv_control::{Order, Page, PageRequest};
use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::error::{ApiError, Result};

const MOST_ITEMS: u32 = 100;

pub(crate) fn request(
    limit: Option<u32>,
    token: Option<&str>,
    order: Order,
) -> Result<PageRequest> {
    let limit = limit.unwrap_or(MOST_ITEMS);
    if !(1..=MOST_ITEMS).contains(&limit) {
        return Err(ApiError::invalid(format!(
            "`limit` must be from 1 to {MOST_ITEMS}, not {limit}"
        )));
    }
    let after = token.filter(|token| !token.is_empty()).map(str::parse).transpose();
    let after =
        after.map_err(|error| ApiError::invalid(format!("cannot read `nextToken`: {error}")))?;
    Ok(PageRequest { order, after, limit })
}

pub(crate) fn reply<T, U: Serialize>(page: &Page<T>, shape: impl Fn(&T) -> U) -> Response {
    let next = page.next.as_ref().map(|next| [("x-next-token", next.to_string())]);
    (next, Json(page.items.iter().map(shape).collect::<Vec<_>>())).into_response()
}
