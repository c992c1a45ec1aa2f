//! The log, on standard error.

use std::io::stderr;

use anyhow::Result;
use clap::ValueEnum;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::layer;
use tracing_subscriber::prelude::*;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "log-args")]
#[command(next_help_heading = "Log")]
pub struct Args {
    /// The least that is logged: error, warn, info, debug or trace [default: info, and warn in set-up]
    #[arg(long, env = "AENV_LOG", value_name = "LEVEL")]
    log_level: Option<Level>,
    /// Lines of text, or a JSON object on each line
    #[arg(long, env = "AENV_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    log_format: Format,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

impl Args {
    /// Returns the flags with which a child process logs in the same way.
    pub fn flags(&self) -> Vec<String> {
        let format = self.log_format.to_possible_value();
        let format = format.map(|format| format!("--log-format={}", format.get_name()));
        let level = self.log_level.map(|level| format!("--log-level={level}"));
        format.into_iter().chain(level).collect()
    }

    pub fn start(&self, usual: Level) -> Result<()> {
        let lines = layer().with_writer(stderr).with_target(false);
        let lines = match self.log_format {
            Format::Text => lines.boxed(),
            Format::Json => lines.json().flatten_event(true).with_current_span(false).boxed(),
        };
        // Libraries log requests, with their credentials, at their lower levels.
        let targets = Targets::new().with_default(Level::ERROR);
        let targets = targets.with_target("aenv", self.log_level.unwrap_or(usual));
        Ok(tracing_subscriber::registry().with(lines).with(targets).try_init()?)
    }
}

/// Tells the user of a step of a command, whatever the log level is.
pub fn say(step: &str) {
    eprintln!("{step}");
}
