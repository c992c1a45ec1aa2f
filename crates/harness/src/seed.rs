//! Data directories that are prepared once for each build of `aenv`, and copied for each test.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::{Image, Server, cache, output_of};

/// How long the seeds of older builds are kept, for tests that are still using them.
const KEPT_FOR: Duration = Duration::from_secs(3600);

/// The templates that a test's server starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seed {
    /// `tiny`: [`Image::tiny`], in 256 MiB.
    Tiny,
    /// `base`, as `aenv setup` makes it.
    Base,
    /// `base` and `code-interpreter-v1`.
    CodeInterpreter,
    /// `base` and `docker`.
    Docker,
}

/// The `aenv` under test.
pub fn binary() -> PathBuf {
    let beside = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("aenv");
    std::env::var_os("AENV_TEST_BINARY").map_or_else(beside, PathBuf::from)
}

pub(crate) fn lock(path: &Path) -> File {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let file = File::create(path.with_extension("lock")).unwrap();
    file.lock().unwrap();
    file
}

/// Links what is immutable, and copies the rest.
fn copy(from: &Path, to: &Path, link: bool) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (name, kind) = (entry.file_name(), entry.file_type().unwrap());
        let (from, to) = (entry.path(), to.join(&name));
        if kind.is_symlink() {
            std::os::unix::fs::symlink(fs::read_link(from).unwrap(), to).unwrap();
        } else if name == "storage.json" {
            // It has the mark that tells one server's shared store from another's.
        } else if kind.is_dir() && name != "run" {
            copy(&from, &to, link || name == "blobs" || name == "kernel" || name == "bin");
        } else if kind.is_file() && !(link && fs::hard_link(&from, &to).is_ok()) {
            fs::copy(from, to).unwrap();
        }
    }
}

/// Runs in the namespace that the process began in, as the first set-up fetches packages.
fn setup(dir: &Path, flags: &[&str]) {
    let mut command = Command::new("nsenter");
    let outside = crate::namespace::outside();
    command.arg(format!("--net={outside}")).arg(binary()).arg("setup").args(flags);
    command.env("AENV_CONFIG", "/dev/null");
    output_of(command.arg("--data-dir").arg(dir));
}

/// Gives the data directory `dir` the guest kernel of all tests, and nothing else.
pub fn copy_kernel_to(dir: &Path) {
    let kernel = cache().join("kernel-only");
    let _lock = lock(&kernel);
    if !kernel.join("private/kernel").exists() {
        let partial = tempfile::tempdir_in(cache()).unwrap();
        setup(partial.path(), &["--no-base"]);
        fs::rename(partial.keep(), &kernel).unwrap();
    }
    copy(&kernel, dir, false);
}

impl Seed {
    /// Fills the data directory `dir`.
    pub(crate) async fn copy_to(self, dir: &Path) {
        let built = fs::metadata(binary()).expect("`aenv` must be built");
        let seeds = cache().join("seeds");
        let seed = seeds.join(format!(
            "{}-{}-{self:?}-{}",
            built.mtime(),
            built.len(),
            crate::runtime::chosen()
        ));
        let _lock = lock(&seed);
        if !seed.exists() {
            remove_old(&seeds);
            let partial = tempfile::tempdir_in(&seeds).unwrap();
            Box::pin(self.make(partial.path())).await;
            fs::rename(partial.keep(), &seed).unwrap();
        }
        copy(&seed, dir, false);
    }

    async fn make(self, dir: &Path) {
        if matches!(self, Self::CodeInterpreter | Self::Docker) {
            Self::Base.copy_to(dir).await;
            let flag = if self == Self::Docker { "--docker" } else { "--code-interpreter" };
            return setup(dir, &[flag]);
        }
        copy_kernel_to(dir);

        if self == Self::Base {
            fs::create_dir_all(cache().join("images")).unwrap();
            std::os::unix::fs::symlink(cache().join("images"), dir.join("private/images")).unwrap();
            return setup(dir, &[]);
        }
        let mut server = Server::on(dir, self, Vec::new()).await;
        server.pull_sized(&Image::tiny(), "tiny", 1, 256).await.unwrap();
        server.stop();
    }
}

fn remove_old(seeds: &Path) {
    for entry in fs::read_dir(seeds).unwrap().flatten() {
        let age =
            entry.metadata().ok().and_then(|metadata| metadata.modified().ok()?.elapsed().ok());
        if age.is_some_and(|age| age > KEPT_FOR) {
            let _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
        }
    }
}
