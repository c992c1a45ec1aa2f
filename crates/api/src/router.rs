//! The table of routes, from which the OpenAPI document is made too.

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::routing::{MethodFilter, get};
use axum::{Json, Router, middleware};
use utoipa::openapi::security::{ApiKey, ApiKeyValue, SecurityRequirement, SecurityScheme};
use utoipa::openapi::security::{Http, HttpAuthScheme};
use utoipa::openapi::{Content, OpenApi, PathItem, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::ApiError;
use crate::{Api, Limits, auth, dashboard, e2b, limits, own};

pub(crate) type Routes = OpenApiRouter<Arc<Api>>;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(
        title = "aenv",
        description = "E2B's control plane, and aenv's own routes under `/aenv/`."
    ),
    components(schemas(ApiError))
)]
struct Document;

fn keyed() -> Routes {
    e2b::routes().merge(own::routes()).merge(nodeless())
}

/// Those that need only the catalog, and that a gateway so answers itself.
pub(crate) fn nodeless<S: Clone + Send + Sync + 'static>() -> OpenApiRouter<S> {
    let own = own::access::routes().merge(own::ends::routes()).merge(own::nodes::routes());
    own.merge(own::trees::routes()).merge(e2b::list::routes())
}

/// The paths and methods of all others that need a key, and of those that need none.
pub(crate) fn of_nodes() -> [Vec<(String, MethodFilter)>; 2] {
    [e2b::routes().merge(own::routes()), e2b::volume_content::routes()].map(|routes| {
        let paths = routes.into_openapi().paths.paths.into_iter();
        let methods = |item: PathItem| {
            let all = [
                (item.get, MethodFilter::GET),
                (item.put, MethodFilter::PUT),
                (item.post, MethodFilter::POST),
                (item.patch, MethodFilter::PATCH),
                (item.delete, MethodFilter::DELETE),
            ];
            all.into_iter().filter_map(|(it, method)| it.and(Some(method))).reduce(MethodFilter::or)
        };
        paths.filter_map(|(path, item)| Some((path, methods(item)?))).collect()
    })
}

/// Those that need no API key.
fn open() -> Routes {
    Routes::new().routes(routes!(own::health)).merge(e2b::volume_content::routes())
}

pub fn openapi() -> OpenApi {
    let mut document = <Document as utoipa::OpenApi>::openapi();
    document.merge(keyed().merge(open()).into_openapi());
    let key = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new(auth::KEY_HEADER)));
    document.components.get_or_insert_default().add_security_scheme("key", key);
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("volumeToken", token);
    document.security = Some(vec![SecurityRequirement::new("key", [""; 0])]);

    let body = Content::new(Some(Ref::from_schema_name("Error")));
    let refusal =
        ResponseBuilder::new().description("A refusal").content("application/json", body).build();
    for path in document.paths.paths.values_mut() {
        let operations =
            [&mut path.get, &mut path.put, &mut path.post, &mut path.patch, &mut path.delete];
        for operation in operations.into_iter().flatten() {
            operation.responses.responses.insert("default".into(), refusal.clone().into());
        }
    }
    document
}

/// `guard` gives the routes that need a key their caller.
pub(crate) fn build(
    api: &Arc<Api>,
    guard: impl FnOnce(Router<Arc<Api>>) -> Router<Arc<Api>>,
) -> Router {
    let routes = guard(keyed().into()).merge(Router::from(open()));
    finish(routes.with_state(Arc::clone(api)), api.limits)
}

pub(crate) fn finish(routes: Router, limits: Limits) -> Router {
    routes
        .merge(dashboard::routes())
        .route("/openapi.json", get(async || Json(openapi())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{} does not take {method}", uri.path()),
            )
        })
        .fallback(async |method: Method, uri: Uri| {
            ApiError::new(
                StatusCode::NOT_FOUND,
                format!("aenv has no route {method} {}", uri.path()),
            )
        })
        .layer(middleware::map_request_with_state(limits.patience, limits::impatient))
}
