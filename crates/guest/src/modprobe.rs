//! Loads a module when the kernel asks for one, so that the image needs no kmod.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::step::{Step, StepError};

/// Where the drive with the kernel's modules is mounted. A sandbox moves it to the usual directory.
pub const DRIVE_DIR: &str = "/dev/.aenv/modules";
const MODULE_INIT_COMPRESSED_FILE: i32 = 4;
/// The kernel asks for these on the off chance, all the time.
const GUESSES: [&str; 6] =
    ["netdev-", "crypto", "char-major-", "block-major-", "binfmt-", "net-pf-"];

/// The kernel calls this as `modprobe -q -- NAME`.
pub fn run() -> Result<(), StepError> {
    let index = Index::read()?;
    let arguments = std::env::args_os().skip(1).filter_map(|name| name.into_string().ok());
    arguments.filter(|name| !name.starts_with('-')).try_for_each(|name| {
        index.load(&name).inspect_err(|error| {
            // It gives this program no streams, and the one that needed the module only an errno.
            if !GUESSES.iter().any(|start| name.starts_with(start)) {
                let _ = fs::write("/dev/kmsg", format!("<3>aenv: {}\n", aenv_types::causes(error)));
            }
        })
    })
}

/// With no udev, nothing else asks for the driver of a device that was there at boot.
pub(crate) fn load_virtio_drivers() {
    let devices = fs::read_dir("/sys/bus/virtio/devices").into_iter().flatten().flatten();
    for device in devices.map(|entry| entry.path()).filter(|path| !path.join("driver").exists()) {
        if let Ok(alias) = fs::read_to_string(device.join("modalias")) {
            crate::console::tolerate(Index::read().and_then(|index| index.load(alias.trim())));
        }
    }
}

/// Whether the drive is at [`DRIVE_DIR`].
pub(crate) fn has_drive() -> bool {
    Path::new(DRIVE_DIR).join("modules.dep").exists()
}

fn directory() -> PathBuf {
    if has_drive() { DRIVE_DIR.into() } else { usual_directory() }
}

pub(crate) fn usual_directory() -> PathBuf {
    Path::new("/lib/modules").join(&*rustix::system::uname().release().to_string_lossy())
}

pub(crate) fn insert(path: &Path) -> Result<(), StepError> {
    let compressed = path.extension().is_some_and(|extension| extension != "ko");
    let flags = if compressed { MODULE_INIT_COMPRESSED_FILE } else { 0 };
    File::open(path)
        .and_then(|file| match rustix::system::finit_module(file, c"", flags) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(errno) => Err(errno.into()),
        })
        .step(format_args!("load the module {}", path.display()))
}

/// The text of `modules.dep`, `modules.alias` and `modules.softdep`.
struct Index {
    dep: String,
    alias: String,
    softdep: String,
}

impl Index {
    fn read() -> Result<Self, StepError> {
        let dir = directory();
        let read = |name| fs::read_to_string(dir.join(name));
        Ok(Self {
            dep: read("modules.dep").step("read modules.dep")?,
            alias: read("modules.alias").unwrap_or_default(),
            softdep: read("modules.softdep").unwrap_or_default(),
        })
    }

    fn load(&self, request: &str) -> Result<(), StepError> {
        let dir = directory();
        let wanted = self.resolve(request);
        let mut outcome = Err(io::Error::other("no module has that name or alias"))
            .step(format_args!("load the module {request}"));
        for path in self.plan(&wanted) {
            // Decompressing a module only to hear that it is loaded takes long.
            let state = Path::new("/sys/module").join(module_name(path)).join("initstate");
            let live = fs::read(state).is_ok_and(|state| state.starts_with(b"live"));
            // An alias may also name drivers for other CPUs, and soft dependencies may fail.
            let loaded = if live { Ok(()) } else { insert(&dir.join(path)) };
            if wanted.contains(&path) && outcome.is_err() {
                outcome = loaded;
            }
        }
        outcome
    }

