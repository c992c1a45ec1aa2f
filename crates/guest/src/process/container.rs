//! What sets the processes of a Docker container apart from other commands.
#![forbid(unsafe_code)]

use std::path::Path;

use aenv_types::connect::{Contained, MAIN_TAG, START_TAG};

use super::messages::{Config, End, Selector};
use super::output::Output;
use super::table::Table;
use crate::context::Context;
use crate::wire::{Code, Fault, Result};

/// The end of a container's log.
const KEPT_OF_MAIN: usize = 8 << 20;
/// Enough for what was on its way when a connection broke.
const KEPT_OF_OTHERS: usize = 2 << 20;
/// Programs that are run only to keep a container up.
const PLACEHOLDERS: [&str; 3] = ["sleep", "tail", "cat"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Ordinary,
    Main,
    /// A main process that does no work of its own.
    Placeholder,
}

/// Checks that the process may start, and makes its output.
pub fn admit(
    table: &Table,
    context: &Context,
    config: &Config,
    asked: Option<&Contained>,
) -> Result<(Role, Output)> {
    let Some(asked) = asked else { return Ok((Role::Ordinary, Output::default())) };
    let main = table.main();
    let refused = |message| Err(Fault::new(Code::FailedPrecondition, message));
    match (asked.is_main, main.as_ref().is_some_and(|main| main.is_alive())) {
        (false, true) => return Ok((Role::Ordinary, Output::keeping(KEPT_OF_OTHERS, None))),
        (false, false) => return refused("the container is not running"),
        (true, true) => return refused("the container is running already"),
        // Its end would end the processes of the machine that the agent is tested on.
        _ if context.root != Path::new("/") => return refused("this is not a guest"),
        (true, false) => {}
    }
    // A template's start command is as a rule this very program.
    if let Ok(start) = table.running(&Selector { pid: None, tag: Some(START_TAG.into()) }) {
        start.kill_group();
    }
    let program = config.cmd.rsplit('/').next().unwrap_or_default();
    let role = if PLACEHOLDERS.contains(&program) { Role::Placeholder } else { Role::Main };
    Ok((role, Output::keeping(KEPT_OF_MAIN, main.as_ref().map(|main| &*main.output))))
}

impl Role {
    pub fn tag(self) -> Option<String> {
        (self != Self::Ordinary).then(|| MAIN_TAG.into())
    }

    /// Whether the container goes on although a signal from inside it has ended this process. Under
    /// Docker the main process is PID 1, so `pkill sleep` does not reach it.
    pub fn survives(self, end: &End) -> bool {
        self == Self::Placeholder && end.signal.is_some() && end.error.as_ref() == Some(&end.status)
    }
}
