//! The first key, and how much of the server a client may take.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use aenv_cli::data_dir::DataDir;
use aenv_control::access::Limits;
use anyhow::{Context, Result, ensure};
use clap::value_parser;

use crate::claim;

const LEAST_KEY_CHARS: usize = 16;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "access-args")]
#[command(next_help_heading = "Access")]
pub struct Args {
    /// A file that holds the first admin key [default: api-key in the data directory, made if missing]
    #[arg(long, value_name = "FILE", conflicts_with = "admin_key")]
    admin_key_file: Option<PathBuf>,
    /// The first admin key itself; give it as the variable, since others can read a command line
    #[arg(long, value_name = "KEY")]
    admin_key: Option<Hidden>,
    /// Take plain HTTP from other machines, where keys and tokens then travel in the clear
    #[arg(long)]
    pub allow_plain_http: bool,
    /// Requests a second for each team that has no figure of its own
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..),
        default_value_t = Limits::default().requests_per_second)]
    requests_per_second: u32,
    /// How many entries of each team the audit log keeps
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..),
        default_value_t = Limits::default().audit_entries)]
    audit_entries: u32,
    /// The most connections at once; never more than half of the limit on open files
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..),
        default_value_t = aenv_api::Limits::default().connections)]
    max_connections: u32,
    /// How long a connection's first request, a JSON body or the next part of a file may take
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(1..=86_400),
        default_value_t = aenv_api::Limits::default().patience.as_secs())]
    client_timeout: u64,
}

/// A secret option. It is parsed later, because clap would print a value that it refuses.
#[derive(Clone)]
pub struct Hidden(pub String);

impl From<String> for Hidden {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Args {
    pub fn first_key(&self, data_dir: &DataDir) -> Result<String> {
        self.given_key()?.map_or_else(|| claim::key(data_dir), Ok)
    }

    pub fn given_key(&self) -> Result<Option<String>> {
        let key = match (&self.admin_key, &self.admin_key_file) {
            (Some(Hidden(key)), _) => key.clone(),
            (None, Some(file)) => std::fs::read_to_string(file)
                .with_context(|| format!("cannot read the admin key in {}", file.display()))?,
            (None, None) => return Ok(None),
        };
        let key = key.trim();
        ensure!(
            key.len() >= LEAST_KEY_CHARS && key.bytes().all(|byte| byte.is_ascii_graphic()),
            "the admin key must be {LEAST_KEY_CHARS} or more ASCII characters with no space, \
             such as `e2b_` and the output of `openssl rand -hex 20`"
        );
        Ok(Some(key.to_owned()))
    }

    pub fn gate_limits(&self) -> Limits {
        Limits { requests_per_second: self.requests_per_second, audit_entries: self.audit_entries }
    }

    pub fn edge_limits(&self) -> aenv_api::Limits {
        // Guests, the store and the catalog need descriptors too.
        let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let most = files.and_then(|files| u32::try_from(files / 2).ok()).unwrap_or(u32::MAX);
        aenv_api::Limits {
            connections: self.max_connections.min(most),
            patience: Duration::from_secs(self.client_timeout),
            plain_http: self.allow_plain_http,
        }
    }
}
