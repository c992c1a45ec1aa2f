//! `aenv exec`.

use aenv_client::{Client, Command, Error};
use anyhow::Result;

use crate::failure;
use crate::pairs::{self, Pair};
use crate::{attach, explain, ids};

/// The exit codes that shells give to a program that does not start.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    sandbox: ids::One,
    /// The program and its arguments, which no shell reads
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
    /// `NAME`, `UID`, or either with `:GROUP` [default: the image's user]
    #[arg(long, short)]
    user: Option<String>,
    /// Where it runs [default: the image's working directory, or the user's home]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// A variable; a name alone passes on yours; may be repeated
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = pairs::variable)]
    env: Vec<Pair>,
    /// Give it a terminal, on which both its outputs then are
    #[arg(long, short)]
    tty: bool,
}

pub async fn run(client: &Client, args: Args) -> Result<u8> {
    let sandbox = args.sandbox.find(client).await?;
    let Args { command, user, cwd, env, tty, .. } = args;
    let mut words = command.into_iter();
    let program = words.next().unwrap_or_default();
    let env = env.into_iter().collect();
    let command = Command { user, cwd, env, ..Command::new(&program, words) };
    attach::run(&sandbox, command, tty).await.or_else(|error| {
        let Some(code) = error.downcast_ref().and_then(code_for) else { return Err(error) };
        failure::report(&explain(error));
        Ok(code)
    })
}

/// envd's protocol has one code for every reason not to start, so the words must tell.
fn code_for(error: &Error) -> Option<u8> {
    let refusal = error.refusal().filter(|_| error.error_code() == Some("invalid_argument"))?;
    if refusal.message.starts_with("the image has no shell") {
        return Some(NOT_FOUND);
    }
    let why = refusal.message.strip_prefix("cannot run '")?;
    let is_missing = why.contains("': not found in PATH") || why.ends_with("does not exist");
    Some(if is_missing { NOT_FOUND } else { CANNOT_RUN })
}
