//! Many teams on one server.

mod generated;
mod images;
mod keys;
mod limits;
mod logs;
mod network;
mod quotas;
mod routes;
mod templates;
mod walk;

use aenv_client::{Client, Error, Method};
use aenv_harness::{Seed, Server};
use aenv_types::access::{IssuedKey, NewKey, Role};
use aenv_types::build::{BuildRequest, Failure, Tally};
use serde_json::Value;

/// One on which every team can start `tiny`.
async fn server(flags: &[&str]) -> Server {
    let server = Server::with(Seed::Tiny, flags).await;
    server.share_template("tiny", true).await.unwrap();
    server
}

async fn key(server: &Server, team: &str, role: Role) -> IssuedKey {
    let new = NewKey { team: team.parse().unwrap(), role, name: String::new() };
    server.create_key(&new).await.unwrap()
}

pub async fn user(server: &Server, team: &str) -> Client {
    Client::new(server.url(), &key(server, team, Role::User).await.key).unwrap()
}

pub async fn set_team(server: &Server, team: &str, settings: Value) {
    let settings = serde_json::from_value(settings).unwrap();
    server.set_team(&team.parse().unwrap(), &settings).await.unwrap();
}

async fn post(client: &Client, path: &str, body: Value) -> Result<Value, Error> {
    Ok(client.request(Method::POST, path, Some(&body)).await?.1)
}

/// Unless the Dockerfile has a step to run, it boots nothing.
fn recipe(name: &str, dockerfile: &str) -> BuildRequest {
    let (name, dockerfile) = (name.into(), dockerfile.into());
    BuildRequest { name, dockerfile, memory_mib: Some(256), lazy: true, ..BuildRequest::default() }
}

async fn build(client: &Client, request: &BuildRequest) -> Result<Tally, Failure> {
    let started = client.start_build(request).await.unwrap();
    client.follow_build(&started.build, |_| {}).await.unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, status: u16, words: &str) {
    let error = result.unwrap_err();
    assert!(error.status().unwrap() == status && error.message().contains(words), "{error:?}");
}
