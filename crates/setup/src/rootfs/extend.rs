//! Making one more layer, by installing packages in an unpacked image.

use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::changes::Inventory;
use super::layout::{Layer, Writer};
use super::recipe::Extension;
use super::{BuildError, apt};
use crate::distribution::Distribution;
use crate::files::{self, At};
use crate::tool::{self, APT_GET, Tool, ToolError};

const TAR: Tool = Tool { program: "tar", package: "tar" };
const UNSHARE: Tool = Tool { program: "unshare", package: "util-linux" };

/// `$1` is the image's root, `$2` the directory of packages, and `$3` a script for afterwards.
const INSTALL: &str = r#"mount -t proc proc "$1/proc"
    mount -t tmpfs -o mode=755 tmpfs "$1/dev"
    for name in null zero random urandom; do
        touch "$1/dev/$name"
        mount --bind "/dev/$name" "$1/dev/$name"
    done
    ln -s /proc/self/fd "$1/dev/fd"
    mount --bind "$2" "$1/mnt"
    exec chroot "$1" /bin/sh -euc "apt-get install -qqy -o Dpkg::Use-Pty=0 /mnt/*.deb >&2; $3""#;

pub(super) fn run(
    extension: &Extension,
    below: &[Layer],
    writer: &Writer,
    host: &Distribution,
    scratch: &Path,
    progress: &dyn Fn(&str),
) -> Result<Layer, BuildError> {
    let root = scratch.join("root");
    files::make_dir(&root)?;
    progress("unpacking the image to build on");
    for layer in below {
        unpack(writer.read_layer(layer)?, &root)?;
    }
    let before = Inventory::take(&root)?;

    progress("downloading packages");
    let packages = scratch.join("packages");
    download(extension.packages, host, &root, scratch, &packages)?;

    progress("installing packages");
    let directory = root.join(extension.directory);
    files::make_dir(&directory)?;
    for (name, text) in extension.files {
        files::publish(&directory.join(name), text.as_bytes())?;
    }
    let mut install = UNSHARE.command()?;
    // No mount and no process outlives it, and no package's script reaches a network.
    install.args(["--mount", "--net", "--pid", "--kill-child", "sh", "-euc", INSTALL, "sh"]);
    install.args([&root, &packages]).arg(extension.customize);
    install.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("LC_ALL", "C.UTF-8");
    tool::run(install.env("DEBIAN_FRONTEND", "noninteractive"))?;

    progress("packing the layer");
    let list = scratch.join("changes");
    let changes = before.changes()?;
    let names: Vec<_> = changes.iter().map(|path| path.as_os_str().as_bytes()).collect();
    fs::write(&list, names.join(&0)).at("write", &list)?;
    let mut pack = tar(&root)?;
    pack.args(["--create", "--no-recursion", "--null", "--files-from"]).arg(list);
    stream(pack.stdout(Stdio::piped()), |child| {
        writer.add_layer(child.stdout.take().expect("it is piped"))
    })
}

/// Downloads the packages that the image lacks, with the host's apt, keys and proxy.
fn download(
    names: &str,
    host: &Distribution,
    root: &Path,
    scratch: &Path,
    packages: &Path,
) -> Result<(), BuildError> {
    let (inputs, lists) = (scratch.join("inputs"), scratch.join("lists"));
    for dir in [&inputs, &lists, packages] {
        files::make_dir(dir)?;
    }
    // The inputs may hold passwords. apt downloads as a user of its own, who must get to the rest.
    files::set_mode(&inputs, 0o700)?;
    files::set_mode(scratch, 0o711)?;
    let sources: String = apt::sources(host)?.iter().map(apt::Source::line).collect();
    // Only in a file does `Dir` keep apt from reading the host's hooks.
    let options = format!("Dir \"root\";\n{}", apt::download_options()?);
    for (name, text) in [("host.list", sources), ("apt.conf", options)] {
        fs::write(inputs.join(name), text).at("write to", &inputs)?;
    }
    let places: [(&str, &Path); 7] = [
        ("Dir", root),
        ("Dir::State::status", &root.join("var/lib/dpkg/status")),
        ("Dir::State::lists", &lists),
        ("Dir::Cache::archives", packages),
        ("Dir::Etc::sourcelist", &inputs.join("host.list")),
        ("Dir::Etc::trusted", "/etc/apt/trusted.gpg".as_ref()),
        ("Dir::Etc::trustedparts", "/etc/apt/trusted.gpg.d".as_ref()),
    ];
    let apt_get = || {
        let mut command = APT_GET.command()?;
        command.current_dir(scratch).env("APT_CONFIG", inputs.join("apt.conf"));
        for (key, path) in places {
            command.arg("-o").arg(format!("{key}={}", path.display()));
        }
        command.args(["-qqy", "-o", "Acquire::Languages=none", "-o", "Acquire::Retries=3"]);
        Ok::<_, ToolError>(command)
    };
    tool::run(apt_get()?.args(["update", "--error-on=any"]))?;
    let install = ["install", "--download-only", "--no-install-recommends"];
    tool::run(apt_get()?.args(install).args(names.split(' ')))?;
    Ok(())
}

fn unpack(mut layer: impl Read, root: &Path) -> Result<(), BuildError> {
    let mut command = tar(root)?;
    // It reads on to the end, so that the padding does not meet a closed pipe.
    command.args(["--extract", "--ignore-zeros", "--exclude=./dev/*"]).stdin(Stdio::piped());
    stream(&mut command, |child| {
        io::copy(&mut layer, &mut child.stdin.take().expect("it is piped")).map(drop)
    })
}

fn tar(root: &Path) -> Result<Command, ToolError> {
    let mut command = TAR.command()?;
    command.env_remove("TAR_OPTIONS").current_dir(root);
    command.args(["--file=-", "--numeric-owner"]);
    command.args(["--xattrs", "--xattrs-include=security.capability"]);
    Ok(command)
}

/// Runs a command while `pump` works one of its pipes.
fn stream<T>(
    command: &mut Command,
    pump: impl FnOnce(&mut Child) -> io::Result<T>,
) -> Result<T, BuildError> {
    let program = command.get_program().to_string_lossy().into_owned();
    let lost = |source| ToolError::Spawn { program: program.clone(), source };
    let mut child = command.stderr(Stdio::piped()).spawn().map_err(lost)?;
    let mut messages = child.stderr.take().expect("it is piped");
    let mut log = Vec::new();
    let pumped = std::thread::scope(|scope| {
        scope.spawn(|| messages.read_to_end(&mut log));
        pump(&mut child)
    });
    let status = child.wait().map_err(lost)?;
    match pumped {
        // Whichever side failed first, the other saw only a closed pipe.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(BuildError::Layer(error)),
        _ if !status.success() => {
            let said = tool::last_lines(&String::from_utf8_lossy(&log));
            Err(ToolError::Failed { program, status, said }.into())
        }
        pumped => pumped.map_err(BuildError::Layer),
    }
}
