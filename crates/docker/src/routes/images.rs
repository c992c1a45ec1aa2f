//! The routes about images, but for builds.

use std::collections::BTreeMap;

use aenv_client::Method;
use aenv_dockerfile::{Action, Dockerfile, Scope, Settings};
use aenv_registry::Reference;
use aenv_types::build::glob;
use aenv_types::pull::{Credentials, LayerStage, PullEvent, PullRequest};
use aenv_types::{Blame, Defaults};
use axum::Json;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use base64::prelude::*;
use bytes::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Shared;
use super::progress::{Progress, report};
use crate::error::{Error, Result, patiently};
use crate::images::{Image, Images, familiar, reference};
use crate::options::{Query, read_json, refuse_fields};
use crate::spec::Config;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Login {
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Password")]
    password: String,
}

impl Login {
    pub fn credentials(self) -> Option<Credentials> {
        (!self.username.is_empty())
            .then_some(Credentials { username: self.username, password: self.password })
    }
}

/// Reads a header that holds JSON in base64.
pub fn encoded<T: DeserializeOwned>(headers: &HeaderMap, name: &str) -> Result<T> {
    let text = headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text.trim_end_matches('='));
    // The parser's words might quote a password.
    bytes
        .ok()
        .and_then(|it| read_json(&it).ok())
        .ok_or_else(|| Error::invalid(format!("{name} is not JSON in base64")))
}

/// Joins the two parameters that make a name.
fn asked_name(query: &mut Query, repository: &str) -> Result<Option<Reference>> {
    let tag = query
        .text("tag")
        .map(|tag| if tag.contains(':') { format!("@{tag}") } else { format!(":{tag}") });
    query.text(repository).map(|name| reference(&(name + &tag.unwrap_or_default()))).transpose()
}

/// What a list and an inspection have in common.
fn describe(names: &[Image]) -> Value {
    let (digests, tags): (Vec<_>, Vec<_>) =
        names.iter().filter_map(Image::name).partition(|it| it.contains('@'));
    // Layers are shared and load on demand, so an image has no size of its own.
    json!({"Id": names[0].id(), "RepoTags": tags, "RepoDigests": digests, "Size": 0})
}

pub async fn list(State(engine): Shared, mut query: Query) -> Result<Json<Vec<Value>>> {
    let mut filters = query.filters(&["dangling", "reference"])?;
    let patterns = [filters.remove("reference").unwrap_or_default(), query.all("filter")].concat();
    let dangling =
        filters.get("dangling").and_then(|it| it.last()).map(|it| it == "true" || it == "1");
    query.refuse_rest(&["all", "digests", "only_ids", "shared-size", "manifests"])?;
    let mut by_id = BTreeMap::<_, Vec<_>>::new();
    for image in engine.images.list(None).await? {
        let name = image.name().unwrap_or_default();
        let repository = name.rsplit_once(':').unwrap_or_default().0;
        if patterns.is_empty()
            || patterns.iter().any(|it| glob::matches(it, &name) || glob::matches(it, repository))
        {
            by_id.entry(image.id()).or_default().push(image);
        }
    }
    let mut all = Vec::from_iter(by_id.into_values());
    all.retain(|names| {
        dangling.is_none_or(|wanted| wanted == names.iter().all(|it| it.name().is_none()))
    });
    all.sort_by_key(|names| std::cmp::Reverse(names[0].info.created_at));
    let summary = |names: &Vec<Image>| {
        let mut summary = describe(names);
        summary["Created"] = names[0].info.created_at.timestamp().into();
        summary
    };
    Ok(Json(all.iter().map(summary).collect()))
}

fn name_before<'a>(path: &'a str, action: &str) -> Result<&'a str> {
    let unknown = || Error {
        status: StatusCode::NOT_IMPLEMENTED,
        ..Error::unsupported(format!("/images/{path}"))
    };
    path.strip_suffix(action).ok_or_else(unknown)
}

pub async fn inspect(
    State(engine): Shared,
    Path(path): Path<String>,
    query: Query,
) -> Result<Json<Value>> {
    query.refuse_rest(&["manifests"])?;
    let names = engine.images.names(name_before(&path, "/json")?).await?;
    let (mut image, info) = (describe(&names), &names[0].info);
    image["Created"] = json!(info.created_at);
    image["Config"] = json!(Config::default().with(&info.defaults));
    (image["Os"], image["Architecture"]) = ("linux".into(), "amd64".into());
    Ok(Json(image))
}

pub async fn tag(
    State(engine): Shared,
    Path(path): Path<String>,
    mut query: Query,
) -> Result<StatusCode> {
    let image = engine.images.find(name_before(&path, "/tag")?).await?;
    let name =
        asked_name(&mut query, "repo")?.ok_or_else(|| Error::invalid("`repo` is missing"))?;
    query.refuse_rest(&["force"])?;
    engine.images.add(&image.info.name, Some(&name), None).await?;
    if image.name().is_none() {
        engine.images.client.delete_template(&image.info.name).await?;
    }
    Ok(StatusCode::CREATED)
}

