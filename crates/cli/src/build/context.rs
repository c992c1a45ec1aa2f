//! A directory as a build's context: its files, less those that `.dockerignore` names.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aenv_dockerfile::{decode, read_ignore_file};
use aenv_types::build::{Ignore, MOST_CONTEXT_BYTES, MOST_CONTEXT_FILES};
use anyhow::{Context as _, Result, bail};
use sha2::{Digest, Sha256};
use tar::{Builder, Header, HeaderMode};

use crate::failure::hinted;

pub struct Context {
    root: PathBuf,
    /// The files, with paths that are relative to the root.
    files: Vec<(PathBuf, Metadata)>,
    /// The SHA-256 of the files' names, modes and contents.
    pub digest: String,
}

fn ignore_file(root: &Path, dockerfile: &Path) -> Result<Ignore> {
    for path in [dockerfile.with_added_extension("dockerignore"), root.join(".dockerignore")] {
        let read = || Ok::<_, anyhow::Error>(decode(&fs::read(&path)?)?);
        if !path.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            let text = read().with_context(|| format!("cannot read {}", path.display()))?;
            return Ok(read_ignore_file(&text));
        }
    }
    Ok(Ignore::default())
}

impl Context {
    pub fn read(root: &Path, dockerfile: &Path) -> Result<Self> {
        let mut context = Self { root: root.to_owned(), files: Vec::new(), digest: String::new() };
        context.list(Path::new(""), &ignore_file(root, dockerfile)?, &mut 0)?;
        context.digest = context.walk(None)?;
        Ok(context)
    }

    /// Links are not followed, so nothing outside the root is read.
    fn list(&mut self, directory: &Path, ignore: &Ignore, bytes: &mut u64) -> Result<()> {
        let full = self.root.join(directory);
        let entries = fs::read_dir(&full).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let mut entries = entries.with_context(|| format!("cannot read {}", full.display()))?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let path = directory.join(entry.file_name());
            let found =
                entry.metadata().with_context(|| format!("cannot read {}", path.display()))?;
            let (text, is_dir) = (path.to_string_lossy(), found.is_dir());
            let wanted = !ignore.excludes(&text);
            let is_entered = is_dir && (wanted || ignore.may_include_under(&text));
            if is_entered || (wanted && (found.is_file() || found.is_symlink())) {
                *bytes = bytes.saturating_add(if is_dir { 0 } else { found.len() });
                self.files.push((path.clone(), found));
            }
            if *bytes > MOST_CONTEXT_BYTES || self.files.len() >= MOST_CONTEXT_FILES {
                let limits =
                    format!("{} GiB or {MOST_CONTEXT_FILES} files", MOST_CONTEXT_BYTES >> 30);
                let message = format!("the context {} has more than {limits}", self.root.display());
                return Err(hinted(message, "name what the build does not need in .dockerignore"));
            }
            if is_entered {
                self.list(&path, ignore, bytes)?;
                // An ignored directory is sent only for what is left in it.
                self.files.pop_if(|(last, _)| !wanted && *last == path);
            }
        }
        Ok(())
    }

    /// Writes the context as a tar archive to an unlinked temporary file.
    pub fn tar(&self) -> Result<File> {
        let mut file = tempfile::tempfile().context("cannot make a temporary file")?;
        let mut tar = Builder::new(BufWriter::with_capacity(1 << 18, file.try_clone()?));
        if self.walk(Some(&mut tar))? != self.digest {
            bail!("the context {} changed while it was being read", self.root.display());
        }
        tar.into_inner()?.flush()?;
        file.rewind()?;
        Ok(file)
    }

    /// Returns the digest of the files, and appends the very bytes that were hashed to `tar`.
    fn walk(&self, mut tar: Option<&mut Builder<BufWriter<File>>>) -> Result<String> {
        let mut digest = Sha256::new();
        for (name, found) in &self.files {
            let path = self.root.join(name);
            let mut add = || -> io::Result<()> {
                let mut header = Header::new_gnu();
                header.set_metadata_in_mode(found, HeaderMode::Complete);
                let target = found.is_symlink().then(|| fs::read_link(&path)).transpose()?;
                digest.update(format!("{name:?} {} {} {target:?}", found.mode(), header.size()?));
                let file = found.is_file().then(|| File::open(&path)).transpose()?;
                let mut data = Digesting(file.map(|file| file.take(found.len())), &mut digest);
                match (tar.as_mut(), target) {
                    (None, _) => io::copy(&mut data, &mut io::sink()).map(drop),
                    (Some(tar), Some(target)) => tar.append_link(&mut header, name, target),
                    (Some(tar), None) => tar.append_data(&mut header, name, data),
                }
            };
            add().with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(hex::encode(digest.finalize()))
    }
}

struct Digesting<'a, R>(Option<R>, &'a mut Sha256);

impl<R: Read> Read for Digesting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.as_mut().map_or(Ok(0), |file| file.read(buffer))?;
        self.1.update(&buffer[..count]);
        Ok(count)
    }
}
