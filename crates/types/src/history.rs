//! What a sandbox has done, as the host saw it, and what is left of it after a kill.

use std::collections::VecDeque;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::disturbance::Reported;
use crate::end::Cause;
use crate::sandbox::{LogEntry, Settings};
use crate::{Blame, SandboxId, SnapshotId, Team, TemplateId, Time};

const MOST_COMMANDS: usize = 200;
const MOST_COMMAND_BYTES: usize = 2048;
/// How much of each output stream of a command is kept.
pub const MOST_OUTPUT_BYTES: usize = 1024;
pub const MOST_CONSOLE_LINES: usize = 200;
pub const MOST_REFUSED: usize = 100;

/// A sandbox's commands, console and refused connections, each oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct History {
    #[schema(value_type = Vec<Command>)]
    pub commands: VecDeque<Command>,
    /// How many earlier commands are no longer kept.
    pub dropped_commands: u64,
    #[schema(value_type = Vec<String>)]
    pub console: VecDeque<String>,
    pub refused: Vec<Refused>,
}

/// The name by which a client finds a command again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Handle {
    Pid(u32),
    Key(String),
}

/// All that is known of a command, or an update that has only some of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Command {
    pub started_at: DateTime<Utc>,
    /// Absent in news, and so for a command that began in the sandbox that this one is a fork of.
    pub command: Option<String>,
    /// As it was asked for, or else the sandbox's default. Absent in a session.
    pub user: Option<String>,
    pub session: Option<String>,
    /// Absent if it did not start.
    pub handle: Option<Handle>,
    /// This, `exit_code` and `error` are absent until a client has read the command's end.
    pub ended_at: Option<DateTime<Utc>>,
    pub exit_code: Option<i32>,
    pub error: Option<String>,
    /// The end of its standard output, or of its terminal's output.
    pub stdout: String,
    pub stderr: String,
    /// How far each stream has been seen, for a command that is read by offset.
    #[serde(skip)]
    pub offsets: [usize; 2],
    /// Ties news to a command before it has a handle.
    #[serde(skip)]
    pub request: Option<u64>,
}

impl Command {
    pub fn news_of(handle: Option<Handle>) -> Self {
        Self {
            started_at: crate::now(),
            command: None,
            user: None,
            session: None,
            handle,
            ended_at: None,
            exit_code: None,
            error: None,
            stdout: String::new(),
            stderr: String::new(),
            offsets: [0; 2],
            request: None,
        }
    }

    fn absorb(&mut self, news: Self) {
        let streams = [(&mut self.stdout, news.stdout), (&mut self.stderr, news.stderr)];
        for (((kept, more), seen), offset) in
            streams.into_iter().zip(&mut self.offsets).zip(news.offsets)
        {
            let unseen = if offset == 0 { more.len() } else { offset.saturating_sub(*seen) };
            kept.push_str(&more[more.ceil_char_boundary(more.len().saturating_sub(unseen))..]);
            *seen = offset.max(*seen);
        }
        self.handle = self.handle.take().or(news.handle);
        if self.ended_at.is_none() {
            (self.ended_at, self.exit_code, self.error) =
                (news.ended_at, news.exit_code, news.error);
        }
    }

    fn cut(&mut self) {
        let texts = [&mut self.command, &mut self.user, &mut self.session, &mut self.error];
        for text in texts.into_iter().flatten() {
            text.truncate(text.floor_char_boundary(MOST_COMMAND_BYTES));
            text.shrink_to_fit();
        }
        for text in [&mut self.stdout, &mut self.stderr] {
            text.drain(..text.ceil_char_boundary(text.len().saturating_sub(MOST_OUTPUT_BYTES)));
        }
    }

    /// A key that is sent again starts nothing, while a pid comes again after a rollback.
    fn is_continued_by(&self, later: &Self) -> bool {
        if self.request.is_some() && later.request.is_some() {
            return self.request == later.request;
        }
        let is_repeat = matches!(later.handle, Some(Handle::Key(_)))
            && (self.command.as_deref().zip(later.command.as_deref())).is_some_and(|(a, b)| a == b);
        self.handle.is_some()
            && self.handle == later.handle
            && (later.command.is_none() || is_repeat)
    }
}

/// A connection that did not get through. Each kind and place is listed once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Refused {
    /// When it was first refused.
    pub at: DateTime<Utc>,
    pub kind: RefusedKind,
    pub to: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RefusedKind {
    Tcp,
    Udp,
    Dns,
    /// No policy was in the way: a package mirror did not answer.
    Mirror,
}

