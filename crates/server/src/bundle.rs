//! `aenv bundle`, with which `scripts/package` gets what a package carries beside the program.

use std::path::PathBuf;

use aenv_setup::rootfs::{self, Recipe};
use aenv_setup::{Bundle, Kernel, KernelSource, firecracker};
use anyhow::Result;
use tokio::task::block_in_place;

use crate::log::say;

#[derive(Debug, clap::Args)]
pub struct Args {
    part: Part,
    /// What becomes `PREFIX/lib/aenv`
    dir: PathBuf,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Part {
    Kernel,
    Firecracker,
    Base,
}

pub async fn run(args: &Args) -> Result<()> {
    let bundle = Bundle::at(&std::path::absolute(&args.dir)?);
    match args.part {
        Part::Kernel => {
            let source = KernelSource::Distribution;
            block_in_place(|| Kernel::install(&bundle.kernel(), &source, &say))?;
        }
        Part::Firecracker => {
            firecracker::bundle(&firecracker::Release::pinned(), &bundle.firecracker()).await?;
        }
        Part::Base => {
            block_in_place(|| rootfs::build(Recipe::Base, &bundle.image(Recipe::Base), &say))?;
        }
    }
    Ok(())
}
