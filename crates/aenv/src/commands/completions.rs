//! `aenv completions`.

use anyhow::Result;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The shell that is to read it
    shell: clap_complete::Shell,
}

pub fn run(args: &Args) -> Result<()> {
    // Into memory, as the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::command(), "aenv", &mut script);
    super::print::bytes(&script)
}
