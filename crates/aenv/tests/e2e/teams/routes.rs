//! Who may call each route. The walk fails for a route that is not here.
//!
//! A row is the access, the route as the OpenAPI document has it, and a request for something of
//! the team `ours`. Words in capitals stand for its ids. Rows run in order, so deletions come last.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Open,
    /// By a volume's token, and by no key.
    Token,
    /// By a signed URL, and by no key.
    Signed,
    /// Any key of the team. Another team gets 404.
    Read,
    /// Any key, and each sees its own team's.
    List,
    /// The team's keys but read-only ones. Another team gets 404.
    Use,
    /// Any key but a read-only one, and each acts on its own team's.
    Make,
    /// Admins, and any key of the team `default`.
    Watch,
    Admin,
}

use Access::*;

pub const KEEPING: &str = r#"{"last_states": {"seconds": 3600, "mib": 1000}}"#;

#[rustfmt::skip]
pub const ROUTES: &[(Access, &str, &str, &str)] = &[
    (Open, "GET /health", "/health", ""),
    (List, "GET /aenv/v1/server", "/aenv/v1/server", ""),
    (List, "GET /aenv/v1/caller", "/aenv/v1/caller", ""),
    (List, "GET /aenv/v1/teams", "/aenv/v1/teams", ""),
    (Read, "GET /aenv/v1/teams/{team}", "/aenv/v1/teams/ours", ""),
    (Admin, "PUT /aenv/v1/teams/{team}", "/aenv/v1/teams/ours", KEEPING),
    (Admin, "GET /aenv/v1/keys", "/aenv/v1/keys", ""),
    (Admin, "POST /aenv/v1/keys", "/aenv/v1/keys", r#"{"team": "ours", "role": "admin"}"#),
    (Admin, "DELETE /aenv/v1/keys/{id}", "/aenv/v1/keys/SPARE_KEY", ""),
    (Admin, "GET /aenv/v1/audit", "/aenv/v1/audit", ""),
    (Watch, "GET /metrics", "/metrics", ""),
    (Watch, "GET /aenv/v1/store", "/aenv/v1/store", ""),
    (Admin, "GET /aenv/v1/node", "/aenv/v1/node", ""),
    (Admin, "GET /aenv/v1/nodes", "/aenv/v1/nodes", ""),
    (Admin, "PUT /aenv/v1/nodes/{node}/drain", "/aenv/v1/nodes/a/drain", ""),
    (Admin, "DELETE /aenv/v1/nodes/{node}/drain", "/aenv/v1/nodes/a/drain", ""),
    (Admin, "DELETE /aenv/v1/nodes/{node}", "/aenv/v1/nodes/a", ""),
    (Admin, "PUT /aenv/v1/pools/{template}", "/aenv/v1/pools/tiny", r#"{"size": 0}"#),
    (Admin, "POST /aenv/v1/store/collect", "/aenv/v1/store/collect", ""),
    (Admin, "POST /aenv/v1/store/verify", "/aenv/v1/store/verify", r#"{"templates": ["tiny"]}"#),

    (List, "GET /sandboxes", "/sandboxes", ""),
    (List, "GET /v2/sandboxes", "/v2/sandboxes?metadata=of%3Dours", ""),
    (List, "GET /aenv/v1/ends", "/aenv/v1/ends?metadata=of%3Dours", ""),
    (Read, "GET /aenv/v1/ends/{id}", "/aenv/v1/ends/ENDED", ""),
    (Read, "GET /sandboxes/{id}", "/sandboxes/SANDBOX", ""),
    (Read, "GET /sandboxes/{id}/logs", "/sandboxes/SANDBOX/logs", ""),
    (Read, "GET /sandboxes/{id}/metrics", "/sandboxes/SANDBOX/metrics", ""),
    (Read, "GET /aenv/v1/sandboxes/{id}/level", "/aenv/v1/sandboxes/SANDBOX/level", ""),
    (List, "POST /aenv/v1/levels", "/aenv/v1/levels", r#"{"sandboxes": ["SANDBOX"]}"#),
    (List, "GET /aenv/v1/levels/{level}", "/aenv/v1/levels/synced", ""),
    (Use, "GET /aenv/v1/sandboxes/{id}/ports/{port}", "/aenv/v1/sandboxes/SANDBOX/ports/80", ""),
    (Use, "POST /sandboxes", "/sandboxes", r#"{"templateID": "ours/saved"}"#),
    (Use, "POST /v2/sandboxes", "/v2/sandboxes", r#"{"templateID": "SNAPSHOT"}"#),
    (Use, "POST /sandboxes/{id}/fork", "/sandboxes/SANDBOX/fork", ""),
    (Use, "POST /sandboxes/{id}/snapshots", "/sandboxes/SANDBOX/snapshots", ""),
    (Use, "POST /sandboxes/{id}/timeout", "/sandboxes/SANDBOX/timeout", r#"{"timeout": 900}"#),
    (Use, "PUT /sandboxes/{id}/network", "/sandboxes/SANDBOX/network", ""),
    (Use, "PUT /sandboxes/{id}/paused-retention", "/sandboxes/SANDBOX/paused-retention", r#"{"pausedRetentionSeconds": 3600}"#),
    (Use, "POST /sandboxes/{id}/pause", "/sandboxes/SANDBOX/pause", ""),
    (Use, "POST /sandboxes/{id}/connect", "/sandboxes/SANDBOX/connect", r#"{"timeout": 900}"#),
    (Use, "POST /v2/sandboxes/{id}/connect", "/v2/sandboxes/SANDBOX/connect", ""),

    (List, "GET /aenv/v1/checkpoints", "/aenv/v1/checkpoints?tree=SANDBOX", ""),
    (Read, "GET /aenv/v1/checkpoints/{id}", "/aenv/v1/checkpoints/CHECKPOINT", ""),
    (Read, "GET /aenv/v1/trees/{id}", "/aenv/v1/trees/SANDBOX", ""),
    (Use, "POST /aenv/v1/sandboxes/{id}/checkpoints", "/aenv/v1/sandboxes/SANDBOX/checkpoints", ""),
    (Use, "POST /aenv/v1/sandboxes/{id}/rollback", "/aenv/v1/sandboxes/SANDBOX/rollback", r#"{"checkpointID": "CHECKPOINT"}"#),
    (Use, "POST /aenv/v1/checkpoints/{id}/fork", "/aenv/v1/checkpoints/CHECKPOINT/fork", r#"{"metadata": {"run": "one"}}"#),
    (Use, "GET /aenv/v1/checkpoints/{id}/diff/{other}", "/aenv/v1/checkpoints/CHECKPOINT/diff/CHECKPOINT", ""),
    (Use, "POST /aenv/v1/sandboxes/{id}/copies", "/aenv/v1/sandboxes/SANDBOX/copies", r#"{"from": {"checkpoint": "CHECKPOINT"}, "paths": [{"path": "/tmp"}]}"#),
    (Use, "GET /aenv/v1/sandboxes/{id}/history", "/aenv/v1/sandboxes/ENDED/history", ""),
    (Read, "GET /aenv/v1/sandboxes/{id}/disturbances", "/aenv/v1/sandboxes/SANDBOX/disturbances", ""),
    (Use, "POST /aenv/v1/sandboxes/{id}/last-state", "/aenv/v1/sandboxes/ENDED/last-state", ""),
    (Use, "DELETE /aenv/v1/checkpoints/{id}", "/aenv/v1/checkpoints/CHECKPOINT", ""),
    (Make, "PUT /aenv/v1/runs/{run}/lease", "/aenv/v1/runs/one/lease", r#"{"seconds": 900}"#),
    (List, "GET /aenv/v1/runs/{run}", "/aenv/v1/runs/one", ""),
    (Make, "DELETE /aenv/v1/runs/{run}/lease", "/aenv/v1/runs/one/lease", ""),
    (Make, "POST /aenv/v1/runs/{run}/pause", "/aenv/v1/runs/one/pause", ""),
    (Make, "DELETE /aenv/v1/runs/{run}", "/aenv/v1/runs/one", ""),

    (List, "GET /templates", "/templates", ""),
    (List, "GET /v2/templates", "/v2/templates", ""),
    (List, "GET /snapshots", "/snapshots?sandboxID=SANDBOX", ""),
    (Read, "GET /v2/templates/{id}", "/v2/templates/TEMPLATE", ""),
    (Read, "GET /templates/aliases/{name}", "/templates/aliases/app", ""),
    (Read, "GET /templates/{id}/tags", "/templates/TEMPLATE/tags", ""),
    (Read, "GET /templates/{id}/builds", "/templates/TEMPLATE/builds", ""),
    (Read, "GET /templates/{id}/builds/{build}/status", "/templates/TEMPLATE/builds/BUILT/status", ""),
    (Read, "GET /aenv/v1/builds/{id}", "/aenv/v1/builds/BUILT", ""),
    (Read, "GET /aenv/v1/contexts/{digest}", "/aenv/v1/contexts/abc", ""),
    (Read, "GET /aenv/v1/templates/{name}/level", "/aenv/v1/templates/ours%2Fapp/level", ""),
    (Use, "PATCH /v2/templates/{id}", "/v2/templates/TEMPLATE", r#"{"public": false}"#),
    (Use, "POST /templates/tags", "/templates/tags", r#"{"target": "TEMPLATE", "tags": ["v2"]}"#),
    (Use, "DELETE /templates/tags", "/templates/tags", r#"{"name": "TEMPLATE", "tags": ["v2"]}"#),
    (Use, "PUT /aenv/v1/templates/{name}/expiry", "/aenv/v1/templates/TEMPLATE/expiry", r#"{"expiry": "never"}"#),
    (Use, "POST /aenv/v1/templates/{name}/prefetch", "/aenv/v1/templates/TEMPLATE/prefetch", ""),
    (Use, "GET /aenv/v1/templates/{name}/export", "/aenv/v1/templates/TEMPLATE/export", ""),
    (Use, "POST /aenv/v1/pushes", "/aenv/v1/pushes", r#"{"template": "TEMPLATE", "image": "127.0.0.1:5000/app"}"#),
    (Use, "POST /v2/templates/{id}/builds/{build}", "/v2/templates/app/builds/WAITING", r#"{"fromTemplate": "absent"}"#),
    (Use, "DELETE /aenv/v1/builds/{id}", "/aenv/v1/builds/WAITING", ""),
    (Make, "GET /templates/{id}/files/{hash}", "/templates/TEMPLATE/files/abc", ""),
    (Signed, "PUT /aenv/v1/uploads/{hash}", "/aenv/v1/uploads/abc", ""),
    (Make, "PUT /aenv/v1/contexts/{digest}", "/aenv/v1/contexts/abc", ""),
    (Make, "POST /v3/templates", "/v3/templates", r#"{"name": "app"}"#),
    (Make, "POST /aenv/v1/builds", "/aenv/v1/builds", r#"{"name": "app", "dockerfile": "FROM tiny", "lazy": true}"#),
    (Make, "POST /aenv/v1/pulls", "/aenv/v1/pulls", r#"{"name": "app", "image": "127.0.0.1:5000/absent"}"#),
    (Make, "POST /aenv/v1/imports", "/aenv/v1/imports?name=saved", "no snapshot"),

    (List, "GET /secrets", "/secrets", ""),
    (Read, "GET /secrets/{id}", "/secrets/SECRET", ""),
    (Use, "POST /secrets/{id}", "/secrets/token", r#"{"value": "new"}"#),
    (Make, "POST /secrets", "/secrets", r#"{"name": "another", "value": "v"}"#),
    (List, "GET /volumes", "/volumes", ""),
    (Use, "GET /volumes/{id}", "/volumes/VOLUME", ""),
    (Make, "POST /volumes", "/volumes", r#"{"name": "another"}"#),
    (Token, "PUT /volumecontent/{id}/file", "/volumecontent/VOLUME/file?path=/file", "text"),
    (Token, "GET /volumecontent/{id}/file", "/volumecontent/VOLUME/file?path=/file", ""),
    (Token, "POST /volumecontent/{id}/dir", "/volumecontent/VOLUME/dir?path=/dir", ""),
    (Token, "GET /volumecontent/{id}/dir", "/volumecontent/VOLUME/dir?path=/", ""),
    (Token, "GET /volumecontent/{id}/path", "/volumecontent/VOLUME/path?path=/file", ""),
    (Token, "PATCH /volumecontent/{id}/path", "/volumecontent/VOLUME/path?path=/file", r#"{"uid": 0}"#),
    (Token, "DELETE /volumecontent/{id}/path", "/volumecontent/VOLUME/path?path=/file", ""),

    (Use, "DELETE /sandboxes/{id}", "/sandboxes/SANDBOX", ""),
    (Use, "DELETE /templates/{id}", "/templates/TEMPLATE", ""),
    (Use, "DELETE /secrets/{id}", "/secrets/SECRET", ""),
    (Use, "DELETE /volumes/{id}", "/volumes/VOLUME", ""),
];
