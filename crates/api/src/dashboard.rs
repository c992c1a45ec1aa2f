//! The dashboard's files. They hold no data: the page asks for a key, and calls the API with it.

use axum::Router;
use axum::http::header;
use axum::response::Redirect;
use axum::routing::get;

/// No script but our files, and no text ever becomes markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! scripts {
    ($($name:literal),*) => {
        [$((concat!($name, ".js"), "text/javascript", include_str!(concat!("../dashboard/", $name, ".js")))),*]
    };
}

pub(crate) fn routes() -> Router {
    let page = [
        ("", "text/html", include_str!("../dashboard/index.html")),
        ("style.css", "text/css", include_str!("../dashboard/style.css")),
    ];
    let scripts = scripts!(
        "api",
        "app",
        "dom",
        "latency",
        "node",
        "sandbox",
        "sandboxes",
        "screen",
        "templates",
        "terminal",
        "tree"
    );
    let start = Router::new().route("/dashboard", get(async || Redirect::permanent("/dashboard/")));
    page.into_iter().chain(scripts).fold(start, |routes, (name, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, format!("{kind}; charset=utf-8")),
            (header::CONTENT_SECURITY_POLICY, POLICY.to_owned()),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
            (header::CACHE_CONTROL, "no-cache".to_owned()),
        ];
        routes.route(&format!("/dashboard/{name}"), get(async move || (headers, text)))
    })
}
