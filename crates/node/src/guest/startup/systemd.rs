//! Booting a template's own systemd, and finding out what of it did not come up.

use aenv_types::agent::{NO_MODULE_LINE, SYSTEMD_PATH};
use hyper::Method;
use serde_json::json;

use super::command::printable;
use super::{READY_EVERY, READY_LIMIT, START_LIMIT, keep_last};
use crate::guest::{AgentError, Guest};

type Result<T> = std::result::Result<T, AgentError>;

impl Guest {
    pub(super) async fn launch_systemd(&self, words: &[String]) -> Result<()> {
        let body = json!(words).to_string().into();
        self.ask(Method::POST, SYSTEMD_PATH, body, START_LIMIT).await.map(drop)
    }

    /// Succeeds once every unit of the boot has started.
    pub(super) async fn wait_for_systemd(&self) -> Result<()> {
        let settled = async {
            loop {
                // It says something else, or nothing, until systemd listens.
                match self.output_as_root("systemctl is-system-running --wait").await?.trim() {
                    "running" => return Ok(true),
                    "degraded" | "maintenance" => return Ok::<_, AgentError>(false),
                    _ => tokio::time::sleep(READY_EVERY / 4).await,
                }
            }
        };
        let problem = match tokio::time::timeout(READY_LIMIT, settled).await {
            Ok(Ok(true)) => return Ok(()),
            Ok(Ok(false)) => None,
            Ok(Err(error)) => return Err(error),
            Err(_) => Some(format!("systemd is still starting after {} s", READY_LIMIT.as_secs())),
        };
        let explained = tokio::time::timeout(START_LIMIT, self.explain(problem)).await;
        Err(AgentError::Startup(explained.map_err(|_| AgentError::Silent(START_LIMIT))??))
    }

    async fn explain(&self, late: Option<String>) -> Result<String> {
        let mut parts = Vec::new();
        if let Some(late) = late {
            let jobs = self.output_as_root("systemctl list-jobs --no-legend").await?;
            parts.push(format!("{late}, with the jobs {}", printable(&jobs)));
        }
        let failed =
            self.output_as_root("systemctl list-units --failed --plain --no-legend").await?;
        for unit in failed.lines().filter_map(|line| line.split_whitespace().next()).take(5) {
            let log = self.output_as_root(&format!("journalctl -b -o cat -n 8 -u {unit}")).await?;
            parts.push(format!("{} did not come up: {}", printable(unit), printable(&log)));
        }
        if parts.is_empty() {
            parts.push("systemd has stopped short of its default target".into());
        }
        let console = self.process().console().last_lines(usize::MAX);
        parts.extend(console.into_iter().filter(|line| line.contains(NO_MODULE_LINE)).take(5));
        Ok(parts.join("; "))
    }

    /// The last of a command's standard output. No shell reads the line.
    async fn output_as_root(&self, line: &str) -> Result<String> {
        let (words, mut output) = (Vec::from_iter(line.split(' ')), Vec::new());
        let process = json!({"cmd": words[0], "args": words[1..], "cwd": "/"});
        let on_output =
            |stream, bytes: &[u8]| keep_last(&mut output, if stream == 0 { bytes } else { &[] });
        self.run_to_end(process, Some("0"), on_output).await?;
        Ok(String::from_utf8_lossy(&output).into_owned())
    }
}
