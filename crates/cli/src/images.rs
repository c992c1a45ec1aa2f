//! The commands that move images.

use aenv_client::Client;
use aenv_types::pull::PushRequest;
use anyhow::Result;
use serde_json::json;

use crate::global::Global;
use crate::pull::progress::Progress;
use crate::{print, pull};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Make a template from an image, or one from each image in a file
    Pull(Box<pull::Args>),
    /// Write a template's disk to a registry as an overlaybd image, which pulls load on demand
    Push(PushArgs),
}

#[derive(Debug, clap::Args)]
pub struct PushArgs {
    /// A template or a snapshot
    template: String,
    /// `[HOST/]NAME[:TAG]`
    #[arg(value_name = "REF")]
    image: String,
    /// Leave REF, which the template was pulled from, as it is, and attach the overlaybd image to it
    #[arg(long)]
    referrer: bool,
}

pub async fn run(client: &Client, command: Command, global: &Global) -> Result<()> {
    match command {
        Command::Pull(args) => pull::run(client, *args, global).await,
        Command::Push(args) => push(client, args, global).await,
    }
}

async fn push(client: &Client, args: PushArgs, global: &Global) -> Result<()> {
    let PushArgs { template, image, referrer } = args;
    let request = PushRequest { credentials: pull::login_for(&image)?, template, image, referrer };
    let mut progress = Progress::default();
    let image = client.push(&request, |event| progress.show_push(event)).await?;
    drop(progress);
    print::plain(global, &image, &json!({"image": image}))
}
