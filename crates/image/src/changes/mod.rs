//! Writes the files that a guest under gVisor has changed onto its disk.
//!
//! The host's kernel must not mount that disk, as a guest's kernel or a registry may have written
//! it. So libext2fs does the writing, in a process with no privileges.

mod apply;
mod libext2fs;

use std::io;
use std::path::Path;
use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Child;

pub use self::apply::write_changes;
use crate::FilesystemError;
use crate::filesystem::{confined, outcome, prepare_for_writes};

/// With this one argument, the running program must call [`write_changes`].
pub const WRITE_CHANGES: &str = "write-changes";

/// A process that takes a tar of changes. Dropping this kills it.
#[derive(Debug)]
pub struct ChangesWriter(Child);

impl ChangesWriter {
    /// The filesystem on `disk` first grows to `bytes`, if that is given.
    pub async fn start(disk: &Path, bytes: Option<u64>) -> Result<Self, FilesystemError> {
        prepare_for_writes(disk, bytes).await?;
        let start = async {
            let disk = tokio::fs::File::options().read(true).write(true).open(disk).await?;
            let mut command = confined("/proc/self/exe");
            command.arg(WRITE_CHANGES).stdin(Stdio::piped()).stderr(Stdio::piped());
            command.stdout(disk.into_std().await).spawn()
        };
        start.await.map(Self).map_err(FilesystemError::Write)
    }

    /// Fails if the process has ended, and [`Self::finish`] then says why.
    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(bytes).await
    }

    pub async fn finish(self) -> Result<(), FilesystemError> {
        let output = self.0.wait_with_output().await;
        output.and_then(|output| outcome(output, &[0])).map_err(FilesystemError::Write)
    }
}
