//! The tar file that `docker save` writes. Its members are read in place.

use std::collections::HashMap;
use std::io::{self, BufReader, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aenv_disks::Scratch;
use serde::Deserialize;

use crate::compression::Compression;
use crate::config::Config;
use crate::fetch::Extent;
use crate::manifest;
use crate::unpack::clean;
use crate::{ImageConfig, LayerInfo, OpenError, Reference, digest};

/// One image of an archive.
pub(crate) struct Saved {
    pub config: ImageConfig,
    pub layers: Vec<LayerInfo>,
    /// Each layer's bytes, and whether its digest is that of those bytes as stored.
    pub extents: Vec<(Extent, bool)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Item {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

enum Member {
    File(Extent),
    Link(Vec<u8>),
}

struct Members(HashMap<Vec<u8>, Member>);

pub(crate) fn open(
    path: &Path,
    wanted: Option<&Reference>,
    scratch: &Scratch,
) -> Result<Saved, OpenError> {
    let unreadable = |source| OpenError::Read { path: path.to_owned(), source };
    let foreign = |source| OpenError::NotAnArchive { path: path.to_owned(), source };
    let whole = Extent::open(path).and_then(|file| expand(file, scratch)).map_err(unreadable)?;
    let members = Members::list(&whole).map_err(foreign)?;
    let read = |name: &str| members.get(name).and_then(Extent::read_document).map_err(foreign);

    let item = select(manifest::parse("manifest", &read("manifest.json")?)?, wanted)?;
    let config = read(&item.config)?;
    if let Some(expected) = digest_in_name(item.config.trim_end_matches(".json")) {
        manifest::verify("configuration", &config, &expected)?;
    }
    let names = item.layers.unwrap_or_default();
    let stored: io::Result<Vec<_>> = names.iter().map(|name| members.get(name)).collect();
    let stored = stored.map_err(foreign)?;
    // The configuration's digest names the image, as an archive need have no manifest.
    let parsed: Config = manifest::parse("configuration", &config)?;
    let (config, diff_ids) = parsed.accept(stored.len(), digest::of(&config))?;

    let mut saved = Saved { config, layers: Vec::new(), extents: Vec::new() };
    for ((name, extent), diff_id) in names.iter().zip(stored).zip(diff_ids) {
        let compression = Compression::of(&extent).map_err(unreadable)?;
        let digest = digest_in_name(name);
        let has_digest = digest.is_some() || compression == Compression::None;
        let digest = digest.unwrap_or_else(|| diff_id.clone());
        saved.layers.push(LayerInfo { digest, diff_id, size: extent.len() });
        saved.extents.push((extent, has_digest));
    }
    Ok(saved)
}

/// Decompresses the archive into a scratch file, as a compressed one cannot be read in place.
fn expand(file: Extent, scratch: &Scratch) -> io::Result<Extent> {
    let compression = Compression::of(&file)?;
    if compression == Compression::None {
        return Ok(file);
    }
    let mut plain = scratch.file()?;
    io::copy(&mut compression.decode(BufReader::new(file))?, &mut plain)?;
    plain.file.rewind()?;
    Extent::whole(plain.file)
}

fn digest_in_name(name: &str) -> Option<String> {
    let digest = format!("sha256:{}", name.rsplit(['/', ':']).next()?);
    digest::hex_of(&digest).is_some().then_some(digest)
}

fn select(mut items: Vec<Item>, wanted: Option<&Reference>) -> Result<Item, OpenError> {
    let tags = |item: &Item| item.repo_tags.clone().unwrap_or_default();
    let names = items.iter().flat_map(tags).collect();
    let Some(wanted) = wanted else {
        return match items.len() {
            1 => Ok(items.remove(0)),
            count => Err(OpenError::Ambiguous { count, names }),
        };
    };
    let matches = |tag: &String| tag.parse().is_ok_and(|tag: Reference| tag == *wanted);
    let found = items.into_iter().find(|item| tags(item).iter().any(matches));
    found.ok_or_else(|| OpenError::NoSuchName { wanted: wanted.to_string(), names })
}

impl Members {
    fn list(whole: &Extent) -> io::Result<Self> {
        let mut members = HashMap::new();
        for entry in tar::Archive::new(whole.file()).entries_with_seek()? {
            // The library's message quotes the bytes that it could not parse.
            let entry = entry.map_err(|_| io::Error::other("it is not a whole tar file"))?;
            let name = clean(entry.path()?.as_os_str().as_bytes());
            let kind = entry.header().entry_type();
            let member = match entry.link_name_bytes() {
                // Layers that occur twice are stored once.
                Some(target) if kind.is_symlink() => {
                    Member::Link(clean(&[&name, &b"/../"[..], &target].concat()))
                }
                Some(target) if kind.is_hard_link() => Member::Link(clean(&target)),
                _ => Member::File(whole.part(entry.raw_file_position(), entry.size())?),
            };
            members.insert(name, member);
        }
        Ok(Self(members))
    }

    fn get(&self, name: &str) -> io::Result<Extent> {
        let mut member = self.0.get(&clean(name.as_bytes()));
        for _ in 0..8 {
            match member {
                Some(Member::File(extent)) => return Ok(extent.clone()),
                Some(Member::Link(target)) => member = self.0.get(target),
                None => break,
            }
        }
        Err(io::Error::other(format!("it has no {}", name.escape_debug())))
    }
}
