//! What `aenv doctor` reports about the host, apart from the choice of runtime.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netlink};
use rustix::process::geteuid;

use crate::Bundle;
use crate::distribution::Distribution;
use crate::rootfs::Recipe;
use crate::tool::{self, DEPMOD, MKE2FS, MMDEBSTRAP, Tool};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    pub name: &'static str,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The host has what is needed. The text says what was found.
    Ok(String),
    /// Sandboxes run, but slowly, or part of `aenv setup` cannot.
    Warning { problem: String, mend: String },
    /// Sandboxes cannot run until the operator does what `mend` says.
    Failure { problem: String, mend: String },
}

/// Runs every check. It changes nothing on the host.
pub fn checks() -> Vec<Check> {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let feature = |module, what| kernel_feature(&release, module, what);
    let mut checks = vec![
        ("root", root()),
        ("architecture", architecture(&uname.machine().to_string_lossy())),
        ("host kernel", host_kernel(&release)),
        ("FUSE", device("/dev/fuse", "fuse")),
        ("tun", device("/dev/net/tun", "tun")),
        ("loop devices", device("/dev/loop-control", "loop")),
        ("ext4", feature("ext4", "to convert images")),
        ("network namespaces", namespaces()),
        ("veth", feature("veth", "to connect sandboxes")),
        ("nftables", nftables(&release)),
        ("cgroups", cgroups()),
        ("mkfs.ext4", mke2fs()),
    ];
    if crate::kvm::inspect().is_ok() {
        checks.push(("KVM's latency", kvm_latency(&release, Path::new("/"))));
    }
    // What the package carries need not be made.
    if Bundle::find(Bundle::kernel).is_none() {
        checks.push(("distribution", distribution()));
        checks.push(("depmod", setup_tool(DEPMOD, "the guest's kernel")));
    }
    if Bundle::find(|bundle| bundle.image(Recipe::Base)).is_none() {
        checks.push(("mmdebstrap", setup_tool(MMDEBSTRAP, "the template `base`")));
    }
    checks.into_iter().map(|(name, outcome)| Check { name, outcome }).collect()
}

fn failure(problem: impl Into<String>, mend: impl Into<String>) -> Outcome {
    Outcome::Failure { problem: problem.into(), mend: mend.into() }
}

fn root() -> Outcome {
    match geteuid().as_raw() {
        0 => Outcome::Ok("running as root".to_owned()),
        uid => failure(format!("running as the user {uid}, not as root"), "run it with `sudo`"),
    }
}

fn architecture(machine: &str) -> Outcome {
    match machine {
        "x86_64" => Outcome::Ok(machine.to_owned()),
        _ => failure(format!("this machine is {machine}"), "use an x86-64 machine"),
    }
}

fn major_minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}

fn host_kernel(release: &str) -> Outcome {
    if major_minor(release) < Some((5, 10)) {
        return failure(format!("Linux {release} is too old"), "boot Linux 5.10 or later");
    }
    Outcome::Ok(format!("Linux {release}"))
}

fn distribution() -> Outcome {
    match Distribution::of_host() {
        Ok(Distribution { family, codename }) => {
            Outcome::Ok(format!("{} {codename}", family.name()))
        }
        Err(error) => Outcome::Warning {
            problem: aenv_types::causes(&error),
            mend: "install a release, which has a kernel, or give `aenv setup` your own".to_owned(),
        },
    }
}

fn device(path: &str, module: &str) -> Outcome {
    match File::options().read(true).write(true).open(path) {
        Ok(_) => Outcome::Ok(path.to_owned()),
        // The check for root has said so already.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !geteuid().is_root() => {
            Outcome::Ok(format!("{path}, for root"))
        }
        Err(error) => failure(
            format!("cannot open {path}: {error}"),
            format!("run `modprobe {module}`; in a container, pass the device in"),
        ),
    }
}

/// The kernel loads a module when it is first used, so one that is only installed will do.
fn kernel_feature(release: &str, module: &str, purpose: &str) -> Outcome {
    if ["/sys/module", "/sys/fs"].iter().any(|dir| Path::new(dir).join(module).exists()) {
        return Outcome::Ok("in the running kernel".to_owned());
    }
    let index = |name| fs::read_to_string(format!("/lib/modules/{release}/{name}"));
    match (index("modules.builtin"), index("modules.dep")) {
        (Ok(built_in), Ok(loadable))
            if format!("{built_in}{loadable}").contains(&format!("/{module}.ko")) =>
        {
            Outcome::Ok("built in or loaded on first use".to_owned())
        }
        (Ok(_), Ok(_)) => failure(
            format!("the kernel has no `{module}`, which aenv needs {purpose}"),
            "boot the distribution's standard kernel",
        ),
        // Built-in code without parameters shows nowhere in /sys.
        _ => Outcome::Ok("assumed: this kernel lists no modules to look in".to_owned()),
    }
}

