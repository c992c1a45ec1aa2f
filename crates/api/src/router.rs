//! The table of routes, from which the OpenAPI document is made too.

use axum::http::{Method, StatusCode, Uri};
use axum::routing::{MethodFilter, MethodRouter, get};
use axum::{Json, Router, middleware};
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{
    ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityRequirement, SecurityScheme,
};
use utoipa::openapi::{Content, OpenApi, PathItem, Ref, ResponseBuilder};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};

use crate::error::ApiError;
use crate::limits::Limits;
use crate::route::Route;
use crate::{auth, dashboard, e2b, limits, own};

#[derive(utoipa::OpenApi)]
#[openapi(
    info(
        title = "aenv",
        description = "E2B's control plane, and aenv's own routes under `/aenv/`."
    ),
    components(schemas(ApiError))
)]
struct Document;

fn table() -> impl Iterator<Item = (Route, UtoipaMethodRouter)> {
    e2b::routes().into_iter().chain(own::routes())
}

fn operations(item: &mut PathItem) -> impl Iterator<Item = (&mut Operation, MethodFilter)> {
    let all = [
        (&mut item.get, MethodFilter::GET),
        (&mut item.put, MethodFilter::PUT),
        (&mut item.post, MethodFilter::POST),
        (&mut item.patch, MethodFilter::PATCH),
        (&mut item.delete, MethodFilter::DELETE),
    ];
    all.into_iter().filter_map(|(operation, method)| Some((operation.as_mut()?, method)))
}

/// The document that `/openapi.json` serves.
pub fn openapi() -> OpenApi {
    let mut document = <Document as utoipa::OpenApi>::openapi();
    document.merge(
        table().fold(OpenApiRouter::new(), |all, (_, route)| all.routes(route)).into_openapi(),
    );
    let key = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new(auth::KEY_HEADER)));
    document.components.get_or_insert_default().add_security_scheme("key", key);
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("volumeToken", token);
    document.security = Some(vec![SecurityRequirement::new("key", [""; 0])]);

    let body = Content::new(Some(Ref::from_schema_name("Error")));
    let refusal =
        ResponseBuilder::new().description("A refusal").content("application/json", body).build();
    for (operation, _) in document.paths.paths.values_mut().flat_map(operations) {
        operation.responses.responses.insert("default".into(), refusal.clone().into());
    }
    document
}

/// Mounts every route, with what `mount` makes of its declaration, its method and its handler.
pub(crate) fn build(
    limits: Limits,
    mount: impl Fn(Route, MethodFilter, MethodRouter) -> MethodRouter,
) -> Router {
    let mut routes = Router::new();
    for (route, (_, paths, handler)) in table() {
        for (path, mut item) in paths.paths {
            for (_, method) in operations(&mut item) {
                routes = routes.route(&path, mount(route, method, handler.clone()));
            }
        }
    }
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn check(value: &Value, document: &Value) {
        assert_ne!(*value, json!({"type": "object"}), "a shape has no fields");
        if let Some(target) = value["$ref"].as_str() {
            assert!(document.pointer(&target[1..]).is_some(), "{target} is not defined");
        }
        let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
        fields.chain(value.as_array().into_iter().flatten()).for_each(|it| check(it, document));
    }

    #[test]
    fn the_document_describes_every_shape_and_every_parameter_of_a_path() {
        let document = json!(super::openapi());
        check(&document, &document);
        for (path, item) in document["paths"].as_object().unwrap() {
            for operation in item.as_object().unwrap().values() {
                let parameters = operation["parameters"].as_array().into_iter().flatten();
                let named = parameters
                    .filter(|it| it["in"] == "path")
                    .map(|it| format!("{{{}}}", it["name"].as_str().unwrap()));
                assert!(named.eq(path.split('/').filter(|part| part.starts_with('{'))), "{path}");
            }
        }
    }
}
