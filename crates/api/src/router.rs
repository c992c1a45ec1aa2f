//! The table of routes, from which the OpenAPI document is made too.

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::routing::get;
use axum::{Json, Router, middleware};
use utoipa::openapi::security::{ApiKey, ApiKeyValue, SecurityRequirement, SecurityScheme};
use utoipa::openapi::security::{Http, HttpAuthScheme};
use utoipa::openapi::{Content, OpenApi, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::ApiError;
use crate::{Api, auth, e2b, own};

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
    e2b::routes().merge(own::routes())
}

/// Those that need no API key.
fn open() -> Routes {
    Routes::new()
        .routes(routes!(own::health))
        .merge(e2b::volume_content::routes())
        .merge(e2b::uploads::open_routes())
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

pub(crate) fn build(api: &Arc<Api>) -> Router {
    let key = middleware::from_fn_with_state(Arc::clone(api), auth::require_key);
    Router::from(keyed())
        .route_layer(key)
        .merge(Router::from(open()))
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
        .with_state(Arc::clone(api))
}
