//! Modes and the text of links are not in envd's protocol, so the guest's own programs see to them.

use aenv_client::{Command, Event, Sandbox};
use anyhow::{Result, bail};

/// Far below what Linux takes in arguments, even if each is a path of the greatest length.
pub const MOST_ARGUMENTS: usize = 256;
const MOST_OUTPUT_BYTES: usize = MOST_ARGUMENTS * 4098;
const NOT_FOUND: i32 = 127;

/// Runs `script` and returns its output, or `None` if the image has no shell or lacks a program.
/// Names go in `args`, which the shell never parses.
pub async fn run<'a>(
    sandbox: &Sandbox,
    user: Option<&str>,
    script: &'a str,
    args: impl IntoIterator<Item = &'a str>,
) -> Result<Option<Vec<u8>>> {
    let mut command = Command::new("/bin/bash", ["-c", script, "aenv"].into_iter().chain(args));
    (command.user, command.cwd) = (user.map(str::to_owned), Some("/".into()));
    let mut process = match sandbox.start(&command).await {
        Err(error) if error.message().starts_with("the image has no shell") => return Ok(None),
        process => process?,
    };
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    while stdout.len() + stderr.len() <= MOST_OUTPUT_BYTES {
        match process.next().await? {
            Event::Stdout(bytes) => stdout.extend(bytes),
            Event::Stderr(bytes) | Event::Pty(bytes) => stderr.extend(bytes),
            Event::End(end) if end.code == 0 => return Ok(Some(stdout)),
            Event::End(end) if end.code == NOT_FOUND => return Ok(None),
            Event::End(end) => {
                let said = String::from_utf8_lossy(&stderr);
                bail!("{:.500}", said.lines().next().unwrap_or(&end.status));
            }
        }
    }
    bail!("the guest's program writes without end")
}
