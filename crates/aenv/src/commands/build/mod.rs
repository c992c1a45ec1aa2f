//! `aenv build`.

use aenv_client::Client;
use anyhow::{Result, bail};

use crate::Global;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub async fn run(_: &Client, _: Args, _: &Global) -> Result<()> {
    bail!("building is not supported yet")
}
