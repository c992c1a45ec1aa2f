//! Adding an account, as `useradd --create-home` would.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::Path;

use aenv_types::build::guest::NewUser;

use super::At;
use crate::accounts::Accounts;
use crate::wire::{Fault, Result};

/// Where a distribution's package puts it, so that installing that replaces ours.
const SUDO: &str = "/usr/bin/sudo";
const OTHER_SUDOS: [&str; 2] = ["/bin/sudo", "/usr/local/bin/sudo"];

pub fn add(NewUser { name, privileged }: &NewUser) -> Result<()> {
    let fits = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if Accounts::read("/").find(name).is_none() {
        let starts_well = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
        if !starts_well || !name.chars().all(fits) {
            return Err(Fault::invalid(format!("{name:?} cannot be the name of a user")));
        }
        let uid = Accounts::read("/")
            .free_id(1000..60000)
            .ok_or_else(|| Fault::invalid("no id is free"))?;
        let gid = group(name, uid)?;
        let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
        append("/etc/passwd", &format!("{name}:x:{uid}:{gid}::/home/{name}:{shell}"))?;
        append("/etc/shadow", &format!("{name}:*::0:99999:7:::"))?;
        let home = Path::new("/home").join(name);
        fs::create_dir_all(&home)
            .and_then(|()| copy_missing(Path::new("/etc/skel"), &home, (uid, gid)))
            .at("make", &home)?;
    }
    if *privileged { grant(name) } else { Ok(()) }
}

/// The group's id, which is `new_id` unless it exists.
fn group(name: &str, new_id: u32) -> Result<u32> {
    if let Some(id) = Accounts::read("/").group(name) {
        return Ok(id);
    }
    append("/etc/group", &format!("{name}:x:{new_id}:"))?;
    append("/etc/gshadow", &format!("{name}:!::")).map(|()| new_id)
}

/// Rewrites a file's lines. An image that lacks the file does not use it.
fn edit(path: &str, change: impl FnOnce(&mut Vec<Vec<u8>>)) -> Result<()> {
    let Ok(text) = fs::read(path) else { return Ok(()) };
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    let mut lines: Vec<_> = lines.map(|l| l.strip_suffix(b"\n").unwrap_or(l).to_vec()).collect();
    change(&mut lines);
    lines.push(Vec::new());
    fs::write(path, lines.join(&b'\n')).at("write", path)
}

fn append(path: &str, line: &str) -> Result<()> {
    edit(path, |lines| {
        if !lines.iter().any(|had| had == line.as_bytes()) {
            lines.push(line.into());
        }
    })
}

/// Copies what `home` lacks of `skeleton`.
fn copy_missing(skeleton: &Path, home: &Path, owner: (u32, u32)) -> io::Result<()> {
    for entry in fs::read_dir(skeleton).into_iter().flatten() {
        let entry = entry?;
        let (kind, path) = (entry.file_type()?, home.join(entry.file_name()));
        if path.symlink_metadata().is_ok() {
            continue;
        } else if kind.is_dir() {
            fs::create_dir(&path).and_then(|()| copy_missing(&entry.path(), &path, owner))?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, &path)?;
        } else if kind.is_file() {
            fs::copy(entry.path(), &path)?;
        } else {
            continue;
        }
        lchown(&path, Some(owner.0), Some(owner.1))?;
    }
    lchown(home, Some(owner.0), Some(owner.1))
}

fn grant(name: &str) -> Result<()> {
    let free = Accounts::read("/").free_id((100..1000).rev());
    let gid = group("sudo", free.ok_or_else(|| Fault::invalid("no id is free"))?)?;
    for path in ["/etc/group", "/etc/gshadow"] {
        edit(path, |lines| {
            let Some(line) = lines.iter_mut().find(|line| line.starts_with(b"sudo:")) else {
                return;
            };
            if !line.split(|byte| b":,".contains(byte)).any(|word| word == name.as_bytes()) {
                let comma = if line.ends_with(b":") { "" } else { "," };
                line.extend([comma, name].concat().bytes());
            }
        })?;
    }
    let rule = format!("{name} ALL=(ALL:ALL) NOPASSWD: ALL");
    append("/etc/sudoers", &rule)?;
    // This one also holds for a sudo that a later step installs.
    let rules = Path::new("/etc/sudoers.d").join(name);
    make(&rules, 0o440, |path| fs::write(path, rule + "\n"))?;
    make(Path::new("/code"), 0o777, |path| fs::create_dir(path))?;
    if OTHER_SUDOS.iter().any(|path| Path::new(path).exists()) {
        return Ok(());
    }
    // Only the group may run it, which is the one check that it needs.
    make(Path::new(SUDO), 0o4750, |path| {
        fs::copy("/proc/self/exe", path).and_then(|_| lchown(path, Some(0), Some(gid)))
    })
}

fn make(path: &Path, mode: u32, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    if path.symlink_metadata().is_ok() {
        return Ok(());
    }
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| make(path))
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .at("make", path)
}
