//! Requests for a guest's agent, which stands in for E2B's envd.

use aenv_control::{Kind, Live, Refusal};
use aenv_types::commands::{COMMANDS_PATH, SESSIONS_PATH};
use aenv_types::sandbox::Sandbox;
use aenv_types::{Blame, archive};
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;

use super::failure::{Failure, not_running};
use super::record::Recorder;
use super::streams::{from_guest, remove_hop_headers, to_guest};
use super::{commands, frames, signature};
use crate::auth;
use crate::error::Blamed;
use crate::state::Api;

pub(super) const TOKEN_HEADER: &str = "x-access-token";
static REPLY_HEADERS: [HeaderName; 8] = [
    HeaderName::from_static(archive::STAT_HEADER),
    header::ACCEPT_RANGES,
    header::CONTENT_DISPOSITION,
    header::CONTENT_ENCODING,
    header::CONTENT_LENGTH,
    header::CONTENT_RANGE,
    header::CONTENT_TYPE,
    header::VARY,
];

/// The agent has other routes, which are the host's alone.
fn is_public(path: &str) -> bool {
    ["/health", "/files", archive::PATH].contains(&path)
        || ["/process.Process/", "/filesystem.Filesystem/", COMMANDS_PATH, SESSIONS_PATH]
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
    let command = commands::read(&head, &mut body).await?;
    let mut recorder = Recorder::begin(&live, &head, &command);
    drop(command);

    let asked = commands::Asked::of(&head);
    let reply = live.route.send_to_agent(Request::from_parts(head, to_guest(body))).await?;
    let (mut head, body) = reply.into_parts();
    // Root in a guest can replace its agent, and must not steer the client or set this server's
    // cookies and policies.
    if head.status.is_redirection() || head.status.is_informational() {
        return Err(Failure::bad_gateway(format!("the guest's agent answered {}", head.status)));
    }
    if asked.is_some() {
        commands::check_reply(&mut head.headers, &body)?;
    }
    let passed = |name| Some((HeaderName::clone(name), head.headers.get(name)?.clone()));
    head.headers = REPLY_HEADERS.iter().filter_map(passed).collect();
    // A file from a guest is served under this server's name, and must not run as its page.
    head.headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    head.headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    head.headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    let body = if frames::is_stream(&head.headers) {
        head.headers.remove(header::CONTENT_LENGTH);
        let chunks = http_body_util::BodyExt::into_data_stream(body);
        let frames = frames::until_end(chunks, live.route.ended(), frames::agent_failed);
        Body::from_stream(
            frames.inspect_ok(move |whole| recorder.iter_mut().for_each(|it| it.frames(whole))),
        )
    } else if let Some((mut recorder, length)) = recorder.zip(declared_length(&head.headers)) {
        let parts = from_guest(body, live.route.ended()).into_data_stream();
        Body::from_stream(parts.inspect_ok(move |part| recorder.part(part, length)))
    } else {
        from_guest(body, live.route.ended())
    };
    let blamed = match asked.filter(|_| !head.status.is_success()) {
        Some(asked) => Some(Blamed(asked.blame(api, &live.sandbox, head.status).await?)),
        None => None,
    };
    Ok((blamed, Response::from_parts(head, body)).into_response())
}

fn declared_length(headers: &HeaderMap) -> Option<usize> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// Checks the request's token or signature, and only then lets it wake the sandbox.
/// `None` is for asking after the health of one that is asleep, which is no reason to wake it.
async fn admit(api: &Api, id: &str, request: &Request<()>) -> Result<Option<Live>, Failure> {
    let sandbox = match api.control.sandboxes.sandbox(id).await {
        // Only this status tells an SDK that it is not running, whatever the cause.
        Err(gone @ Refusal { kind: Kind::Ended(..), .. }) if request.uri().path() == "/health" => {
            return Err(Failure::bad_gateway(not_running(&gone)).blame(gone.kind.blame()));
        }
        found => found?,
    };
    if sandbox.is_asleep() && request.uri().path() == "/health" {
        return Ok(None);
    }
    if let Err(refusal) = require_token(&sandbox, request.headers()) {
        match (request.uri().path(), &sandbox.settings.agent_token) {
            ("/health", _) => {
                return match sandbox.pause() {
                    Some(_) => {
                        Err(Failure::bad_gateway(not_running("it is paused")).blame(Blame::Caller))
                    }
                    None => Ok(api.control.sandboxes.live(&sandbox.id)),
                };
            }
            ("/files", Some(token)) if !request.headers().contains_key(TOKEN_HEADER) => {
                signature::check(request, token)?;
            }
            _ => return Err(refusal),
        }
    }
    Ok(Some(api.control.sandboxes.wake(id).await?))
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