/// A container does not need its image, so it is no obstacle.
pub async fn remove(
    State(engine): Shared,
    Path(text): Path<String>,
    mut query: Query,
) -> Result<Json<Vec<Value>>> {
    let (names, force) = (engine.images.names(&text).await?, query.flag("force"));
    query.refuse_rest(&["noprune"])?;
    if names.len() > 1 && !force {
        return Err(Error::conflict(format!(
            "unable to delete {text} (must be forced): the image has several names"
        )));
    }
    let mut removed = Vec::new();
    for image in names {
        // Without a tag, all of the template's would go.
        let tag = if image.info.name.contains(':') { "" } else { ":default" };
        engine.images.client.delete_template(&format!("{}{tag}", image.info.name)).await?;
        removed.push(
            image.name().map_or(json!({"Deleted": image.id()}), |name| json!({"Untagged": name})),
        );
    }
    Ok(Json(removed))
}

pub async fn pull(State(engine): Shared, mut query: Query, headers: HeaderMap) -> Result<Response> {
    let name = asked_name(&mut query, "fromImage")?;
    query.check_platform()?;
    query.refuse_rest(&[])?;
    let name = name.ok_or_else(|| Error::invalid("`fromImage` is missing"))?;
    let login = encoded::<Login>(&headers, "x-registry-auth")?.credentials();
    report(|progress| async move { pull_image(&engine.images, &name, login, &progress).await })
        .await
}

pub async fn pull_image(
    images: &Images,
    name: &Reference,
    credentials: Option<Credentials>,
    progress: &Progress,
) -> Result<()> {
    let request = PullRequest {
        image: name.to_string(),
        name: name.local_name(),
        cpus: Some(images.size.cpus),
        memory_mib: Some(images.size.memory_mib),
        credentials,
        ..PullRequest::default()
    };
    let show = |event: &PullEvent| match event {
        PullEvent::Resolved { .. } => {
            progress.say(json!({"status": format!("Pulling from {}", name.repository)}))
        }
        PullEvent::Layer { index, stage: LayerStage::Converted | LayerStage::Reused, .. } => {
            progress.say(json!({"status": "Pull complete", "id": format!("layer {}", index + 1)}));
        }
        _ => {}
    };
    patiently(|| images.client.pull(&request, show)).await.map_err(|error| {
        match error.refusal() {
            Some(it) if it.status == StatusCode::OK && it.fault == Some(Blame::Caller) => {
                Error::missing(format!("No such image: {}", Error::from(error)))
            }
            _ => error.into(),
        }
    })?;
    progress
        .say(json!({"status": format!("Status: Downloaded newer image for {}", familiar(name))}));
    Ok(())
}

/// Applies Dockerfile instructions that change no file.
fn changed(defaults: Defaults, changes: &[String]) -> Result<Defaults> {
    let file = Dockerfile::parse(&format!("FROM scratch\n{}", changes.join("\n")));
    let plan = file
        .and_then(|file| file.plan(None, &BTreeMap::new()))
        .map_err(|it| Error::invalid(it.problem))?;
    let [stage] = &plan.stages[..] else {
        return Err(Error::invalid("FROM is not a valid change"));
    };
    let mut scope = Scope::new(&plan, stage, Settings { defaults, ..Settings::default() })
        .map_err(Error::invalid)?;
    for step in &stage.steps {
        if !matches!(
            scope.apply(step).map_err(Error::invalid)?,
            Action::Nothing | Action::MakeDirectory(_)
        ) {
            return Err(Error::unsupported(format!("the change `{}`", step.text)));
        }
    }
    Ok(scope.settings.defaults)
}

pub async fn commit(
    State(engine): Shared,
    mut query: Query,
    body: Bytes,
) -> Result<(StatusCode, Json<Value>)> {
    let container = engine.containers.find(&query.text("container").unwrap_or_default()).await?;
    let (name, changes, config) =
        (asked_name(&mut query, "repo")?, query.all("changes"), read_json::<Config>(&body)?);
    // The first two are for the history of an image, which a template does not have.
    query.refuse_rest(&["author", "comment", "pause"])?;
    refuse_fields(&config.others, |_, _| false)?;
    let defaults = changed(config.over(container.spec.defaults.clone())?, &changes)?;
    let disk_only = json!({"memory": false});
    let snapshot =
        patiently(|| container.sandbox.request(Method::POST, "/snapshots", Some(&disk_only)))
            .await?;
    let snapshot = snapshot["snapshotID"].as_str().unwrap_or_default();
    let image = engine.images.add(snapshot, name.as_ref(), Some(defaults)).await;
    engine.images.client.delete_template(snapshot).await?;
    Ok((StatusCode::CREATED, Json(json!({"Id": image?.id()}))))
}
