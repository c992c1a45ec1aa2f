//! The whole product, as users meet it: real servers, real guests, real SDKs.
#![allow(clippy::unwrap_used, reason = "a failure here is a failure of the test")]

mod builds;
mod cli;
mod commands;
mod host;
mod images;
mod lab;
mod lifecycle;
mod network;
mod ports;
mod refusals;
mod registries;
mod sdk;
mod storage;
mod volumes;

/// For requests that the client crate would not make.
fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}
