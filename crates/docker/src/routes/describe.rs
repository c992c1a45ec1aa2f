//! A container as `docker inspect` and `docker ps` show it.

use std::sync::atomic::Ordering::Relaxed;

use aenv_types::{Time, now};
use axum::Json;
use axum::extract::State;
use regex_lite::Regex;
use serde_json::{Value, json};

use super::{Named, Shared};
use crate::container::{self, Container, Phase};
use crate::error::{Error, Result};
use crate::options::Query;
use crate::ports::{self, Published};
use crate::spec::HOSTNAME;

fn status(container: &Container, state: &container::State) -> &'static str {
    match state.phase {
        Phase::Created => "created",
        Phase::Running if container.is_paused.load(Relaxed) => "paused",
        Phase::Running => "running",
        _ if state.fault.is_some() => "dead",
        Phase::Exited => "exited",
        Phase::Removed => "removing",
    }
}

pub async fn inspect(Named(container): Named, query: Query) -> Result<Json<Value>> {
    query.refuse_rest(&[])?;
    let (spec, state) = (&container.spec, container.state());
    let (status, words, is_running) =
        (status(&container, &state), spec.main_words(), state.phase == Phase::Running);
    let time = |time: Option<Time>| time.map_or(json!("0001-01-01T00:00:00Z"), |it| json!(it));
    let (mut config, mut host) =
        (json!(spec.config.clone().with(&spec.defaults)), json!(spec.host));
    config["Hostname"] = HOSTNAME.into();
    // docker-py reads a container's log only if it has this driver.
    host["LogConfig"] = json!({"Type": "json-file", "Config": {}});
    Ok(Json(json!({
        "Id": container.id(),
        "Name": format!("/{}", container.name),
        "Created": spec.created,
        "Path": words.first(),
        "Args": words.get(1..),
        "Image": spec.image_id,
        "Platform": "linux",
        "State": {
            "Status": status,
            "Running": is_running,
            "Paused": status == "paused",
            "Restarting": false,
            "OOMKilled": state.out_of_memory,
            "Dead": status == "dead",
            "Pid": if is_running { state.pid } else { 0 },
            "ExitCode": if state.fault.is_some() { -1 } else { state.exit_code },
            "Error": state.fault.unwrap_or_default(),
            "StartedAt": time(state.started_at),
            "FinishedAt": time(state.finished_at),
        },
        "RestartCount": 0,
        "Config": config,
        "HostConfig": host,
        "Mounts": [],
        "NetworkSettings": {"Ports": ports::bindings(&state.ports), "Networks": {}},
    })))
}

fn since(time: Option<Time>) -> String {
    match (now() - time.unwrap_or_default()).num_seconds().max(0) {
        seconds @ ..120 => format!("{seconds} seconds"),
        seconds @ ..7200 => format!("{} minutes", seconds / 60),
        seconds => format!("{} hours", seconds / 3600),
    }
}

fn summary(container: &Container) -> Value {
    let (spec, state) = (&container.spec, container.state());
    let status = status(container, &state);
    let words = match status {
        "running" => format!("Up {}", since(state.started_at)),
        "paused" => format!("Up {} (Paused)", since(state.started_at)),
        "exited" => format!("Exited ({}) {} ago", state.exit_code, since(state.finished_at)),
        other => other[..1].to_uppercase() + &other[1..],
    };
    let port = |Published { address, port }: &Published| json!({"IP": address.ip(), "PublicPort": address.port(), "PrivatePort": port, "Type": "tcp"});
    json!({
        "Id": container.id(),
        "Names": [format!("/{}", container.name)],
        "Image": spec.config.image,
        "ImageID": spec.image_id,
        "Command": spec.main_words().join(" "),
        "Created": spec.created.timestamp(),
        "Labels": spec.config.labels,
        "State": status,
        "Status": words,
        "Ports": Vec::from_iter(state.ports.iter().map(port)),
        "Mounts": [],
    })
}

pub async fn list(State(engine): Shared, mut query: Query) -> Result<Json<Vec<Value>>> {
    let filters = query.filters(&["ancestor", "exited", "id", "label", "name", "status"])?;
    let limit =
        query.number::<i64>("limit")?.and_then(|it| usize::try_from(it).ok()).filter(|it| *it > 0);
    let all = query.flag("all") || limit.is_some() || filters.contains_key("status");
    query.refuse_rest(&[])?;
    let of = |name: &str| filters.get(name).map_or(&[][..], Vec::as_slice);
    let names = of("name")
        .iter()
        .map(|it| Regex::new(it).map_err(Error::invalid))
        .collect::<Result<Vec<_>>>()?;
    let mut ancestors = Vec::new();
    for name in of("ancestor") {
        ancestors.push(engine.images.find(name).await.map(|it| it.id()).unwrap_or_default());
    }
    let matches = |container: &Container| {
        let (state, labels) = (container.state(), &container.spec.config.labels);
        let any = |wanted: &[String], holds: &dyn Fn(&str) -> bool| {
            wanted.is_empty() || wanted.iter().any(|it| holds(it))
        };
        let has_label = |label: &String| match label.split_once('=') {
            Some((key, value)) => labels.get(key).is_some_and(|it| it == value),
            None => labels.contains_key(label),
        };
        let is_named = |it: &Regex| {
            it.is_match(&container.name) || it.is_match(&format!("/{}", container.name))
        };
        (all || state.phase == Phase::Running)
            && of("label").iter().all(has_label)
            && (names.is_empty() || names.iter().any(is_named))
            && any(of("id"), &|start| container.id().starts_with(start))
            && any(of("status"), &|wanted| wanted == status(container, &state))
            && any(of("exited"), &|code| {
                state.phase == Phase::Exited && code == state.exit_code.to_string()
            })
            && any(&ancestors, &|id| id == container.spec.image_id)
    };
    let found = engine.containers.list().await?;
    Ok(Json(
        found
            .iter()
            .filter(|it| matches(it))
            .take(limit.unwrap_or(usize::MAX))
            .map(|it| summary(it))
            .collect(),
    ))
}