fn namespaces() -> Outcome {
    if Path::new("/proc/self/ns/net").exists() {
        return Outcome::Ok("in the running kernel".to_owned());
    }
    failure("the kernel has no network namespaces", "boot a kernel with CONFIG_NET_NS")
}

fn nftables(release: &str) -> Outcome {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::NETFILTER));
    match net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol) {
        Ok(_) => kernel_feature(release, "nf_tables", "to fence sandboxes in"),
        Err(error) => failure(
            format!("cannot talk to netfilter: {error}"),
            "run `modprobe nf_tables`, or boot a kernel with CONFIG_NF_TABLES",
        ),
    }
}

fn cgroups() -> Outcome {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let mounted = |kind| mounts.lines().any(|mount| mount.split(' ').nth(2) == Some(kind));
    match (mounted("cgroup"), mounted("cgroup2")) {
        (true, _) => Outcome::Ok("version 1".to_owned()),
        (false, true) => Outcome::Ok("version 2".to_owned()),
        (false, false) => failure("none is mounted", "run `mount -t cgroup2 none /sys/fs/cgroup`"),
    }
}

/// The settings that Firecracker's guide for production hosts names as slowing a guest's start.
fn kvm_latency(release: &str, root: &Path) -> Outcome {
    let read = |path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let line = read("proc/cmdline");
    let is_mitigated = read("sys/module/kvm/parameters/nx_huge_pages").trim() == "never"
        || read("proc/mounts").contains("favordynmods");
    let (problem, mend) = if major_minor(release) >= Some((6, 0)) && !is_mitigated {
        (
            "making each virtual machine waits for a lock on all control groups",
            "run `mount -o remount,favordynmods /sys/fs/cgroup`, or boot with `cgroup_favordynmods=true`",
        )
    } else if line.contains("console=ttyS") && !line.split_whitespace().any(|it| it == "quiet") {
        (
            "the kernel's messages about each sandbox wait for a serial console",
            "boot with `quiet loglevel=1`",
        )
    } else {
        return Outcome::Ok("the host is set up as Firecracker advises".to_owned());
    };
    Outcome::Warning { problem: problem.to_owned(), mend: mend.to_owned() }
}

/// Before 1.47, `mke2fs` cannot mark inode tables as zeroed without writing them.
fn mke2fs() -> Outcome {
    let mend = "install e2fsprogs 1.47 or later; on a distribution without it, such as Ubuntu 22.04, run aenv's container image";
    let output = MKE2FS.command().ok().and_then(|mut command| command.arg("-V").output().ok());
    let Some(output) = output else { return failure("it is not installed", mend) };
    let said = String::from_utf8_lossy(&output.stderr);
    let version = said.split_whitespace().nth(1).unwrap_or("unknown");
    if major_minor(version) < Some((1, 47)) {
        return failure(format!("its version, {version}, is too old"), mend);
    }
    Outcome::Ok(format!("e2fsprogs {version}"))
}

fn setup_tool(Tool { program, package }: Tool, product: &str) -> Outcome {
    match tool::on_path(program).next() {
        Some(path) => Outcome::Ok(path.display().to_string()),
        None => Outcome::Warning {
            problem: format!("it is not installed, and `aenv setup` needs it for {product}"),
            mend: format!("run `apt-get install {package}`"),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_machine_that_runs_the_tests_has_no_failure() {
        let mut failed = checks();
        failed.retain(|check| matches!(check.outcome, Outcome::Failure { .. }));
        assert_eq!(failed, []);
    }

    #[test]
    fn what_is_missing_comes_with_its_mend() {
        let Outcome::Failure { mend, .. } = device("/dev/no-such-device", "fuse") else { panic!() };
        assert!(mend.contains("modprobe fuse"));
        let tool = Tool { program: "no-such-program", package: "some-package" };
        let Outcome::Warning { mend, .. } = setup_tool(tool, "a test") else { panic!() };
        assert!(mend.contains("apt-get install some-package"));
    }

    #[test]
    fn settings_that_slow_kvm_are_named_until_they_are_mended() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("proc")).unwrap();
        let after = |file: &str, text: &str| {
            fs::write(root.path().join(file), text).unwrap();
            format!("{:?}", kvm_latency("6.8.0-1-aws", root.path()))
        };
        assert!(after("proc/cmdline", "console=ttyS0").contains("favordynmods"));
        assert!(after("proc/mounts", "cgroup2 /cg cgroup2 rw,favordynmods").contains("quiet"));
        assert!(after("proc/cmdline", "console=ttyS0 quiet").starts_with("Ok"));
    }

    #[test]
    fn versions_compare_as_numbers() {
        assert!(matches!(host_kernel("5.4.0-100-generic"), Outcome::Failure { .. }));
        assert!(matches!(host_kernel("6.1.0-59-amd64"), Outcome::Ok(_)));
    }
}
