//! Mounting volumes with the kernel's own NFS client. Every call here waits for the host.

use std::ffi::CString;
use std::fs;
use std::path::Path;

use aenv_types::network::{GATEWAY_ADDRESS, VOLUME_PORT};
use aenv_types::sandbox::Mount;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::step::Step;
use crate::wire::{Fault, Result};
use crate::{console, links};

/// With `write=wait` a write has reached the host when it returns. So others see it at once, and
/// no capture holds it back for a fork to write over newer data. The cache settings bound how late
/// the guest sees what others write.
const OPTIONS: &str = "vers=3,proto=tcp,mountvers=3,mountproto=tcp,sec=sys,hard,nolock,noacl,\
                       write=wait,actimeo=1,lookupcache=positive";

/// Settings with their values for a guest that has volumes, and the kernel's defaults. Pages sent
/// with `write=wait` count against the dirty limit until the periodic writeback commits them, so by
/// default a large write would stand still for 30 s.
const WRITEBACK: [(&str, &str, &str); 2] = [
    ("/proc/sys/vm/dirty_expire_centisecs", "50", "3000"),
    ("/proc/sys/vm/dirty_writeback_centisecs", "10", "500"),
];

/// Detaches the volumes that a snapshot came with, and mounts each of `mounts` that it can.
pub fn replace(mounts: &[Mount]) -> Result<()> {
    let table = fs::read("/proc/self/mounts").step("list the mounts")?;
    for path in mount_points(&table).iter().rev() {
        let detached = rustix::mount::unmount(path.as_slice(), UnmountFlags::DETACH);
        console::tolerate(detached.step(format_args!("detach {}", path.escape_ascii())));
    }
    for (setting, prompt, default) in WRITEBACK {
        let set = fs::write(setting, if mounts.is_empty() { default } else { prompt });
        console::tolerate(set.step(format_args!("set {setting}")));
    }
    let outcomes: Vec<_> = mounts.iter().map(mount).collect();
    outcomes.into_iter().collect()
}

fn mount(Mount { volume, name, path }: &Mount) -> Result<()> {
    let step = format!("mount the volume `{name}` at {path}");
    fs::create_dir_all(path).map_err(|error| {
        let why = match Path::new(path).symlink_metadata() {
            Ok(_) => "it is not a directory".to_owned(),
            Err(_) => error.to_string(),
        };
        Fault::already_exists(format!("cannot {step}: {why}"))
    })?;
    let source = format!("{GATEWAY_ADDRESS}:/{volume}");
    let server = format!("addr={GATEWAY_ADDRESS},port={VOLUME_PORT},mountport={VOLUME_PORT}");
    let options = CString::new(format!("{OPTIONS},{server}")).unwrap_or_default();
    // Another sandbox may have written what is there.
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    let mount = |at: &Path| rustix::mount::mount(source, at, "nfs", flags, &*options);
    Ok(links::cover(path, mount).step(step)?)
}

/// Where the kernel's table shows volumes, bind mounts of them included.
fn mount_points(table: &[u8]) -> Vec<Vec<u8>> {
    let source = format!("{GATEWAY_ADDRESS}:/");
    let lines = table.split(|&byte| byte == b'\n');
    let ours = lines.filter(|line| line.starts_with(source.as_bytes()));
    ours.filter_map(|line| line.split(|&byte| byte == b' ').nth(1)).map(unescape).collect()
}

/// White space and backslashes are written as a backslash and three octal digits.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(<[u8]>::split_first_chunk::<3>) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend_from_slice(rest);
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_volumes_are_found_in_the_table_of_mounts() {
        let table = format!(
            "/dev/vda / ext4 rw 0 0\n{GATEWAY_ADDRESS}:/v /my\\040data\\134x nfs rw 0 0\n\
             192.0.2.1:/v /other nfs rw 0 0\n"
        );
        assert_eq!(mount_points(table.as_bytes()), [b"/my data\\x"]);
    }
}
