//! The empty filesystem under every image.

use std::path::Path;
use std::process::{Command, Stdio};

use aenv_types::MIB;

use super::{ConvertError, TOOL_PATH};

const SMALLEST_DISK: u64 = 64 * MIB;
const JOURNAL_MIB: u64 = 64;
/// Linux 5.10 knows all of these features. `resize_inode` is left out for the 4 MiB that it writes.
const FEATURES: &str = "none,has_journal,ext_attr,dir_index,filetype,extent,64bit,flex_bg,\
    sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum";
/// A new drive reads as zeros, so the inode tables and the journal count as zeroed unwritten.
/// Otherwise every guest would zero them in the background, into its own top.
const EXTENDED: &str = "nodiscard,assume_storage_prezeroed=1,root_owner=0:0";

pub(super) fn check_size(disk_bytes: u64) -> Result<(), ConvertError> {
    if disk_bytes < SMALLEST_DISK || !disk_bytes.is_multiple_of(4096) {
        return Err(ConvertError::DiskSize(disk_bytes));
    }
    Ok(())
}

pub(super) fn run(disk: &Path, disk_bytes: u64) -> Result<(), ConvertError> {
    let journal_mib = JOURNAL_MIB.min(disk_bytes / MIB / 16);
    let mut command = Command::new("mke2fs");
    command.env_clear().env("PATH", TOOL_PATH).stdin(Stdio::null());
    // An empty configuration and the plainest type, so that the host decides nothing.
    command.env("MKE2FS_CONFIG", "/dev/null");
    command.args(["-qF", "-t", "ext2", "-T", "default", "-O", FEATURES, "-E", EXTENDED]);
    command.args(["-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-e", "remount-ro"]);
    command.args(["-J", &format!("size={journal_mib}")]);
    command.arg(disk).arg((disk_bytes / 4096).to_string());
    let output = command.output().map_err(ConvertError::NoMkfs)?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        return Err(ConvertError::Mkfs { status: output.status, said });
    }
    Ok(())
}
