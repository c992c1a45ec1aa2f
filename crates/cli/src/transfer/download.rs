//! `aenv download`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aenv_client::{Client, Entry, Files, Kind, Sandbox};
use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;

use super::destination::Dir;
use super::{AT_ONCE, join, own_name, script, warn};
use crate::failure::hinted;
use crate::{ids, print};

/// Each level holds a descriptor, and a guest could list levels without end.
const MOST_DEPTH: usize = 128;
/// The most [`Unfinished`] directories, each of which also holds a descriptor.
const MOST_WAITING: usize = 128;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    sandbox: ids::One,
    /// A file or a directory in the sandbox; `DIR/.` is what the directory holds
    remote: String,
    /// The copy's path, a directory to put it in, or `-` for standard output
    #[arg(default_value = ".")]
    local: String,
    /// In whose home a relative path starts [default: the image's user]
    #[arg(long, short)]
    user: Option<String>,
}

pub async fn run(client: &Client, args: &Args) -> Result<()> {
    let sandbox = args.sandbox.find(client).await?;
    let files = sandbox.files(args.user.as_deref());
    if args.local == "-" {
        let mut content = files.download(&args.remote).await?;
        while let Some(piece) = content.chunk().await? {
            print::bytes(&piece)?;
        }
        return Ok(());
    }
    let missing = || format!("sandbox {} has no {}", sandbox.id(), args.remote);
    let source = files.stat(&args.remote).await?.with_context(missing)?;
    ensure!(source.kind() != Kind::Other, "{} is neither a file nor a directory", args.remote);
    let (parent, name) = place(args)?;
    let copy = Copier { sandbox: &sandbox, files, root: &source, bar: super::bar() };
    let copied = async {
        let dir = Dir::open(&parent)?;
        match (source.kind(), name) {
            (Kind::Directory, name) => {
                let dir = if let Some(name) = name { dir.dir(name)? } else { dir };
                let mut waiting = Vec::new();
                copy.tree(&source, dir, 0, &mut waiting).await?;
                copy.finish(&mut waiting).await
            }
            (_, name) => {
                copy.bar.inc_length(source.size());
                copy.file(&source.path, &dir, name.context("give the copy a name")?, source.mode)
                    .await
            }
        }
    };
    // Dropping the copy removes the files that are not whole.
    tokio::select! {
        copied = copied => copied?,
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
    }
    super::finish(&copy.bar, name.iter().fold(parent, |parent, name| parent.join(name)).display());
    Ok(())
}

/// The directory that gets the copy, and its name there. Neither is the guest's choice.
fn place(args: &Args) -> Result<(PathBuf, Option<&str>)> {
    let local = Path::new(&args.local);
    if args.local.ends_with('/') {
        fs::create_dir_all(local).with_context(|| format!("cannot make {}", args.local))?;
    }
    if local.is_dir() {
        return Ok((local.to_owned(), own_name(&args.remote)));
    }
    // The copy would take the place of a device, or of a link such as /dev/stdout.
    if fs::symlink_metadata(local).is_ok_and(|found| !found.is_file()) {
        let problem = format!("{} is neither a file nor a directory", args.local);
        return Err(hinted(problem, "`-` writes to standard output"));
    }
    match local.parent().zip(local.file_name().and_then(OsStr::to_str)) {
        Some((parent, name)) => Ok((parent.to_owned(), Some(name))),
        None => bail!("{:?} cannot be the copy's path", args.local),
    }
}

/// A directory that lacks only its links. Reading those takes a command, so many go together.
struct Unfinished {
    dir: Dir,
    mode: u32,
    depth: usize,
    links: Vec<Entry>,
}

struct Copier<'a> {
    sandbox: &'a Sandbox,
    files: Files<'a>,
    root: &'a Entry,
    bar: ProgressBar,
}

impl Copier<'_> {
    async fn file(&self, remote: &str, dir: &Dir, name: &str, mode: u32) -> Result<()> {
        let failed = || format!("cannot download {remote}");
        let mut file = dir.file(name)?;
        let mut content = self.files.download(remote).await.with_context(failed)?;
        while let Some(piece) = content.chunk().await.with_context(failed)? {
            file.write(&piece)?;
            self.bar.inc(piece.len() as u64);
        }
        file.finish(mode)
    }

    async fn tree(
        &self,
        remote: &Entry,
        dir: Dir,
        depth: usize,
        waiting: &mut Vec<Unfinished>,
    ) -> Result<()> {
        ensure!(depth <= MOST_DEPTH, "{} is over {MOST_DEPTH} directories deep", self.root.path);
        let (mut files, mut dirs, mut links) = (Vec::new(), Vec::new(), Vec::new());
        for mut entry in self.files.list(&remote.path).await? {
            entry.path = join(&remote.path, &entry.name);
            match entry.kind() {
                _ if entry.is_symlink => links.push(entry),
                Kind::File => files.push(entry),
                Kind::Directory => dirs.push(entry),
                Kind::Other => {
                    let path = entry.path;
                    warn(&self.bar, format_args!("{path} is left out: it is a special file"));
                }
            }
        }
        files.iter().for_each(|file| self.bar.inc_length(file.size()));
        let copies = stream::iter(files)
            .map(async |file| self.file(&file.path, &dir, &file.name, file.mode).await);
        copies.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        for entry in &dirs {
            Box::pin(self.tree(entry, dir.dir(&entry.name)?, depth + 1, waiting)).await?;
        }
        if links.is_empty() {
            return dir.finish(remote.mode);
        }
        waiting.push(Unfinished { dir, mode: remote.mode, depth, links });
        if waiting.len() < MOST_WAITING { Ok(()) } else { self.finish(waiting).await }
    }

    async fn finish(&self, waiting: &mut Vec<Unfinished>) -> Result<()> {
        const SCRIPT: &str = r#"for link do readlink -n "$link" || exit; printf '\0'; done"#;
        let links =
            waiting.iter().flat_map(|place| place.links.iter().map(move |link| (place, link)));
        for batch in links.collect::<Vec<_>>().chunks(script::MOST_ARGUMENTS) {
            let paths = batch.iter().map(|(_, link)| link.path.as_str());
            let texts = script::run(self.sandbox, Some("0"), SCRIPT, paths).await;
            let texts = texts.context("cannot read a link")?.unwrap_or_default();
            let mut texts = texts.split(|&byte| byte == 0).filter(|text| !text.is_empty());
            for (Unfinished { dir, depth, .. }, link) in batch {
                let text = texts.next().map(|text| OsStr::from_bytes(text).into());
                let text = text.unwrap_or_else(|| self.listed_target(link, *depth));
                dir.link(&link.name, text.as_os_str())?;
            }
        }
        waiting.drain(..).try_for_each(|place| place.dir.finish(place.mode))
    }

    /// For an image without `readlink`: where the link leads, relative if that is in the copy.
    fn listed_target(&self, link: &Entry, depth: usize) -> PathBuf {
        let target = Path::new(link.symlink_target.as_deref().unwrap_or_default());
        match target.strip_prefix(self.root.symlink_target.as_ref().unwrap_or(&self.root.path)) {
            Ok(inside) if depth == 0 && inside.as_os_str().is_empty() => ".".into(),
            Ok(inside) => Path::new(&"../".repeat(depth)).join(inside),
            Err(_) => target.to_owned(),
        }
    }
}
