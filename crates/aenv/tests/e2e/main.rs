//! The whole product, as users meet it: real servers, real guests, real SDKs.
#![allow(clippy::unwrap_used, reason = "a failure here is a failure of the test")]

mod admission;
mod builds;
mod checkpoints;
mod cli;
mod cluster;
mod commands;
mod confinement;
mod copies;
mod dashboard;
mod docker;
mod drives;
mod ends;
mod engine;
mod forwards;
mod from_image;
mod gvisor;
mod history;
mod host;
mod images;
mod lab;
mod lifecycle;
mod manual;
mod memory;
mod mirrors;
mod network;
mod pools;
mod ports;
mod recovery;
mod refusals;
mod registries;
mod replies;
mod rewards;
mod rl;
mod runs;
mod sdk;
mod sessions;
mod settings;
mod shipping;
mod sleep;
mod storage;
mod teams;
mod volumes;
mod webhooks;

/// For requests that the client crate would not make.
fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

async fn vmm(
    server: &aenv_harness::Server,
    sandbox: &aenv_client::Sandbox,
) -> aenv_types::server::GuestStatus {
    let guests = server.node_status().await.unwrap().guests;
    guests.into_iter().find(|guest| guest.sandbox.as_str() == sandbox.id()).expect("it has a VMM")
}

/// The value of the metric whose line starts with `name`, or zero.
async fn metric(server: &aenv_harness::Server, name: &str) -> f64 {
    let text = server.metrics().await.unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap_or(0.0)
}
