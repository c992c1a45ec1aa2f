//! HTTP bodies and replies, the Connect protocol over them, and the errors of both.
#![forbid(unsafe_code)]

mod body;
pub mod connect;
mod fault;

use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};

pub use body::{Body, read_all};
pub use fault::{Code, Fault, Result};

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Body>;

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Body::Whole(None));
    *response.status_mut() = status;
    response
}

pub fn json(status: StatusCode, value: &impl serde::Serialize) -> Response {
    let mut response = typed("application/json", Body::whole(to_json(value)));
    *response.status_mut() = status;
    response
}

pub fn typed(content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// The error of a route that is not an RPC.
pub fn failure(status: StatusCode, message: &str) -> Response {
    json(status, &serde_json::json!({ "code": status.as_u16(), "message": message }))
}

pub fn to_json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("replies have only strings as keys")
}

pub async fn read_json<T: serde::de::DeserializeOwned>(request: Request) -> Result<T> {
    let text = read_all(&mut request.into_body()).await?;
    serde_json::from_slice(&text).map_err(|e| Fault::invalid(format!("invalid request: {e}")))
}

pub fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

/// The content type without its parameters.
pub fn media_type(request: &Request) -> &str {
    header(request, "content-type").and_then(|value| value.split(';').next()).unwrap_or("").trim()
}

pub fn query(request: &Request, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(request.uri().query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

/// Runs work that may wait for the disk on another thread, so that no stream stalls.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|error| Fault::new(Code::Internal, error.to_string()))?
}
