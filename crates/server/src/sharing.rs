//! What every node of a cluster must have the same of, besides the store.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;

use aenv_catalog::Catalog;
use aenv_cli::data_dir::DataDir;
use aenv_cli::failure::hinted;
use aenv_net::Authority;
use aenv_types::random_hex;
use anyhow::{Context, Result};

const EGRESS: &str = "egress";
const VOLUMES: &str = "volumes";
const VOLUMES_MARK: &str = "aenv-volumes";

/// The authority behind injected headers. A guest goes on trusting it on whichever node it resumes.
pub async fn egress_authority(data_dir: &DataDir, catalog: &Catalog) -> Result<Authority> {
    if catalog.node().is_none() {
        return Ok(Authority::load_or_create(&data_dir.authorities(), EGRESS)?);
    }
    Ok(aenv_cluster::agreed_authority(catalog, EGRESS).await?)
}

/// Refuses a node that would not find the files of the cluster's volumes in `dir`.
pub async fn check_volumes(dir: Option<&Path>, catalog: &Catalog) -> Result<()> {
    let hint = "give every node --volumes with one directory on a filesystem that they all mount";
    let Some(dir) = dir else {
        return match catalog.agreements.get(VOLUMES).await? {
            Some(_) => Err(hinted("the cluster has volumes, and this node has no --volumes", hint)),
            None => Ok(()),
        };
    };
    let mark = mark_of(dir).with_context(|| format!("cannot use {} for volumes", dir.display()))?;
    if catalog.agreements.agree(VOLUMES, &mark).await? != mark {
        let problem = format!("{} is not where the other nodes keep volumes", dir.display());
        return Err(hinted(problem, hint));
    }
    Ok(())
}

/// A random name that the first node to come leaves in the directory.
fn mark_of(dir: &Path) -> std::io::Result<String> {
    let path = dir.join(VOLUMES_MARK);
    if !path.try_exists()? {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(random_hex::<16>().as_bytes())?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(&path) {
            Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => return Err(lost.error),
            _ => fs::File::open(dir)?.sync_all()?,
        }
    }
    fs::read_to_string(path)
}
