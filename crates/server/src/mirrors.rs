//! The server's options for package mirrors.

use std::path::{Path, PathBuf};

use aenv_net::{Mirror, Mirrors};
use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "mirror-args")]
#[command(next_help_heading = "Package mirrors")]
pub struct Args {
    /// A caching proxy through which apt fetches from http:// sources
    #[arg(long, value_name = "URL")]
    apt_proxy: Option<Mirror>,
    /// The index for pip and uv, which usually ends in /simple
    #[arg(long, value_name = "URL")]
    python_index: Option<Mirror>,
    /// The registry for npm
    #[arg(long, value_name = "URL")]
    npm_registry: Option<Mirror>,
    /// Certificates in PEM for builds and sandboxes to trust, besides their image's
    #[arg(long, value_name = "FILE")]
    mirror_ca: Option<PathBuf>,
}

pub fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let roots =
        CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let roots = roots.with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(!roots.is_empty(), "{} holds no certificate in PEM", file.display());
    Ok(roots)
}

impl Args {
    pub fn mirrors(&self) -> Mirrors {
        let Self { apt_proxy, python_index, npm_registry, .. } = self.clone();
        Mirrors { apt_proxy, python_index, npm_registry }
    }

    /// Returns the certificates of `--mirror-ca` encoded anew, so that no key there reaches a guest.
    pub fn roots(&self) -> Result<Option<String>> {
        let pem = |root: &CertificateDer| {
            let lines =
                String::from_iter(root.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n"));
            format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
        };
        let read = |file| Ok(certificates(file)?.iter().map(pem).collect());
        self.mirror_ca.as_deref().map(read).transpose()
    }
}
