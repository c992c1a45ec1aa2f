//! Servers, disk daemons, VMMs and hosts that die.

mod adoption;
mod faults;
mod fixture;
pub mod model;
mod power;

use aenv_client::{Client, Command, Event, Method, Process, Sandbox};
use aenv_harness::Server;
use serde_json::Value;

/// Starts a command that has no deadline, and waits for its first output.
pub async fn started(sandbox: &Sandbox, script: &str) -> Process {
    let mut process = sandbox.start(&Command::shell(script)).await.unwrap();
    assert!(matches!(process.next().await.unwrap(), Event::Stdout(_)));
    process
}

/// The record of its end, if it has ended.
async fn end_of(server: &Client, sandbox: &Sandbox) -> Option<Value> {
    let path = format!("/aenv/v1/ends/{}", sandbox.id());
    server.request(Method::GET, &path, None).await.ok().map(|(_, ended)| ended)
}

pub async fn assert_lost(server: &Client, sandbox: &Sandbox, words: &str) {
    let mut ended = None;
    aenv_harness::eventually("it has ended", async || {
        ended = end_of(server, sandbox).await;
        ended.is_some()
    })
    .await;
    let ended = ended.unwrap();
    assert_eq!(ended["cause"], "platform_fault", "{ended}");
    assert!(ended["detail"].as_str().unwrap().contains(words), "{ended}");
}

/// Stops the server, and fails the test if the host is not as it was.
fn assert_stops_clean(server: &mut Server) {
    server.stop();
    assert_eq!(server.leftovers(), [""; 0]);
    assert_eq!(links(), 0);
}

/// Each has a network namespace at its other end.
fn links() -> usize {
    std::fs::read_to_string("/proc/thread-self/net/dev").unwrap().matches("aenv").count()
}
