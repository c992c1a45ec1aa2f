//! `aenv build`.

mod context;
mod many;
mod task;

use std::path::PathBuf;

use aenv_client::Client;
use aenv_types::build::{BuildRequest, LogKind, LogLine, Secret};
use aenv_types::storage::Level;
use anyhow::{Context, Result, bail};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use self::task::Task;
use super::pairs::{Pair, variable};
use super::print;
use crate::failure::{hinted, maybe_hinted};
use crate::global::Global;

const MOST_SECRET_BYTES: usize = 256 << 10;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The context. If it has no Dockerfile, every task in it that has one is built
    dir: PathBuf,
    /// The template's name, with `:TAG` or without; for many tasks, what their names start with
    /// [default: the directory's name]
    #[arg(long)]
    name: Option<String>,
    /// The Dockerfile [default: DIR/Dockerfile]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// A value for an ARG. A name alone takes this shell's value
    #[arg(long, value_name = "KEY=VALUE", value_parser = variable)]
    build_arg: Vec<Pair>,
    /// For secret mounts: `id=ID,src=FILE` or `id=ID,env=VARIABLE`
    #[arg(long, value_name = "FIELDS", value_parser = secret)]
    secret: Vec<(String, Secret)>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step, even those that are cached
    #[arg(long)]
    no_cache: bool,
    /// What is already running in every sandbox; '' for nothing [default: ENTRYPOINT and CMD]
    #[arg(long, value_name = "COMMAND")]
    start_cmd: Option<String>,
    /// Is repeated until it succeeds, and only then is the template captured
    #[arg(long, value_name = "COMMAND")]
    ready_cmd: Option<String>,
    /// The template's vCPUs [default: 1]
    #[arg(long, value_name = "N")]
    cpu: Option<u32>,
    /// The template's memory [default: 512]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// Leave the template's memory to be captured when its first sandbox starts
    #[arg(long)]
    lazy: bool,
    /// Run its steps and its sandboxes in virtual machines, for all that needs a real kernel
    #[arg(long)]
    vm: bool,
    /// Return only once the template is `synced`, or `stored` in the shared store
    #[arg(long, value_name = "LEVEL")]
    wait: Option<Level>,
    /// Of many tasks, how many to have under way
    #[arg(short, long, default_value_t = 8, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    jobs: u16,
    /// Of many tasks, also build those that have not changed, in case their images have
    #[arg(long)]
    refresh: bool,
}

fn secret(text: &str) -> Result<(String, Secret)> {
    let (mut id, mut file, mut variable, mut is_variable) = (None, None, None, false);
    for field in text.split(',') {
        match field.split_once('=') {
            Some(("id", value)) => id = Some(value),
            Some(("src" | "source", value)) => file = Some(value),
            Some(("env", value)) => variable = Some(value),
            Some(("type", kind @ ("file" | "env"))) => is_variable = kind == "env",
            _ => bail!("write id=ID,src=FILE or id=ID,env=VARIABLE"),
        }
    }
    let id = id.context("it has no id=ID")?;
    let value = match file.filter(|_| !is_variable) {
        Some(file) => {
            std::fs::read(file).map_err(|e| anyhow::anyhow!("cannot read {file}: {e}"))?
        }
        None => {
            let name = variable.or(file).unwrap_or(id);
            let value = std::env::var_os(name).with_context(|| format!("{name} is not set"))?;
            value.into_encoded_bytes()
        }
    };
    if value.len() > MOST_SECRET_BYTES {
        bail!("it is over {MOST_SECRET_BYTES} bytes");
    }
    Ok((id.to_owned(), Secret(value)))
}

impl Args {
    /// Returns the options that all builds of this command have in common.
    fn request(&self) -> BuildRequest {
        BuildRequest {
            args: self.build_arg.iter().cloned().collect(),
            secrets: self.secret.iter().cloned().collect(),
            target: self.target.clone(),
            no_cache: self.no_cache,
            cpus: self.cpu,
            memory_mib: self.memory,
            start_command: self.start_cmd.clone(),
            ready_command: self.ready_cmd.clone(),
            lazy: self.lazy,
            vm: self.vm,
            ..BuildRequest::default()
        }
    }
}

pub async fn run(client: &Client, args: Args, global: &Global) -> Result<()> {
    let dir =
        args.dir.canonicalize().with_context(|| format!("cannot open {}", args.dir.display()))?;
    if !dir.is_dir() {
        let message = format!("{} is not a directory", args.dir.display());
        return Err(hinted(message, "give the context, and name a Dockerfile with -f"));
    }
    if let Some(level) = args.wait {
        client.check_level(level).await?;
    }
    let interrupted = interruption()?;
    let Some(file) = args.file.clone().or_else(|| task::dockerfile_in(&args.dir)) else {
        return many::run(client, &args, &interrupted, global).await;
    };
    let name =
        args.name.clone().unwrap_or_else(|| task::name_for(dir.file_name().unwrap_or_default()));
    let request = BuildRequest { name: name.to_lowercase(), ..args.request() };
    let task = interrupted.run_until_cancelled(Task::read(dir, file, request)).await;
    let task = task.context("interrupted")??;
    let built = task.build(client, &interrupted, show).await?;
    let name = &task.request.name;
    let (build, tally) = built.map_err(|failure| {
        // The log has it too, unless it was cut short.
        failure.output.iter().for_each(|line| print::note(format_args!("  ! {}", plain(line))));
        maybe_hinted(failure.message, failure.hint).context(format!("cannot build `{name}`"))
    })?;
    task.reach(client, args.wait, &interrupted).await?;
    print::note(format_args!(
        "the template `{name}` is ready: {} steps run, {} cached",
        tally.steps_run, tally.steps_cached
    ));
    print::plain(global, name, &json!({"name": name, "build": build, "work": tally}))
}

/// A token that SIGINT and SIGTERM cancel.
pub fn interruption() -> Result<CancellationToken> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let token = CancellationToken::new();
    let guard = token.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => drop(guard),
            _ = terminate.recv() => drop(guard),
        }
    });
    Ok(token)
}

/// Removes colour codes, which would otherwise be shown as escapes.
fn plain(line: &str) -> String {
    let mut parts = line.split("\x1b[");
    let start = parts.next().unwrap_or_default().to_owned();
    let texts = parts.map(|part| part.split_once(char::is_alphabetic).map_or("", |(_, text)| text));
    texts.fold(start, |all, text| all + text).replace('\t', "    ")
}

fn show(LogLine { kind, text, .. }: &LogLine) {
    let start = match kind {
        LogKind::Step => "",
        LogKind::Note => "  ",
        LogKind::Output => "  | ",
        LogKind::Warning => "  warning: ",
    };
    print::note(format_args!("{start}{}", plain(text)));
}
