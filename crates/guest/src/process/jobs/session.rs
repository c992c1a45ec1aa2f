//! A shell that lives on between commands.
//!
//! Each command is a file that the shell sources, with named pipes of its own for output. So no
//! text of a command can be mistaken for the next, and a background job writes to no later one.

use std::cell::Cell;
use std::fs;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use aenv_types::commands::{Exit, Outcome, Shell};
use aenv_types::random_hex;
use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::Mutex;

use super::record::{Record, exit_of};
use crate::accounts::User;
use crate::context::Context;
use crate::process::output::{Reader, Stream};
use crate::process::running::Process;
use crate::process::script::Script;
use crate::process::{Table, stdio};
use crate::wire::Result;

/// The shell is interactive, so that an error ends a command and not the shell, as at a terminal.
///
/// `__aenv_relax` turns `set -e` off until the report. Otherwise a file whose last status is not 0,
/// as that of `false && true` is not, would count as a failed command. The signal stands for Ctrl-C.
const PREAMBLE: &str = r#"
for __aenv_option in history emacs; do (set +o $__aenv_option) && set +o $__aenv_option; done
shopt -s execfail; PS1= PS2=; unset PROMPT_COMMAND HISTFILE TMOUT __aenv_option
__aenv_relax() { case $- in *e*) set +e; __aenv_errexit=1;; esac; }
__aenv_begin() { __aenv_busy=1; return "$1"; }
__aenv_report() { command echo "$1 $?"; [ -z "${__aenv_errexit-}" ] || set -e; unset __aenv_busy __aenv_errexit; }
trap '{ [ -z "${__aenv_busy-}" ] || { __aenv_relax; kill -INT $$; return 137; }; } 2>/dev/null' USR1
"#;
/// Only bash has this trap. It is set for each command, because the last may have replaced it.
const RELAX_AT_THE_END: &str = r#"[ -z "${BASH_VERSION-}" ] || trap '{ [ -n "${BASH_SOURCE-}" ] || __aenv_relax; } 2>/dev/null' RETURN"#;
const INTERRUPT_EVERY: Duration = Duration::from_millis(100);
/// A shell that has not left its command after this many interrupts is killed.
const MOST_INTERRUPTS: u32 = 30;
/// What a shell reports when it cannot run a command.
const CANNOT_RUN: i32 = 126;
const KILLED: i32 = 128 + libc::SIGKILL;

pub struct Session {
    pub asked: Shell,
    pub shell: Rc<Process>,
    table: Rc<Table>,
    user: User,
    root: PathBuf,
    /// The shell's own output, where it reports exit codes. A command waits its turn for it.
    reports: Mutex<Reader>,
    /// What `$?` is when the next command begins.
    last_status: Cell<i32>,
}

impl Session {
    pub async fn start(table: &Rc<Table>, context: &Context, asked: Shell) -> Result<Self> {
        let (shell, user) = super::start_shell(table, context, &asked, &["-i", "-s"], true)?;
        let reports = Mutex::new(shell.output.reader());
        shell.input.write_bytes(PREAMBLE.as_bytes()).await?;
        Ok(Self {
            asked,
            shell,
            table: table.clone(),
            user,
            root: context.root.clone(),
            reports,
            last_status: Cell::new(0),
        })
    }

    pub async fn run(&self, record: &Record, command: &str) -> Exit {
        let mut reports = tokio::select! {
            biased;
            outcome = record.interruption(None) => return Exit { exit_code: CANNOT_RUN, outcome },
            reports = self.reports.lock() => reports,
        };
        let ran = self.source(record, command, &mut reports).await;
        ran.unwrap_or_else(|error| {
            let message = format!("aenv: cannot run it in the session: {error}\n");
            record.push(Stream::Stderr, message.as_bytes());
            Exit { exit_code: CANNOT_RUN, outcome: Outcome::Exited }
        })
    }

