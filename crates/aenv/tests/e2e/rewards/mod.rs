//! Whose fault a failure is: no fault of the platform may be scored, and no act of an agent excused.

mod chaos;
mod disturbances;
mod mirror;
mod repeats;
mod services;

use aenv_client::{Client, Method, Sandbox};
use aenv_types::disturbance::{Kind, Reported};
use rustix::process::{Pid, Signal, kill_process};

fn signal(pid: u32, signal: Signal) {
    // A VMM may have ended meanwhile.
    let _ = kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal);
}

/// The kinds of the sandbox's disturbances, oldest first.
pub async fn disturbed(server: &Client, sandbox: &Sandbox) -> Vec<Kind> {
    let path = format!("/aenv/v1/sandboxes/{}/disturbances", sandbox.id());
    let (_, listed) = server.request(Method::GET, &path, None).await.unwrap();
    let listed: Vec<Reported> = serde_json::from_value(listed).unwrap();
    listed.into_iter().map(|it| it.disturbance.kind).collect()
}