    /// The files of the modules with this name, or else with this alias.
    fn resolve(&self, request: &str) -> Vec<&str> {
        if let Some(path) = self.path_of(request) {
            return vec![path];
        }
        let request = underscored(request);
        let aliases = self.alias.lines().filter_map(|l| l.strip_prefix("alias ")?.split_once(' '));
        let matching = aliases.filter(|(pattern, _)| matches(&underscored(pattern), &request));
        matching.filter_map(|(_, module)| self.path_of(module)).collect()
    }

    fn path_of(&self, module: &str) -> Option<&str> {
        let module = underscored(module);
        self.entries().map(|(path, _)| path).find(|path| module_name(path) == module)
    }

    fn entries(&self) -> impl Iterator<Item = (&str, &str)> {
        self.dep.lines().filter_map(|line| line.split_once(':'))
    }

    /// Every file to load, in order.
    fn plan<'a>(&'a self, wanted: &[&'a str]) -> Vec<&'a str> {
        let (mut seen, mut order) = (Vec::new(), Vec::new());
        for path in wanted {
            self.visit(path, &mut seen, &mut order);
        }
        order
    }

    fn visit<'a>(&'a self, path: &'a str, seen: &mut Vec<&'a str>, order: &mut Vec<&'a str>) {
        if seen.contains(&path) {
            return;
        }
        seen.push(path);
        let needs = self.entries().find(|entry| entry.0 == path).map_or("", |entry| entry.1);
        for before in needs.split_whitespace().rev().chain(self.soft(path, "pre:")) {
            self.visit(before, seen, order);
        }
        order.push(path);
        for after in self.soft(path, "post:") {
            self.visit(after, seen, order);
        }
    }

    fn soft(&self, path: &str, section: &str) -> Vec<&str> {
        let name = module_name(path);
        let lines =
            self.softdep.lines().filter_map(|l| l.strip_prefix("softdep ")?.split_once(' '));
        lines
            .filter(|(module, _)| underscored(module) == name)
            .flat_map(|(_, words)| {
                let from_section = words.split_whitespace().skip_while(|word| *word != section);
                from_section.skip(1).take_while(|word| !word.ends_with(':'))
            })
            .flat_map(|request| self.resolve(request))
            .collect()
    }
}

fn module_name(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    underscored(file.split('.').next().unwrap_or(file))
}

/// Dashes and underscores are the same in a name, but not in a pattern's `[a-z]`.
fn underscored(name: &str) -> String {
    let mut in_range = false;
    let convert = |c| {
        in_range = c == '[' || (in_range && c != ']');
        if c == '-' && !in_range { '_' } else { c }
    };
    name.chars().map(convert).collect()
}

fn matches(pattern: &str, name: &str) -> bool {
    if !pattern.contains(['*', '?', '[']) {
        return pattern == name;
    }
    let (Ok(pattern), Ok(name)) = (CString::new(pattern), CString::new(name)) else {
        return false;
    };
    // SAFETY: both strings end in NUL and outlive the call.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(request: &str) -> Vec<String> {
        let index = Index {
            dep: "k/nf-nat.ko.xz: k/track.ko.xz k/crc.ko.xz\nk/track.ko.xz: k/crc.ko.xz\n\
                  k/crc.ko.xz:\nk/fast.ko.xz:\nk/late.ko.xz: k/nf-nat.ko.xz\n"
                .into(),
            alias: "# comment\nalias crypto-crc fast\nalias virtio:d0000000[4-6]v* crc\n".into(),
            softdep: "softdep crc pre: crypto-crc absent\nsoftdep nf_nat post: late\n".into(),
        };
        index.plan(&index.resolve(request)).into_iter().map(module_name).collect()
    }

    #[test]
    fn a_module_loads_after_what_it_needs_and_among_its_soft_dependencies() {
        assert_eq!(plan("nf_nat"), ["fast", "crc", "track", "nf_nat", "late"]);
        assert_eq!(plan("nf-nat"), plan("nf_nat"));
    }

    #[test]
    fn an_alias_matches_as_a_pattern() {
        assert_eq!(plan("virtio:d00000005v00001AF4"), ["fast", "crc"]);
        assert!(plan("virtio:d00000007v00001AF4").is_empty());
    }
}