    async fn source(&self, record: &Record, text: &str, reports: &mut Reader) -> io::Result<Exit> {
        let mark = random_hex::<8>();
        let files = Script::write(&self.root, &self.user, text)?;
        let (script, out, err) = (files.path(), files.beside("out"), files.beside("err"));
        let (mut sources, writers) = stdio::fifos([&out, &err], &self.user)?;
        let older = last_pid();
        let (script, out, err) = (script.display(), out.display(), err.display());
        // An interrupt drops the rest of its line, so the report has a line of its own.
        let (status, reporting) = (self.last_status.get(), format!("\n__aenv_report {mark}\n"));
        let line = format!(
            "{RELAX_AT_THE_END}; __aenv_begin {status} && :; \
             command . '{script}' >'{out}' 2>'{err}' </dev/null{reporting}"
        );
        self.shell.input.write_bytes(line.as_bytes()).await.map_err(io::Error::other)?;

        let mut interrupted = None;
        let interrupt = async {
            interrupted = Some(record.interruption(record.time_limit).await);
            self.interrupt(older, &reporting).await;
            std::future::pending().await
        };
        let pump = async {
            while sources.is_open() {
                sources.read(|stream, bytes| record.push(stream, &bytes)).await;
            }
            std::future::pending().await
        };
        let mut exit = tokio::select! {
            biased;
            exit = report(reports, &mark) => exit,
            never = interrupt => never,
            never = pump => never,
        };
        sources.flush(|stream, bytes| record.push(stream, &bytes));
        drop(writers);
        // A closed pipe would kill the jobs that it has left in the background.
        tokio::task::spawn_local(async move { sources.discard().await });
        if let Some(outcome) = interrupted {
            exit = Exit { exit_code: KILLED, outcome };
        } else if exit.exit_code == KILLED && self.table.oom.blame(older, true).is_some() {
            exit.outcome = Outcome::OutOfMemory;
        }
        self.last_status.set(exit.exit_code);
        Ok(exit)
    }

    /// Ends what the shell has started since the pid `older`, and has it leave the command.
    async fn interrupt(&self, older: u32, reporting: &str) {
        for _ in 0..MOST_INTERRUPTS {
            let _ = self.shell.signal(Signal::USR1).await;
            for pid in descendants(self.shell.pid, older) {
                let _ = Pid::from_raw(pid.cast_signed()).map(|pid| kill_process(pid, Signal::KILL));
            }
            tokio::time::sleep(INTERRUPT_EVERY).await;
            // Shells other than bash drop all that they have read ahead.
            let _ = self.shell.input.write_bytes(reporting.as_bytes()).await;
        }
        self.shell.kill_group();
    }
}

/// The command's exit, or the shell's own if the command has ended it.
async fn report(reports: &mut Reader, mark: &str) -> Exit {
    const LONGEST: usize = 4096;
    let mut said = Vec::new();
    loop {
        said.drain(..said.len().saturating_sub(LONGEST));
        let take =
            |stream, bytes: &[u8]| said.extend(bytes.iter().filter(|_| stream == Stream::Stdout));
        if let Some(end) = reports.read(take).await {
            return exit_of(&end);
        }
        let text = String::from_utf8_lossy(&said);
        let line = text.split_once(mark).and_then(|(_, rest)| rest.split_once('\n'));
        if let Some(exit_code) = line.and_then(|(code, _)| code.trim().parse().ok()) {
            return Exit { exit_code, outcome: Outcome::Exited };
        }
    }
}

fn last_pid() -> u32 {
    let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let last = load.split_whitespace().last().and_then(|pid| pid.parse().ok());
    // gVisor always gives 0 there.
    let youngest = || crate::gvisor::every_process().pop().map_or(0, |process| process.pid);
    last.filter(|pid| *pid != 0).unwrap_or_else(youngest)
}

/// Finds the descendants of `root` whose pids, and whose ancestors' below `root`, exceed `older`.
fn descendants(root: u32, older: u32) -> Vec<u32> {
    let with_parent = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok().filter(|pid| *pid > older)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        Some((pid, stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?))
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut young: Vec<(u32, u32)> = entries.filter_map(with_parent).collect();
    young.sort_unstable();
    let mut found = Vec::new();
    for (pid, parent) in young {
        if parent == root || found.binary_search(&parent).is_ok() {
            found.push(pid);
        }
    }
    found
}
