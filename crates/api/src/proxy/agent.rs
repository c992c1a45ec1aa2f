//! Requests for a guest's agent, which stands in for E2B's envd.

use aenv_control::Live;
use aenv_types::sandbox::Sandbox;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;

use super::failure::{Failure, not_running};
use super::signature::Signed;
use super::{frames, from_guest, remove_hop_headers, to_guest};
use crate::{Api, auth};

pub(super) const TOKEN_HEADER: &str = "x-access-token";
const START_PATH: &str = "/process.Process/Start";
/// Linux takes no more than this in arguments and variables either.
const MOST_START_BYTES: usize = 8 << 20;

/// The agent has other routes, which are the host's alone.
fn is_public(path: &str) -> bool {
    ["/health", "/files"].contains(&path)
        || ["/process.Process/", "/filesystem.Filesystem/"]
            .iter()
            .any(|service| path.starts_with(service))
}

pub(super) async fn forward(api: &Api, id: &str, request: Request) -> Result<Response, Failure> {
    if !is_public(request.uri().path()) {
        return Err(Failure::new(StatusCode::NOT_FOUND, "the agent has no such route"));
    }
    if request.method() == Method::OPTIONS {
        return Ok(preflight(request.headers()));
    }
    let (mut head, mut body) = request.into_parts();
    let Some(live) = admit(api, id, &Request::from_parts(head.clone(), ())).await? else {
        return Ok(StatusCode::NO_CONTENT.into_response());
    };
    remove_hop_headers(&mut head.headers);
    head.headers.remove(TOKEN_HEADER);
    head.headers.remove(auth::KEY_HEADER);
    head.version = Version::HTTP_11;
    if head.uri.path() == START_PATH {
        let bytes = axum::body::to_bytes(body, MOST_START_BYTES).await;
        let bytes =
            bytes.map_err(|error| Failure::invalid(format!("cannot read the command: {error}")))?;
        log_command(&live, &bytes);
        body = bytes.into();
    }

    let reply = live.route.send_to_agent(Request::from_parts(head, to_guest(body))).await?;
    let (mut head, body) = reply.into_parts();
    remove_hop_headers(&mut head.headers);
    // A file from a guest is served under this server's name, and must not run as its page.
    head.headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    head.headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    head.headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    let kind = head.headers.get(header::CONTENT_TYPE);
    let body = if kind.is_some_and(|kind| kind == "application/connect+json") {
        head.headers.remove(header::CONTENT_LENGTH);
        Body::from_stream(frames::until_end(
            http_body_util::BodyExt::into_data_stream(body),
            live.route.ended(),
        ))
    } else {
        from_guest(body, &live.route)
    };
    Ok(Response::from_parts(head, body))
}

/// Checks the request's token or signature, and only then lets it wake the sandbox.
/// `None` is for asking after the health of one that is asleep, which is no reason to wake it.
async fn admit(api: &Api, id: &str, request: &Request<()>) -> Result<Option<Live>, Failure> {
    let sandbox = api.control.sandbox(id).await?;
    if sandbox.is_asleep() && request.uri().path() == "/health" {
        return Ok(None);
    }
    if let Err(refusal) = require_token(&sandbox, request.headers()) {
        match (request.uri().path(), &sandbox.settings.agent_token) {
            ("/health", _) => {
                return match sandbox.pause() {
                    Some(_) => Err(Failure::bad_gateway(not_running("it is paused"))),
                    None => Ok(api.control.live(&sandbox.id)),
                };
            }
            ("/files", Some(token)) if !request.headers().contains_key(TOKEN_HEADER) => {
                Signed::of(request)?.check(token)?;
            }
            _ => return Err(refusal),
        }
    }
    Ok(Some(api.control.wake(id).await?))
}

pub(super) fn require_token(sandbox: &Sandbox, headers: &HeaderMap) -> Result<(), Failure> {
    match &sandbox.settings.agent_token {
        Some(token) if !auth::presents(headers, TOKEN_HEADER, token) => {
            Err(Failure::unauthorized("the access token is missing or wrong"))
        }
        _ => Ok(()),
    }
}

/// Browsers may call from any origin, as no cookie grants anything here.
fn preflight(headers: &HeaderMap) -> Response {
    let any = HeaderValue::from_static("*");
    let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).unwrap_or(&any).clone();
    let allowed = [
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, any.clone()),
        (header::ACCESS_CONTROL_ALLOW_METHODS, any),
        (header::ACCESS_CONTROL_ALLOW_HEADERS, asked),
    ];
    (StatusCode::NO_CONTENT, allowed).into_response()
}

/// Logs the command and its arguments, and not its variables, which often hold secrets.
fn log_command(live: &Live, body: &[u8]) {
    #[derive(Deserialize)]
    struct Start {
        process: Process,
    }
    #[derive(Deserialize)]
    struct Process {
        cmd: String,
        #[serde(default)]
        args: Vec<String>,
    }
    let message = body.get(frames::HEADER_BYTES..).unwrap_or_default();
    if let Ok(Start { process }) = serde_json::from_slice(message) {
        live.log(&format!("command: {} {}", process.cmd, process.args.join(" ")));
    }
}
