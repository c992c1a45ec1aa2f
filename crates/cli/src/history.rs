//! `aenv history`.

use aenv_client::Client;
use aenv_types::Time;
use aenv_types::disturbance::Reported;
use aenv_types::history::{Command, RefusedKind, Report};
use anyhow::Result;

use crate::global::{Global, Output};
use crate::{ids, print, shell};

const LAST_LINES: usize = 10;
/// The sandbox of `--shell` is deleted this many seconds after the shell ends.
const SHELL_TIMEOUT: u32 = 300;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The sandbox's id, which must be whole once it has ended
    id: String,
    /// Start a sandbox from the last state that its team has kept, and attach a shell
    #[arg(long)]
    pub shell: bool,
    /// Whose shell it is [default: the image's user]
    #[arg(long, short, requires = "shell")]
    user: Option<String>,
}

pub async fn run(client: &Client, args: Args, global: &Global) -> Result<u8> {
    let id = ids::complete(client, &args.id).await?;
    if args.shell {
        let sandbox = client.start_last_state(&id, SHELL_TIMEOUT).await?;
        print::note(format_args!("started sandbox {} from the last state of {id}", sandbox.id()));
        return shell::shell(&sandbox, SHELL_TIMEOUT, args.user).await;
    }
    let report = client.history(&id).await?;
    if global.output == Some(Output::Json) {
        print::json(&report)?;
    } else {
        lines(&id, report).iter().try_for_each(|line| print::line(print::escaped(line)))?;
    }
    Ok(0)
}

fn lines(id: &str, report: Report) -> Vec<String> {
    let Report { history, events, disturbances, end, last_state_until } = report;
    let mut timeline: Vec<(Time, Vec<String>)> = Vec::new();
    timeline.extend(events.into_iter().map(|event| (event.at, vec![event.message])));
    timeline.extend(history.commands.iter().map(|it| (it.started_at, command(it))));
    timeline.extend(history.refused.into_iter().map(|refused| {
        let what = match refused.kind {
            RefusedKind::Tcp => "refused: TCP to",
            RefusedKind::Udp => "refused: UDP to",
            RefusedKind::Dns => "refused: a look-up of",
            RefusedKind::Mirror => "no answer from the mirror",
        };
        (refused.at, vec![format!("{what} {}", refused.to)])
    }));
    timeline.extend(disturbances.into_iter().map(|Reported { disturbance: it, .. }| {
        let seconds = (it.until - it.from).as_seconds_f64();
        (it.from, vec![format!("disturbed for {seconds:.1} s: {}", it.detail)])
    }));
    timeline.extend(end.map(|end| {
        let heading = format!("ended: {}", end.cause.name());
        (end.at, [heading].into_iter().chain(end.detail).collect())
    }));
    timeline.sort_by_key(|(at, _)| *at);

    let mut lines = Vec::new();
    if history.dropped_commands > 0 {
        lines.push(format!("({} earlier commands are not kept)", history.dropped_commands));
    }
    for (at, entry) in timeline {
        let mut start = at.format("%Y-%m-%dT%H:%M:%S%.3fZ ").to_string();
        lines.extend(
            entry.into_iter().map(|line| std::mem::replace(&mut start, "    ".into()) + &line),
        );
    }
    if !history.console.is_empty() {
        lines.push("console:".into());
        lines.extend(history.console.iter().map(|line| format!("    {line}")));
    }
    if let Some(until) = last_state_until {
        let until = until.format("%Y-%m-%dT%H:%M:%SZ");
        lines.push(format!("its last state is kept until {until}: aenv history {id} --shell"));
    }
    lines
}

fn command(it: &Command) -> Vec<String> {
    let who = it.user.clone().or(it.session.as_ref().map(|name| format!("session {name}")));
    let text = it.command.as_deref().unwrap_or("(a command from before)");
    let mut lines = vec![format!("{}$ {text}", who.unwrap_or_default())];
    for (mark, output) in [('|', &it.stdout), ('!', &it.stderr)] {
        let older = output.lines().count().saturating_sub(LAST_LINES);
        let last = output.lines().skip(older);
        lines.extend(last.map(|line| format!("{mark} {}", line.replace('\t', "    "))));
    }
    let how = [it.exit_code.map(|code| format!("exit {code}")), it.error.clone()];
    lines.push(match it.ended_at {
        Some(at) => {
            let how = Vec::from_iter(how.into_iter().flatten()).join(", ");
            format!("{how}, after {:.1} s", (at - it.started_at).as_seconds_f64())
        }
        None => "no end was seen".into(),
    });
    lines
}
