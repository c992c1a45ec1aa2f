//! The commands that the host runs in a guest that has just booted.

mod command;
mod systemd;

use std::time::Duration;

use aenv_types::Startup;
use aenv_types::connect::START_TAG;
use serde_json::{Value, json};

use self::command::printable;
use super::agent::START_LIMIT;
use super::{AgentError, Guest};

const READY_LIMIT: Duration = Duration::from_secs(600);
const READY_EVERY: Duration = Duration::from_secs(1);
const LAST_OUTPUT_BYTES: usize = 1000;

/// As the SDKs run it, or as in a Dockerfile's exec form if it is a JSON list.
fn process(command: &str, Startup { env, .. }: &Startup) -> Value {
    match serde_json::from_str::<Vec<String>>(command).as_deref() {
        Ok([program, args @ ..]) => json!({"cmd": program, "args": args, "envs": env}),
        _ => json!({"cmd": "/bin/bash", "args": ["-l", "-c", command], "envs": env}),
    }
}

fn keep_last(kept: &mut Vec<u8>, bytes: &[u8]) {
    kept.extend_from_slice(bytes);
    kept.drain(..kept.len().saturating_sub(LAST_OUTPUT_BYTES));
}

fn failure(what: &str, output: &[u8]) -> AgentError {
    let output = printable(&String::from_utf8_lossy(output));
    let output = if output.is_empty() { output } else { format!("; its last output: {output}") };
    AgentError::Startup(format!("{what}{output}"))
}

impl Guest {
    /// Starts the template's own services, if it has any.
    pub(super) async fn launch_services(&self) -> Result<(), AgentError> {
        let startup = self.defaults.startup.as_ref();
        let Some(startup) = startup.filter(|startup| !startup.command.is_empty()) else {
            return Ok(());
        };
        if let Some(words) = startup.init() {
            return self.launch_systemd(&words).await;
        }
        let call = json!({"process": process(&startup.command, startup), "stdin": false, "tag": START_TAG});
        match tokio::time::timeout(START_LIMIT, self.events("Start", call, None)).await {
            Ok(Err(AgentError::Failed(why))) => {
                Err(failure(&format!("the start command failed: {why}"), &[]))
            }
            started => started.map_err(|_| AgentError::Silent(START_LIMIT))?.map(drop),
        }
    }

    /// Waits until the template's services are ready. It fails as soon as the start command does.
    pub(crate) async fn wait_for_services(&self) -> Result<(), AgentError> {
        let startup = self.defaults.startup.as_ref();
        if startup.is_some_and(|startup| startup.init().is_some()) {
            self.wait_for_systemd().await?;
        }
        let Some(startup) = startup.filter(|startup| !startup.ready.is_empty()) else {
            return Ok(());
        };
        let mut output = Vec::new();
        let ready = async {
            let ready = process(&startup.ready, startup);
            loop {
                let mut this_try = Vec::new();
                let on_output = |_, bytes: &[u8]| keep_last(&mut this_try, bytes);
                if self.run_to_end(ready.clone(), None, on_output).await?.is_none() {
                    return Ok(());
                }
                output = this_try;
                tokio::time::sleep(READY_EVERY).await;
            }
        };
        let waited = tokio::select! {
            biased;
            Some(error) = self.failure_of_start() => return Err(error),
            waited = tokio::time::timeout(READY_LIMIT, ready) => waited,
        };
        let limit = READY_LIMIT.as_secs();
        waited.map_err(|_| {
            failure(&format!("the ready command still fails after {limit} s"), &output)
        })?
    }

    async fn failure_of_start(&self) -> Option<AgentError> {
        let events = self.events("Connect", json!({"process": {"tag": START_TAG}}), None);
        let mut output = Vec::new();
        let ended = events.await.ok()?.until_end(|_, bytes| keep_last(&mut output, bytes));
        let how = ended.await.ok()??;
        Some(failure(&format!("the start command ended with {how}"), &output))
    }

    /// Runs an empty command, so that what any command reads is in memory.
    pub(crate) async fn warm_up(&self) -> Result<(), AgentError> {
        // An image with no shell has nothing to warm.
        match self.run(&["true"], START_LIMIT).await {
            Err(AgentError::Failed(_)) => Ok(()),
            other => other.map(drop),
        }
    }

    /// Whether a command would find the program `name`. An image with no shell finds none.
    pub(crate) async fn has_program(&self, name: &str) -> Result<bool, AgentError> {
        match self.run(&["command -v \"$0\"", name], START_LIMIT).await {
            Err(AgentError::Failed(_)) => Ok(false),
            other => other,
        }
    }

    /// Runs a script and its arguments as the SDKs would, and says whether it exited with 0.
    pub(super) async fn run(&self, script: &[&str], limit: Duration) -> Result<bool, AgentError> {
        let process = json!({"cmd": "/bin/bash", "args": ([&["-l", "-c"], script].concat())});
        let ended = tokio::time::timeout(limit, self.run_to_end(process, None, |_, _| {})).await;
        Ok(ended.map_err(|_| AgentError::Silent(limit))??.is_none())
    }
}
