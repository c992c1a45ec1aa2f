//! The options that every command takes.

use std::path::PathBuf;

use clap::ValueEnum;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Where the server keeps everything [default: /var/lib/aenv]
    #[arg(long, global = true, env = "AENV_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// How to print results [default: a table on a terminal, JSON in a pipe]
    #[arg(long, short, global = true, value_name = "FORMAT")]
    pub output: Option<Output>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Output {
    Table,
    Json,
}
