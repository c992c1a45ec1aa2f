//! The dashboard's files. They hold no data: the page asks for a key, and calls the API with it.

use axum::Router;
use axum::http::header;
use axum::response::Redirect;
use axum::routing::get;
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

macro_rules! files {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../dashboard/", $name)))),*] };
}

const PAGE: &str = include_str!("../dashboard/index.html");

/// The page runs no script but our files, and no text ever becomes markup. Inline styles are
/// allowed because xterm.js draws with them.
fn policy() -> String {
    let map = PAGE.split_once(r#"<script type="importmap">"#).and_then(|it| it.1.split_once("</"));
    let map = BASE64_STANDARD.encode(Sha256::digest(map.expect("the page has an import map").0));
    format!(
        "default-src 'none'; script-src 'self' 'sha256-{map}'; style-src 'self' 'unsafe-inline'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
         frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
}

pub(crate) fn routes() -> Router {
    let files = files!(
        "actions.js" "api.js" "app.js" "builds.js" "history.js" "latency.js" "lists.js" "log.js" "nodes.js"
        "output.js" "poll.js" "runs.js" "sandbox.js" "sandboxes.js" "shell.js" "style.css" "terminal.js"
        "tree.js" "ui.js" "vendor/addon-fit.mjs" "vendor/hooks.mjs" "vendor/htm.mjs"
        "vendor/preact.mjs" "vendor/xterm.css" "vendor/xterm.mjs"
    );
    let policy = policy();
    let redirect = get(async || Redirect::temporary("/dashboard/"));
    let start = Router::new().route("/", redirect.clone()).route("/dashboard", redirect);
    files.into_iter().chain([("", PAGE)]).fold(start, |routes, (name, text)| {
        let kind = match name.rsplit_once('.') {
            None => "html",
            Some((_, "css")) => "css",
            Some(_) => "javascript",
        };
        let headers = [
            (header::CONTENT_TYPE, format!("text/{kind}; charset=utf-8")),
            (header::CONTENT_SECURITY_POLICY, policy.clone()),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
            (header::CACHE_CONTROL, "no-cache".to_owned()),
        ];
        routes.route(&format!("/dashboard/{name}"), get(async move || (headers, text)))
    })
}
