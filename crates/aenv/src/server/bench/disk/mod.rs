//! The disk daemon's exports under fio.

use anyhow::{Result, bail};

use crate::Global;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub async fn run(_: &Args, _: &Global) -> Result<()> {
    bail!("this benchmark is not built yet")
}
