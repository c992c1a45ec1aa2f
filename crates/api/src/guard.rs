//! What is done once for each request to the control plane, where it comes in: its key is checked,
//! its team's rate is counted, and it is audited.

use std::net::IpAddr;

use aenv_control::access::Gate;
use aenv_types::access::{AuditEntry, Caller, Key, KeyHash, TEAM_HEADER};
use aenv_types::{InvalidTeam, Team, now};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, IntoResponseParts, Response, ResponseParts};
use axum::routing::MethodRouter;

use crate::auth::KEY_HEADER;
use crate::error::{ApiError, Result};
use crate::route::{Audit, Proof, Route};
use crate::{once, signed_uploads};

/// A [`Caller`] in JSON, from a gateway to a node. Only a node's port for members reads it.
pub const CALLER_HEADER: &str = "aenv-caller";
/// A header, so that it passes from a node to the gateway that keeps the log.
const OBJECT_HEADER: &str = "aenv-object";
const MOST_PATH_CHARS: usize = 300;
/// The ids of a hundred forks fit.
const MOST_OBJECT_CHARS: usize = 2100;

/// The other end of a request's connection, among its extensions.
#[derive(Clone, Copy, Debug)]
pub struct Peer(pub IpAddr);

/// Tells the audit log what a request made or named, where its path does not.
pub(crate) struct Audited(pub String);

impl IntoResponseParts for Audited {
    type Error = std::convert::Infallible;

    fn into_response_parts(
        self,
        mut parts: ResponseParts,
    ) -> std::result::Result<ResponseParts, Self::Error> {
        if let Ok(value) = HeaderValue::try_from(format!("{:.MOST_OBJECT_CHARS$}", self.0)) {
            parts.headers_mut().insert(OBJECT_HEADER, value);
        }
        Ok(parts)
    }
}

/// Puts the [`Caller`] among the request's extensions.
async fn guard(
    State((gate, route)): State<(Gate, Route)>,
    request: Request,
    next: Next,
) -> Response {
    let (mut head, body) = request.into_parts();
    let mut record = Record::of(&gate, &head);
    let mut response = match admit(&gate, route.proof, &head, &mut record).await {
        Ok(caller) => {
            head.extensions.insert(caller);
            head.extensions.insert(gate.clone());
            // From here on it may be done, even if the client does not wait for the reply.
            record.is_wanted = route.audit == Audit::Always
                || route.audit == Audit::Changes && !head.method.is_safe();
            once::run(&gate, route, head, body, next).await.into_response()
        }
        Err(refusal) => refusal.into_response(),
    };
    let object = response.headers_mut().remove(OBJECT_HEADER);
    record.entry.object = object.and_then(|object| Some(object.to_str().ok()?.to_owned()));
    record.entry.status = Some(response.status().as_u16());
    record.is_wanted |=
        matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
    response
}

async fn admit(gate: &Gate, proof: Proof, head: &Parts, record: &mut Record<'_>) -> Result<Caller> {
    let refusal = |problem: &str| {
        ApiError::new(StatusCode::UNAUTHORIZED, format!("the API key is {problem}"))
            .hint("`aenv env` on the server prints the first, and `aenv key create` makes more")
    };
    let (hash, key, named): (KeyHash, Key, _) = if proof == Proof::SignedUrl {
        let (hash, key, team) = signed_uploads::signer(gate, head).await?;
        (hash, key, Ok(Some(team)))
    } else {
        let header = |name| head.headers.get(name).map(HeaderValue::as_bytes);
        let token = header("authorization").filter(|_| proof == Proof::HeaderOrBearer);
        let given = header(KEY_HEADER).or_else(|| token?.strip_prefix(b"Bearer "));
        let given = given.ok_or_else(|| refusal("missing"))?;
        let (hash, key) = gate.key(given).await?.ok_or_else(|| refusal("wrong"))?;
        (hash, key, named_team(head))
    };
    let mut caller = Caller { team: key.team, role: key.role, key: key.id, hash };
    record.note(&caller);
    if key.revoked_at.is_some() {
        return Err(refusal("revoked"));
    }
    gate.pace(&caller)?;
    if let Some(team) = named? {
        gate.act_within(&mut caller, team).await?;
        record.note(&caller);
    }
    Ok(caller)
}

fn named_team(head: &Parts) -> Result<Option<Team>> {
    let named = head.headers.get(TEAM_HEADER);
    let named = named.map(|name| String::from_utf8_lossy(name.as_bytes()).parse());
    named.transpose().map_err(|error: InvalidTeam| ApiError::invalid(error.to_string()))
}

/// An entry that is written when the request ends, however it does.
struct Record<'a> {
    gate: &'a Gate,
    entry: AuditEntry,
    is_wanted: bool,
}

impl<'a> Record<'a> {
    fn of(gate: &'a Gate, head: &Parts) -> Self {
        let request = head.headers.get("x-request-id").and_then(|id| id.to_str().ok());
        let entry = AuditEntry {
            at: now(),
            team: None,
            key: None,
            role: None,
            from: head.extensions.get().map(|Peer(address)| *address),
            request: request.map(|id| format!("{id:.64}")),
            method: format!("{:.16}", head.method.as_str()),
            path: loggable(head.uri.path()),
            status: None,
            object: None,
            dropped_before: 0,
        };
        Self { gate, entry, is_wanted: false }
    }

    fn note(&mut self, caller: &Caller) {
        self.entry.team = Some(caller.team.clone());
        (self.entry.key, self.entry.role) = (Some(caller.key.clone()), Some(caller.role));
    }
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        if self.is_wanted {
            self.gate.record(self.entry.clone());
        }
    }
}

/// The start of a path, without a key that somebody gave in place of its id.
pub(crate) fn loggable(path: &str) -> String {
    let is_key = |segment: &str| segment.starts_with("e2b") && segment.len() >= 44;
    let segments = path.split('/').map(|segment| if is_key(segment) { "KEY" } else { segment });
    Vec::from_iter(segments).join("/").chars().take(MOST_PATH_CHARS).collect()
}

/// Puts `handler` behind the check of keys, if its route has any.
pub(crate) fn guarded(gate: &Gate, route: Route, handler: MethodRouter) -> MethodRouter {
    match route.proof {
        Proof::None => handler,
        _ => handler.route_layer(middleware::from_fn_with_state((gate.clone(), route), guard)),
    }
}
