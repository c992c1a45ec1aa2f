//! `aenv start` and `aenv connect`.

use std::io::IsTerminal;
use std::time::Duration;

use aenv_client::{Client, Command, Sandbox, StatusCode};
use aenv_types::e2b::{Drive, NewSandbox};
use anyhow::Result;
use serde_json::json;

use crate::failure::hinted;
use crate::global::Global;
use crate::pairs::Pair;
use crate::pull::{Image, pull};
use crate::{attach, ids, pairs, print};

/// A shorter timeout could run out between two renewals.
const LEAST_TIMEOUT: u32 = 5;
/// A server that has stopped answering must not hold up the exit.
const LAST_RENEWAL_LIMIT: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
pub struct StartArgs {
    /// A template or a snapshot
    #[arg(default_value = "base")]
    name: String,
    /// Start from an image, pulling it unless a registry's has been pulled this way before
    #[arg(long, value_name = "REF", conflicts_with = "name")]
    image: Option<String>,
    /// Print the sandbox's id and attach no shell
    #[arg(long, short)]
    pub detach: bool,
    /// How long it runs, not counting the time with this shell attached; it is then deleted
    #[arg(long, default_value_t = 300, value_name = "SECONDS")]
    timeout: u32,
    /// Its vCPUs [default: the template's]
    #[arg(long, value_name = "N")]
    cpu: Option<u32>,
    /// Its memory [default: the template's]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// Its root disk, which can only grow [default: the template's]
    #[arg(long, value_name = "GIB", value_parser = clap::value_parser!(u32).range(1..=8192))]
    disk: Option<u32>,
    /// Mount another template's disk, read-only unless `:rw` follows; may be repeated
    #[arg(long, value_name = "NAME=PATH[:rw]", value_parser = drive)]
    drive: Vec<Drive>,
    /// Pause it when it is idle this long, until its next request; 0 is never [default: the server's]
    #[arg(long, value_name = "SECONDS")]
    idle_pause: Option<u32>,
    /// If its VMM or its host dies: end it, or restore its last capture [default: end]
    #[arg(long, value_name = "WHAT", value_parser = ["end", "restore"])]
    on_fault: Option<String>,
    /// A variable for all its commands; a name alone passes on yours; may be repeated
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = pairs::variable)]
    env: Vec<Pair>,
    /// A label to find it by; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pairs::pair)]
    metadata: Vec<Pair>,
}

#[derive(Debug, clap::Args)]
pub struct ConnectArgs {
    #[command(flatten)]
    sandbox: ids::One,
    /// How long it runs after the shell ends, at least
    #[arg(long, default_value_t = 300, value_name = "SECONDS")]
    timeout: u32,
    /// Whose shell it is [default: the image's user]
    #[arg(long, short)]
    user: Option<String>,
}

fn drive(text: &str) -> Result<Drive, &'static str> {
    let (template, place) = text.split_once('=').ok_or("write NAME=PATH, or NAME=PATH:rw")?;
    let path = place.strip_suffix(":rw").or(place.strip_suffix(":ro")).unwrap_or(place);
    let (template, writable) = (Some(template.into()), place.ends_with(":rw"));
    Ok(Drive { template, checkpoint: None, path: path.into(), writable })
}

pub async fn start(client: &Client, args: StartArgs, global: &Global) -> Result<u8> {
    let options = NewSandbox {
        timeout: Some(if args.detach { args.timeout } else { args.timeout.max(LEAST_TIMEOUT) }),
        cpu_count: args.cpu,
        memory_mb: args.memory,
        disk_size_mb: args.disk.map(|gib| gib * 1024),
        drives: Some(args.drive),
        idle_pause_seconds: args.idle_pause,
        on_fault: serde_json::from_value(json!(args.on_fault))?,
        env_vars: Some(args.env.into_iter().collect()),
        metadata: Some(args.metadata.into_iter().collect()),
        ..NewSandbox::default()
    };
    let sandbox = match &args.image {
        Some(image) => {
            from_image(client, Image::new(image, args.cpu, args.memory)?, options).await?
        }
        None => match client.create(&args.name, options).await {
            // What is missing may also be a volume or a drive.
            Err(error)
                if error.status() == Some(StatusCode::NOT_FOUND)
                    && error.message().contains(&args.name) =>
            {
                let image = format!("for an image, run `aenv start --image {}`", args.name);
                let hints = Vec::from_iter(error.hint().into_iter().chain([&*image]));
                return Err(hinted(error.message(), hints.join("; ")));
            }
            created => created?,
        },
    };
    if args.detach {
        print::plain(global, sandbox.id(), &json!({"sandboxID": sandbox.id()}))?;
        return Ok(0);
    }
    print::note(format_args!("started sandbox {}", sandbox.id()));
    shell(&sandbox, args.timeout.max(LEAST_TIMEOUT), None).await
}

async fn from_image(client: &Client, image: Image, options: NewSandbox) -> Result<Sandbox> {
    let name = image.template_name();
    // A local file may have changed, and asking it is cheap.
    if image.source.registry().is_some() {
        match client.create(&name, &options).await {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => {}
            created => return Ok(created?),
        }
    }
    pull(client, &image.request(&name)?).await?;
    Ok(client.create(&name, options).await?)
}

pub async fn connect(client: &Client, args: &ConnectArgs) -> Result<u8> {
    let timeout = args.timeout.max(LEAST_TIMEOUT);
    let sandbox = client.connect(args.sandbox.find(client).await?.id(), Some(timeout)).await?;
    shell(&sandbox, timeout, args.user.clone()).await
}

/// Attaches a shell, and keeps renewing the sandbox's `timeout` until the shell ends.
pub async fn shell(sandbox: &Sandbox, timeout: u32, user: Option<String>) -> Result<u8> {
    // A script on a pipe gets no terminal, so that its output has no prompts and no echo.
    let terminal = std::io::stdin().is_terminal();
    let args = if terminal { &["-i", "-l"][..] } else { &["-l"] };
    let command = Command { user, ..Command::new("/bin/bash", args.iter().copied()) };
    let renew = async {
        loop {
            // If the sandbox is gone, the shell's own stream says why.
            let _ = sandbox.keep_alive(timeout).await;
            tokio::time::sleep(Duration::from_secs(timeout.min(60).into()) / 4).await;
        }
    };
    let ended = tokio::select! {
        ended = attach::run(sandbox, command, terminal) => ended,
        never = renew => never,
    };
    let id = sandbox.id();
    let renewed = tokio::time::timeout(LAST_RENEWAL_LIMIT, sandbox.keep_alive(timeout)).await;
    if let Ok(Ok(left)) = renewed {
        let state = left.map(|left| format!("runs for another {}", print::span(left.into())));
        print::note(format_args!("sandbox {id} {}", state.as_deref().unwrap_or("is paused")));
        print::note(format_args!("  reconnect: aenv connect {id}"));
        print::note(format_args!("  delete:    aenv delete {id}"));
    }
    ended
}
