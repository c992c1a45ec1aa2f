//! Listing sandboxes.

use aenv_control::{Listing, Order, PageRequest};
use aenv_types::e2b::Listed;
use axum::response::Response;
use chrono::{DateTime, Utc};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::paging;
use crate::auth::CatalogReader;
use crate::error::{ApiError, Result};
use crate::extract::Query;
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! { list: Place::Catalog, list_v1: Place::Catalog }
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Filter {
    /// A query string of its own, whose keys and values are percent-encoded twice.
    metadata: Option<String>,
    /// `running`, `paused`, or both with a comma.
    state: Option<String>,
    template: Option<String>,
    started_after: Option<DateTime<Utc>>,
    /// The start of the sandbox's id.
    id_prefix: Option<String>,
    #[param(inline)]
    order: Option<Direction>,
    limit: Option<u32>,
    next_token: Option<String>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Asc,
    Desc,
}

/// List sandboxes by when they last started or resumed, newest first.
#[utoipa::path(get, path = "/v2/sandboxes", params(Filter), responses((status = 200, body = Vec<Listed>)))]
async fn list(
    CatalogReader(records): CatalogReader,
    Query(filter): Query<Filter>,
) -> Result<Response> {
    let order = if let Some(Direction::Asc) = filter.order {
        Order::OldestFirst
    } else {
        Order::NewestFirst
    };
    let page = paging::request(filter.limit, filter.next_token.as_deref(), order)?;
    let listing = Listing {
        running: running(filter.state.as_deref().unwrap_or_default())?,
        template: filter.template,
        started_from: filter.started_after,
        id_prefix: filter.id_prefix,
        metadata: metadata(filter.metadata.as_deref().unwrap_or_default())?,
    };
    Ok(paging::reply(&records.sandboxes(listing, &page).await?, Listed::of))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct FilterV1 {
    metadata: Option<String>,
}

/// List all running sandboxes.
#[utoipa::path(get, path = "/sandboxes", params(FilterV1), responses((status = 200, body = Vec<Listed>)))]
async fn list_v1(
    CatalogReader(records): CatalogReader,
    Query(filter): Query<FilterV1>,
) -> Result<Response> {
    let metadata = metadata(filter.metadata.as_deref().unwrap_or_default())?;
    let listing = Listing { running: Some(true), metadata, ..Listing::default() };
    Ok(paging::reply(&records.sandboxes(listing, &PageRequest::ALL).await?, Listed::of))
}

fn running(states: &str) -> Result<Option<bool>> {
    let (mut running, mut paused) = (false, false);
    for state in states.split(',').filter(|state| !state.is_empty()) {
        match state {
            "running" => running = true,
            "paused" => paused = true,
            _ => {
                return Err(ApiError::invalid(format!(
                    "the state {state:?} is neither `running` nor `paused`"
                )));
            }
        }
    }
    Ok((running != paused).then_some(running))
}

/// The SDKs percent-encode each key and value, and then encode the pairs as a query string.
/// Splitting before either decoding also keeps a `&` that another client encoded only once.
pub(crate) fn metadata(query: &str) -> Result<Vec<(String, String)>> {
    let refusal =
        || ApiError::invalid("the metadata filter must be key=value pairs, joined with `&`");
    let decode = |text: &str| {
        percent_encoding::percent_decode_str(text).decode_utf8().ok().map(String::from)
    };
    let part = |text: &str| decode(&decode(&text.replace('+', " "))?);
    let pairs = query.split('&').filter(|pair| !pair.is_empty());
    pairs
        .map(|pair| {
            pair.split_once('=')
                .and_then(|(key, value)| part(key).zip(part(value)))
                .ok_or_else(refusal)
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_filter_is_read_as_the_sdks_write_it() {
        assert_eq!(metadata("a%2520b=c%2526d").unwrap(), [("a b".into(), "c&d".into())]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_metadata_survives_the_encoding(pairs in prop::collection::vec(("[a%+&= é]{1,6}", "[a%25+&= é]{0,6}"), 0..4)) {
            let once = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
            let query: Vec<_> = pairs.iter().map(|(k, v)| format!("{}={}", once(&once(k)), once(&once(v)))).collect();
            prop_assert_eq!(metadata(&query.join("&")).unwrap(), pairs);
        }
    }
}
