//! The commands that the host runs in a guest that has just booted.

use std::time::{Duration, Instant};

use hyper::Method;
use serde_json::{Value, json};

use super::agent::{START_LIMIT, failed};
use super::{AgentError, Guest};

const READY_LIMIT: Duration = Duration::from_secs(600);
const READY_EVERY: Duration = Duration::from_secs(1);

impl Guest {
    /// Starts the template's own services, if it has any.
    pub(super) async fn launch_services(&self) -> Result<(), AgentError> {
        let Some(startup) = &self.defaults.startup else { return Ok(()) };
        // The script is an argument, so it needs no quoting.
        let detach = r#"(eval "$1") </dev/null >/dev/null 2>&1 &"#;
        self.run(&[detach, "startup", &startup.command], START_LIMIT).await.map(drop)
    }

    pub async fn wait_for_services(&self) -> Result<(), AgentError> {
        let Some(startup) = &self.defaults.startup else { return Ok(()) };
        let start = Instant::now();
        while !self.run(&[&startup.ready], READY_LIMIT).await? {
            if start.elapsed() > READY_LIMIT {
                let limit = READY_LIMIT.as_secs();
                return Err(AgentError::Failed(format!(
                    "the ready command still fails after {limit} s"
                )));
            }
            tokio::time::sleep(READY_EVERY).await;
        }
        Ok(())
    }

    /// Runs an empty command, so that what any command reads is in memory.
    pub async fn warm_up(&self) -> Result<(), AgentError> {
        // An image with no shell has nothing to warm.
        match self.run(&["true"], START_LIMIT).await {
            Err(AgentError::Failed(_)) => Ok(()),
            other => other.map(drop),
        }
    }

    /// Runs a script and its arguments as the SDKs would, and says whether it exited with 0.
    async fn run(&self, script: &[&str], limit: Duration) -> Result<bool, AgentError> {
        let args = [&["-l", "-c"], script].concat();
        let process =
            json!({"process": {"cmd": "/bin/bash", "args": args}, "stdin": false}).to_string();
        let length = u32::try_from(process.len()).map_err(failed)?.to_be_bytes();
        let frame = [&[0][..], &length, process.as_bytes()].concat();
        let (path, kind) = ("/process.Process/Start", "application/connect+json");
        let reply = self.ask(Method::POST, path, kind, frame, limit).await?;

        let mut rest = &reply[..];
        while let Some((&[_, a, b, c, d], after)) = rest.split_first_chunk()
            && let Some((message, after)) =
                after.split_at_checked(u32::from_be_bytes([a, b, c, d]) as usize)
        {
            let message: Value = serde_json::from_slice(message).map_err(failed)?;
            if let Some(end) = message.pointer("/event/end") {
                return Ok(end["exitCode"].as_i64().unwrap_or(0) == 0);
            }
            if let Some(error) = message["error"]["message"].as_str() {
                return Err(AgentError::Failed(format!(
                    "{:.500}",
                    error.escape_debug().to_string()
                )));
            }
            rest = after;
        }
        Err(AgentError::Failed("it did not say how a command ended".into()))
    }
}
