//! Finding Firecracker and its jailer, or installing the release that is known to work.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::Bundle;
use crate::files::{self, At, FileError};
use crate::tool::{self, ToolError};

pub const VERSION: &str = "1.16.1";
/// Patch releases keep the API and the snapshot format.
const SERIES: &str = "1.16.";
/// In this release, a guest's vsock connections can hang after a restore.
const FAULTY: &str = "1.16.0";
const SHA256: &str = "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6";
const MAX_DOWNLOAD: usize = 128 << 20;
const STAGING: &str = ".firecracker-staging-";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Firecracker {
    pub binary: PathBuf,
    pub jailer: PathBuf,
    /// The version that the binary reports, such as `1.16.1`.
    pub version: String,
}

/// Where a release's `.tgz` is, and the checksum that it must have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Release {
    pub url: String,
    pub sha256: String,
}

impl Release {
    pub fn pinned() -> Self {
        let releases = "https://github.com/firecracker-microvm/firecracker/releases/download";
        let url = format!("{releases}/v{VERSION}/firecracker-v{VERSION}-x86_64.tgz");
        Self { url, sha256: SHA256.to_owned() }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum FindError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Tool(#[from] ToolError),
    #[error("{} is not {expected}", path.display())]
    OtherProgram { path: PathBuf, expected: &'static str },
    #[error("{} is version {version}, and aenv needs {VERSION} or a later {SERIES}x", path.display())]
    Version { path: PathBuf, version: String },
    #[error("Firecracker's jailer is not beside it, at {}", .0.display())]
    NoJailer(PathBuf),
    #[error("{} is linked dynamically, and its jail has no libraries; use a static build", .0.display())]
    Dynamic(PathBuf),
}

#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error("cannot download {url}")]
    Download { url: String, source: reqwest::Error },
    #[error("{0} is far larger than a release of Firecracker")]
    Oversize(String),
    #[error("the SHA-256 of {url} is {actual}, not {expected}")]
    Checksum { url: String, expected: String, actual: String },
    #[error("cannot unpack the release")]
    Archive(#[source] io::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("the release does not run here")]
    Unusable(#[source] FindError),
}

/// The `explicit` binary, which must be usable, or else the first usable one in `bin_dir`, in
/// the package and on `PATH`.
pub fn find(explicit: Option<&Path>, bin_dir: &Path) -> Result<Option<Firecracker>, FindError> {
    if let Some(binary) = explicit {
        return examine(binary).map(Some);
    }
    let dirs = [bin_dir.to_owned()].into_iter().chain(Bundle::find(Bundle::firecracker));
    let candidates = dirs.map(|dir| dir.join("firecracker")).chain(tool::on_path("firecracker"));
    Ok(candidates.filter_map(|binary| examine(&binary).ok()).next())
}

fn examine(binary: &Path) -> Result<Firecracker, FindError> {
    let given = std::path::absolute(binary).at("find", binary)?;
    let binary = given.canonicalize().at("find", &given)?;
    let version = supported_version(&binary, "Firecracker")?;
    if names_a_loader(&std::fs::read(&binary).at("read", &binary)?) == Some(true) {
        return Err(FindError::Dynamic(binary));
    }
    // A release names the pair `firecracker-vX-ARCH` and `jailer-vX-ARCH`.
    let suffix = binary.file_name().and_then(|name| name.to_str()?.strip_prefix("firecracker"));
    let twin = binary.with_file_name(format!("jailer{}", suffix.unwrap_or_default()));
    let plain = given.with_file_name("jailer");
    let jailer = [twin, plain.clone()].into_iter().find(|path| tool::is_executable(path));
    let jailer = jailer.ok_or(FindError::NoJailer(plain))?;
    supported_version(&jailer, "Jailer")?;
    Ok(Firecracker { binary, jailer, version })
}

/// Whether a 64-bit ELF file has a `PT_INTERP` among its program headers.
fn names_a_loader(elf: &[u8]) -> Option<bool> {
    const INTERPRETER: [u8; 4] = 3u32.to_le_bytes();
    const HEADER_BYTES: usize = 56;
    elf.strip_prefix(b"\x7fELF\x02")?;
    let start = usize::from_le_bytes(*elf.get(32..)?.first_chunk()?);
    let count = u16::from_le_bytes(*elf.get(56..)?.first_chunk()?);
    let mut headers = elf.get(start..)?.chunks_exact(HEADER_BYTES).take(count.into());
    Some(headers.any(|header| header.starts_with(&INTERPRETER)))
}

fn supported_version(path: &Path, expected: &'static str) -> Result<String, FindError> {
    let said = tool::version_output(path)?;
    let version = said.lines().find_map(|line| line.strip_prefix(expected)?.strip_prefix(" v"));
    match version.map(|version| version.trim().to_owned()) {
        Some(version) if version.starts_with(SERIES) && !version.starts_with(FAULTY) => Ok(version),
        Some(version) => Err(FindError::Version { path: path.to_owned(), version }),
        None => Err(FindError::OtherProgram { path: path.to_owned(), expected }),
    }
}

/// Puts `firecracker` and `jailer` in `bin_dir`. Nothing is written before the checksum holds.
pub async fn install(release: &Release, bin_dir: &Path) -> Result<Firecracker, InstallError> {
    install_with(release, bin_dir, &[]).await
}

/// Like [`install`], with the notices that must go along when the programs are passed on.
pub async fn bundle(release: &Release, dir: &Path) -> Result<Firecracker, InstallError> {
    install_with(release, dir, &["LICENSE", "NOTICE", "THIRD-PARTY"]).await
}

async fn install_with(
    release: &Release,
    bin_dir: &Path,
    notices: &'static [&str],
) -> Result<Firecracker, InstallError> {
    let archive = download(&release.url).await?;
    let actual = hex::encode(Sha256::digest(&archive));
    if !actual.eq_ignore_ascii_case(&release.sha256) {
        let Release { url, sha256: expected } = release.clone();
        return Err(InstallError::Checksum { url, expected, actual });
    }
    let bin_dir = bin_dir.to_owned();
    let placed = tokio::task::spawn_blocking(move || place(&archive, &bin_dir, notices)).await;
    placed.map_err(|error| InstallError::Archive(error.into()))?
}

async fn download(url: &str) -> Result<Vec<u8>, InstallError> {
    let failed = |error: reqwest::Error| InstallError::Download {
        url: url.to_owned(),
        source: error.without_url(),
    };
    let client = reqwest::Client::builder()
        .connect_timeout(Duration::from_secs(15))
        .read_timeout(Duration::from_secs(60))
        .build()
        .map_err(failed)?;
    let response = client.get(url).send().await;
    let mut response = response.and_then(reqwest::Response::error_for_status).map_err(failed)?;
    let mut archive = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        archive.extend_from_slice(&chunk);
        if archive.len() > MAX_DOWNLOAD {
            return Err(InstallError::Oversize(url.to_owned()));
        }
    }
    Ok(archive)
}

fn place(archive: &[u8], bin_dir: &Path, notices: &[&str]) -> Result<Firecracker, InstallError> {
    // The jailer goes first, as it is the other name that `find` looks for.
    const PROGRAMS: [&str; 2] = ["jailer", "firecracker"];
    files::make_dir(bin_dir)?;
    let _lock = files::lock(bin_dir)?;
    files::sweep(bin_dir, |name| name.starts_with(STAGING))?;
    let staging = tempfile::TempDir::with_prefix_in(STAGING, bin_dir).at("write to", bin_dir)?;
    for program in PROGRAMS {
        let path = staging.path().join(program);
        extract(archive, &format!("{program}-v{VERSION}-x86_64"), &path)
            .map_err(InstallError::Archive)?;
        files::set_mode(&path, 0o755)?;
    }
    for notice in notices {
        extract(archive, notice, &staging.path().join(notice)).map_err(InstallError::Archive)?;
    }
    examine(&staging.path().join("firecracker")).map_err(InstallError::Unusable)?;
    for name in notices.iter().chain(&PROGRAMS) {
        let path = bin_dir.join(name);
        std::fs::rename(staging.path().join(name), &path).at("write", &path)?;
    }
    files::sync(bin_dir)?;
    examine(&bin_dir.join("firecracker")).map_err(InstallError::Unusable)
}

fn extract(archive: &[u8], name: &str, to: &Path) -> io::Result<()> {
    let member = format!("release-v{VERSION}-x86_64/{name}");
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        if entry.path()?.ends_with(&member) {
            let mut file = File::create(to)?;
            io::copy(&mut entry, &mut file)?;
            return file.sync_all();
        }
    }
    Err(io::Error::other(format!("it has no {member}")))
}

#[cfg(test)]
mod tests {
    use super::names_a_loader;

    #[test]
    fn a_dynamic_program_is_told_from_a_static_one() {
        let read = |path| std::fs::read(path).unwrap();
        assert_eq!(names_a_loader(&read("/bin/true")), Some(true));
        assert_eq!(names_a_loader(&read("/bin/busybox")), Some(false));
        assert_eq!(names_a_loader(&read("/bin/true")[..40]), None);
    }
}
