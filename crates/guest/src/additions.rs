//! What a sandbox gets that its image may lack. `docs/reference/guest.md` lists it.
//!
//! A template's disk has these files from its boot, and a build on that template must not. So each
//! is given one odd time of modification, which it loses as soon as somebody makes it their own.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use aenv_types::agent::Purpose;
use aenv_types::network::{GATEWAY_ADDRESS, GUEST_ADDRESS};

use crate::build::place::set_time;
use crate::process::PROFILE_SNIPPET;
use crate::step::Step;
use crate::{console, modprobe};

pub const HOSTNAME: &str = "sandbox";
/// A second in the year 2000.
const MARK: u64 = 0x3ae1_7000;
const PASSWD: &str =
    "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/sbin/nologin\n";
const GROUP: &str = "root:x:0:\nnogroup:x:65534:\n";
const PROFILE_FILE: &str = "/etc/profile.d/00-aenv-path.sh";
/// Every other path that may be added, each before the directory that holds it.
const OTHERS: [&str; 11] = [
    PROFILE_FILE,
    "/etc/profile.d",
    "/etc/passwd",
    "/etc/group",
    "/etc/mtab",
    "/etc",
    "/root",
    "/tmp",
    "/run",
    "/lib/modules",
    "/lib",
];

/// The paths and the texts of the files that describe the guest's network.
pub fn network_files() -> [(&'static str, String); 3] {
    let hosts = format!(
        "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
         {GUEST_ADDRESS}\t{HOSTNAME}\n"
    );
    [
        ("/etc/hostname", format!("{HOSTNAME}\n")),
        ("/etc/hosts", hosts),
        ("/etc/resolv.conf", format!("nameserver {GATEWAY_ADDRESS}\n")),
    ]
}

pub fn mark(path: &Path) -> io::Result<()> {
    set_time(path, MARK)
}

pub fn is_marked(found: &Metadata) -> bool {
    (found.mtime(), found.mtime_nsec()) == (MARK.cast_signed(), 0)
}

/// Readies a disk that has just been booted. One that is full still starts, so that its owner can make room.
pub fn prepare(purpose: Purpose) {
    if purpose == Purpose::DockerfileSteps {
        return remove();
    }
    let mut added = Added::default();
    added.files();
    let modules =
        (purpose == Purpose::Sandbox && modprobe::has_drive()).then(modprobe::usual_directory);
    for path in Vec::from_iter(modules.iter().flat_map(|it| it.ancestors())).into_iter().rev() {
        added.if_absent(path, |path| directory(path, 0o755));
    }
    added.0.iter().for_each(|path| console::tolerate(mark(path).step("mark a file")));
    if let Some(modules) = modules {
        let moved = rustix::mount::mount_move(modprobe::DRIVE_DIR, modules);
        console::tolerate(moved.step("mount the modules drive"));
    }
}

fn remove() {
    let releases = fs::read_dir("/lib/modules").into_iter().flatten().flatten().map(|it| it.path());
    let named = network_files().map(|(path, _)| path).into_iter().chain(OTHERS);
    let mut paths = Vec::from_iter(releases.chain(named.map(PathBuf::from)));
    paths.retain(|path| path.symlink_metadata().is_ok_and(|found| is_marked(&found)));
    for path in paths {
        // A directory stays if it holds anything else.
        let _ = fs::remove_dir(&path).or_else(|_| fs::remove_file(&path));
    }
}

#[derive(Default)]
struct Added(Vec<PathBuf>);

impl Added {
    fn files(&mut self) {
        for (path, mode) in
            [("/tmp", 0o1777), ("/run", 0o755), ("/etc", 0o755), ("/etc/profile.d", 0o755)]
        {
            self.if_absent(path, |path| directory(path, mode));
        }
        if self.if_absent("/etc/passwd", |path| fs::write(path, PASSWD)) {
            self.if_absent("/root", |path| directory(path, 0o700));
        }
        self.if_absent("/etc/group", |path| fs::write(path, GROUP));
        for (path, text) in
            network_files().into_iter().chain([(PROFILE_FILE, PROFILE_SNIPPET.into())])
        {
            let is_file = fs::symlink_metadata(path).is_ok_and(|found| found.is_file());
            if !is_file || !fs::read(path).is_ok_and(|found| found == text.as_bytes()) {
                // An image's `resolv.conf` is often a link to a file that is not there.
                self.replace(path, |path| fs::write(path, text));
            }
        }
        if !Path::new("/etc/mtab").is_symlink() {
            self.replace("/etc/mtab", |path| symlink("/proc/mounts", path));
        }
    }

    /// Returns whether the path was absent.
    fn if_absent(
        &mut self,
        path: impl AsRef<Path>,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> bool {
        let is_absent = fs::symlink_metadata(&path).is_err();
        if is_absent {
            self.replace(path, make);
        }
        is_absent
    }

    fn replace(&mut self, path: impl AsRef<Path>, make: impl FnOnce(&Path) -> io::Result<()>) {
        let path = path.as_ref();
        // Where this fails for another reason than absence, `make` says so.
        let _ = fs::remove_file(path);
        let made = make(path).map(|()| self.0.push(path.to_owned()));
        console::tolerate(made.step(format_args!("make {}", path.display())));
    }
}

fn directory(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}
