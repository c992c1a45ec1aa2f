//! Has the usual TLS clients trust one more certificate, without running a program of the image.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::step::{Step, StepError};

/// Where `update-ca-certificates` looks, so that a bundle it writes anew still has the certificate.
const CERTIFICATE: &str = "usr/local/share/ca-certificates/aenv.crt";
/// The certificate bundles of Debian and Alpine, Fedora, SUSE, and LibreSSL.
const BUNDLES: [&str; 4] = [
    "etc/ssl/certs/ca-certificates.crt",
    "etc/pki/tls/certs/ca-bundle.crt",
    "etc/ssl/ca-bundle.pem",
    "etc/ssl/cert.pem",
];
/// These variables point clients that bring their own root certificates at a bundle instead.
const BUNDLE_VARIABLES: [&str; 5] =
    ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "REQUESTS_CA_BUNDLE"];

pub fn installed(root: &Path) -> Option<String> {
    fs::read_to_string(root.join(CERTIFICATE)).ok()
}

/// Replaces the certificate that was installed before, and gives the variables for commands.
pub fn install(root: &Path, pem: Option<&str>) -> Result<Vec<(&'static str, String)>, StepError> {
    let old = installed(root);
    let mut bundles = bundles(root);
    if bundles.is_empty() && pem.is_some() {
        bundles.push(root.join(BUNDLES[0]));
    }
    for bundle in bundles {
        let mut text = match fs::read(&bundle) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            text => text.step(format_args!("read {}", bundle.display()))?,
        };
        for unwanted in [old.as_deref(), pem].into_iter().flatten() {
            remove(&mut text, unwanted);
        }
        if let Some(pem) = pem {
            if text.last().is_some_and(|last| *last != b'\n') {
                text.push(b'\n');
            }
            text.extend_from_slice(format!("{}\n", pem.trim()).as_bytes());
        }
        match text.is_empty() && old.is_some() {
            true => remove_with_directories(&bundle)?,
            false => write(&bundle, &text)?,
        }
    }
    let certificate = root.join(CERTIFICATE);
    match pem {
        Some(pem) => write(&certificate, pem.as_bytes()).map(|()| variables(root, pem)),
        None if old.is_none() => Ok(Vec::new()),
        None => remove_with_directories(&certificate).map(|()| Vec::new()),
    }
}

/// Removes a file, and the two directories above it if empty, as they may have been made for it.
fn remove_with_directories(path: &Path) -> Result<(), StepError> {
    fs::remove_file(path).step(format_args!("remove {}", path.display()))?;
    path.ancestors().skip(1).take(2).for_each(|empty| drop(fs::remove_dir(empty)));
    Ok(())
}

pub fn variables(root: &Path, pem: &str) -> Vec<(&'static str, String)> {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let mut variables = vec![("NODE_EXTRA_CA_CERTS", text(&root.join(CERTIFICATE)))];
    // A bundle with no other root would cut a client off from every other site.
    let has_roots =
        |path: &PathBuf| fs::metadata(path).is_ok_and(|m| m.len() > pem.len() as u64 + 1);
    if let Some(bundle) = bundles(root).into_iter().find(has_roots) {
        variables.extend(BUNDLE_VARIABLES.map(|name| (name, text(&bundle))));
    }
    variables
}

/// The files behind the names, which are often links to one another.
fn bundles(root: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for file in BUNDLES.iter().filter_map(|name| root.join(name).canonicalize().ok()) {
        if !files.contains(&file) {
            files.push(file);
        }
    }
    files
}

fn remove(text: &mut Vec<u8>, pem: &str) {
    let pem = pem.trim().as_bytes();
    while let Some(start) = memchr::memmem::find(text, pem).filter(|_| !pem.is_empty()) {
        let end = start + pem.len();
        text.drain(start..end + usize::from(text.get(end) == Some(&b'\n')));
    }
}

/// Replaces the file by a rename, so that a running program never reads half a bundle.
fn write(path: &Path, bytes: &[u8]) -> Result<(), StepError> {
    let draft = path.with_extension("aenv-new");
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| fs::write(&draft, bytes))
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .step(format_args!("write {}", path.display()))
}