impl History {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Adds a command, or news to the one that it is of.
    pub fn note(&mut self, mut command: Command) {
        command.cut();
        if let Some(known) = self.commands.iter_mut().rfind(|it| it.is_continued_by(&command)) {
            known.absorb(command);
            return known.cut();
        }
        if self.commands.len() >= MOST_COMMANDS {
            self.commands.pop_front();
            self.dropped_commands += 1;
        }
        self.commands.push_back(command);
    }

    /// When each different command that was sent under `key` began, oldest first.
    pub fn starts_of(&self, key: &str) -> Vec<Time> {
        let handle = Some(Handle::Key(key.to_owned()));
        let sent = self.commands.iter().filter(|it| it.handle == handle && it.command.is_some());
        sent.map(|command| command.started_at).collect()
    }

    pub fn refuse(&mut self, new: Refused) {
        let is_known = self.refused.iter().any(|it| (it.kind, &it.to) == (new.kind, &new.to));
        if !is_known && self.refused.len() < MOST_REFUSED {
            self.refused.insert(self.refused.partition_point(|it| it.at <= new.at), new);
        }
    }

    pub fn append(&mut self, newer: Self) {
        self.dropped_commands += newer.dropped_commands;
        newer.commands.into_iter().for_each(|command| self.note(command));
        newer.refused.into_iter().for_each(|refused| self.refuse(refused));
        self.console.extend(newer.console);
        self.console.drain(..self.console.len().saturating_sub(MOST_CONSOLE_LINES));
    }
}

/// What `aenv history` shows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = SandboxHistory)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    #[serde(flatten)]
    pub history: History,
    /// Its starts, captures and failures.
    pub events: Vec<LogEntry>,
    #[serde(default)]
    pub disturbances: Vec<Reported>,
    pub end: Option<Ending>,
    /// Present while a sandbox can be started from its last state.
    pub last_state_until: Option<DateTime<Utc>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Ending {
    pub at: DateTime<Utc>,
    pub cause: Cause,
    pub fault: Blame,
    pub detail: Option<String>,
}

/// A sandbox as it was when it was killed or timed out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastState {
    pub sandbox: SandboxId,
    pub team: Team,
    pub snapshot: SnapshotId,
    pub template: TemplateId,
    pub alias: Option<String>,
    pub settings: Settings,
    pub until: Time,
    /// The size of the layers that its template does not have.
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LastStateStart {
    /// The timeout, in seconds.
    pub timeout: Option<u32>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn news(handle: Handle, stdout: &str, offset: usize) -> Command {
        Command { stdout: stdout.into(), offsets: [offset, 0], ..Command::news_of(Some(handle)) }
    }

    fn start(handle: Handle, command: &str) -> Command {
        Command { command: Some(command.into()), ..Command::news_of(Some(handle)) }
    }

    #[test]
    fn what_is_sent_or_read_twice_is_kept_once() {
        let (mut history, key) = (History::default(), || Handle::Key("k".into()));
        for command in [
            start(key(), "count"),
            start(key(), "count"),
            news(key(), "12", 2),
            news(key(), "12", 2),
            news(key(), "234", 4),
        ] {
            history.note(command);
        }
        assert_eq!(Vec::from_iter(history.commands.iter().map(|it| &*it.stdout)), ["1234"]);
    }

    #[test]
    fn news_finds_its_command_in_an_older_part_and_a_pid_may_come_again() {
        let (mut older, mut newer) = (History::default(), History::default());
        older.note(start(Handle::Pid(7), "first"));
        newer.note(news(Handle::Pid(7), "late", 0));
        newer.note(start(Handle::Pid(7), "second"));
        newer.note(news(Handle::Pid(7), "own", 0));
        older.append(newer);
        let seen = older.commands.iter().map(|it| (it.command.as_deref(), &*it.stdout));
        assert_eq!(Vec::from_iter(seen), [(Some("first"), "late"), (Some("second"), "own")]);
    }

    #[test]
    fn a_flood_leaves_a_bounded_history_that_says_what_it_dropped() {
        let (mut history, long) = (History::default(), "é".repeat(5000) + "end");
        for pid in 0..250 {
            history.note(start(Handle::Pid(pid), &long));
            history.note(news(Handle::Pid(pid), &long, 0));
            let to = pid.to_string();
            history.refuse(Refused { at: crate::now(), kind: RefusedKind::Dns, to });
        }
        assert_eq!((history.commands.len(), history.dropped_commands), (MOST_COMMANDS, 50));
        assert_eq!(history.refused.len(), MOST_REFUSED);
        let last = history.commands.back().unwrap();
        assert!(last.stdout.len() <= MOST_OUTPUT_BYTES && last.stdout.ends_with("éend"));
        assert_eq!(last.command.as_ref().unwrap().len(), MOST_COMMAND_BYTES);
    }
}
