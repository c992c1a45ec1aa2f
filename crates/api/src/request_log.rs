//! An id for each request, which its reply and all that it causes to be logged carry.

use std::time::Instant;

use aenv_types::peers::CALL_PATH;
use aenv_types::random_hex;
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue};
use axum::response::Response;
use tracing::Instrument;

use crate::guard::loggable;
use crate::proxy::Target;

const HEADER: HeaderName = HeaderName::from_static("x-request-id");
const MOST_ID_BYTES: usize = 64;

/// The caller's own id is kept, so that one request has one id from a trainer to a node.
fn id_of(request: &Request) -> String {
    let is_plain = |id: &&str| {
        (1..=MOST_ID_BYTES).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    let given = request.headers().get(HEADER).and_then(|id| id.to_str().ok());
    given.filter(is_plain).map_or_else(random_hex::<8>, str::to_owned)
}

pub async fn logged<F: Future<Output = Response>>(
    mut request: Request,
    answer: impl FnOnce(Request) -> F,
) -> Response {
    let (id, began) = (id_of(&request), Instant::now());
    let value = HeaderValue::from_str(&id).expect("an id is plain text");
    request.headers_mut().entry(HEADER).or_insert(value.clone());
    // At this level it is there whatever is logged.
    let span = tracing::error_span!("request", request = %id);
    let (method, target) = (request.method().clone(), Target::of(&request));
    let is_members_call = request.uri().path() == CALL_PATH;
    // The query may hold a signature.
    let path = loggable(request.uri().path());

    let mut response = answer(request).instrument(span.clone()).await;
    response.headers_mut().entry(HEADER).or_insert(value);
    let (status, ms) = (response.status().as_u16(), began.elapsed().as_micros() as f64 / 1000.0);
    span.in_scope(|| match target {
        // A path in a guest is its owner's business.
        Some(Target::Port { sandbox, port }) => {
            tracing::debug!(sandbox, port, status, ms, "forwarded")
        }
        Some(_) => tracing::debug!(status, ms, "forwarded"),
        None if (method.is_safe() || is_members_call) && status < 400 => {
            tracing::debug!(%method, path, status, ms, "answered")
        }
        None => tracing::info!(%method, path, status, ms, "answered"),
    });
    response
}
