//! `aenv upload`.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aenv_client::{Client, Files, Kind, Sandbox};
use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use tokio_util::io::ReaderStream;

use super::{AT_ONCE, join, own_name, script, warn};
use crate::ids;

const READ_BYTES: usize = 256 << 10;
/// The modes that the agent gives to new files and directories.
const NEW_FILE_MODE: u32 = 0o644;
const NEW_DIR_MODE: u32 = 0o755;
const ROOT: Option<&str> = Some("0");

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    sandbox: ids::One,
    /// A file or a directory here; `DIR/.` is what the directory holds
    local: String,
    /// The copy's path, or a directory to put it in [default: the working directory]
    remote: Option<String>,
    /// Who owns the copy, and in whose home a relative path starts [default: the image's user]
    #[arg(long, short)]
    user: Option<String>,
}

struct Item {
    local: PathBuf,
    remote: String,
    mode: u32,
}

/// All that is to be copied. A directory comes before what it holds.
#[derive(Default)]
struct Plan {
    dirs: Vec<Item>,
    files: Vec<Item>,
    /// Each link's text, and then its path.
    links: Vec<[String; 2]>,
}

pub async fn run(client: &Client, args: &Args) -> Result<()> {
    let source =
        fs::metadata(&args.local).with_context(|| format!("cannot read {}", args.local))?;
    if !source.is_file() && !source.is_dir() {
        bail!("{} is neither a file nor a directory", args.local);
    }
    let sandbox = args.sandbox.find(client).await?;
    let (user, files) = (args.user.as_deref(), sandbox.files(args.user.as_deref()));
    let target = target(files, args).await?;
    let is_new = files.stat(&target).await?.is_none();
    let bar = super::bar();
    let plan = Plan::of(args.local.as_ref(), source, target.clone(), &bar)?;

    let mut modes: BTreeMap<u32, Vec<&str>> = BTreeMap::new();
    for dir in &plan.dirs {
        // One that was there, such as /tmp, keeps its mode.
        if files.make_dir(&dir.remote).await? && dir.mode != NEW_DIR_MODE {
            modes.entry(dir.mode).or_default().push(&dir.remote);
        }
    }
    let sent = stream::iter(&plan.files).map(|file| send(files, file, &bar));
    sent.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
    for file in plan.files.iter().filter(|file| !is_new || file.mode != NEW_FILE_MODE) {
        modes.entry(file.mode).or_default().push(&file.remote);
    }
    if !make_links(&sandbox, user, &plan.links).await.context("cannot make a link")? {
        warn(&bar, format_args!("links are left out, as the image has no `sh` or no `ln`"));
    }
    if !set_modes(&sandbox, &modes).await.context("cannot set a mode")? {
        warn(&bar, format_args!("modes are not kept, as the image has no `sh` or no `chmod`"));
    }
    super::finish(&bar, target);
    Ok(())
}

/// The copy's absolute path in the guest.
async fn target(files: Files<'_>, args: &Args) -> Result<String> {
    let remote = args.remote.as_deref().unwrap_or_default();
    if remote.ends_with('/') {
        files.make_dir(remote).await?;
    }
    Ok(match (files.stat(remote).await?, own_name(&args.local)) {
        (Some(dir), Some(name)) if dir.kind() == Kind::Directory => join(&dir.path, name),
        (Some(entry), _) => entry.path,
        (None, _) if remote.starts_with('/') => remote.to_owned(),
        (None, _) => {
            let home =
                files.stat("~").await?.context("the user has no home: give an absolute path")?;
            join(&home.path, remote.strip_prefix("~/").unwrap_or(remote))
        }
    })
}

impl Plan {
    fn of(local: &Path, found: Metadata, remote: String, bar: &ProgressBar) -> Result<Self> {
        let (mut plan, mut left) = (Self::default(), vec![(local.to_owned(), found, remote)]);
        while let Some((local, found, remote)) = left.pop() {
            let unreadable = || format!("cannot read {}", local.display());
            let mode = found.permissions().mode() & 0o777;
            if found.is_file() {
                bar.inc_length(found.len());
                plan.files.push(Item { local, remote, mode });
            } else if found.is_symlink() {
                let text = fs::read_link(&local).with_context(unreadable)?;
                plan.links.push([utf8(&text)?.to_owned(), remote]);
            } else if found.is_dir() {
                for entry in fs::read_dir(&local).with_context(unreadable)? {
                    let entry = entry.with_context(unreadable)?;
                    let remote = join(&remote, utf8(entry.file_name().as_ref())?);
                    left.push((entry.path(), entry.metadata().with_context(unreadable)?, remote));
                }
                plan.dirs.push(Item { local, remote, mode });
            } else {
                warn(bar, format_args!("{} is left out: it is a special file", local.display()));
            }
        }
        Ok(plan)
    }
}

fn utf8(name: &Path) -> Result<&str> {
    name.to_str().with_context(|| format!("cannot upload {name:?}: its name is not UTF-8"))
}

async fn send(files: Files<'_>, item: &Item, bar: &ProgressBar) -> Result<()> {
    let sent = async {
        let (file, bar) = (tokio::fs::File::open(&item.local).await?, bar.clone());
        let content = ReaderStream::with_capacity(file, READ_BYTES);
        let content = content.inspect_ok(move |piece| bar.inc(piece.len() as u64));
        anyhow::Ok(files.upload(&item.remote, content).await.map(drop)?)
    };
    sent.await.with_context(|| format!("cannot upload {}", item.local.display()))
}

/// Returns false if the image lacks the shell or the program for this.
async fn make_links(sandbox: &Sandbox, user: Option<&str>, links: &[[String; 2]]) -> Result<bool> {
    const SCRIPT: &str = r#"while [ $# -gt 0 ]; do ln -sfT -- "$1" "$2" || exit; shift 2; done"#;
    for batch in links.chunks(script::MOST_ARGUMENTS / 2) {
        let run = |user| script::run(sandbox, user, SCRIPT, batch.iter().flatten().map(|a| &**a));
        // As the user, to be its owner. But the agent also writes files where the user cannot.
        let made = match run(user).await {
            Err(_) => run(ROOT).await?,
            Ok(made) => made,
        };
        if made.is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns false if the image lacks the shell or the program for this.
async fn set_modes(sandbox: &Sandbox, modes: &BTreeMap<u32, Vec<&str>>) -> Result<bool> {
    for (mode, paths) in modes {
        let chmod = format!(r#"chmod {mode:o} "$@""#);
        for batch in paths.chunks(script::MOST_ARGUMENTS) {
            if script::run(sandbox, ROOT, &chmod, batch.iter().copied()).await?.is_none() {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
