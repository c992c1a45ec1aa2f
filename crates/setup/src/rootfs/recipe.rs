//! What goes into each image.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::distribution::Distribution;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipe {
    /// Python, Node.js, git and build tools, for `user`, who may `sudo`.
    Base,
    /// `Base` with a Jupyter kernel, behind the server that `e2b-code-interpreter` calls.
    CodeInterpreter,
    /// `Base` with Docker and Compose, under systemd.
    Docker,
}

pub(super) const PACKAGES: &str = "build-essential ca-certificates curl file git iproute2 \
    iputils-ping jq less libcap2-bin mount nano netbase openssh-client procps python-is-python3 \
    python3 python3-dev sudo unzip wget xz-utils";
/// Ubuntu has these in `universe`, which a host may have turned off.
pub(super) const OPTIONAL_PACKAGES: &str = "gh nodejs npm python3-pip python3-venv socat yarnpkg";

/// dpkg's options, which stay in the image. Some packages need the directories of `man` to install.
pub(super) const DPKG_OPTIONS: &str = "force-unsafe-io
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*/*
path-exclude=/usr/share/man/*
path-include=/usr/share/man/man[1-9]
";

/// A script that runs inside the image, after the last package.
pub(super) const CUSTOMIZE: &str = include_str!("../../../../templates/base/customize.sh");

/// One layer on top of `base`.
pub(super) struct Extension {
    pub packages: &'static str,
    /// Where `files` go, below the image's root.
    pub directory: &'static str,
    pub files: &'static [(&'static str, &'static str)],
    /// A script that runs inside the image, after the last package.
    pub customize: &'static str,
}

macro_rules! server_files {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../../templates/code-interpreter/aenv_interpreter/", $name)))),*]
    };
}

const CODE_INTERPRETER: Extension = Extension {
    // munkres stands in for SciPy, on which fontTools would depend, and with it on Boost's headers.
    packages: "libopenblas0-pthread python3-ipykernel python3-jupyter-client python3-matplotlib \
        python3-munkres python3-numpy python3-pandas python3-tornado",
    directory: "usr/lib/python3/dist-packages/aenv_interpreter",
    files: server_files![
        "__init__.py",
        "__main__.py",
        "connection.py",
        "contexts.py",
        "display.py",
        "environment.py",
        "events.py",
        "kernel.py",
        "process.py",
        "routes.py",
        "zygote.py"
    ],
    customize: include_str!("../../../../templates/code-interpreter/customize.sh"),
};

const DOCKER: Extension = Extension {
    // The clients are packages of their own in some releases.
    packages: "docker.io ?exact-name(docker-cli) ?exact-name(docker-buildx) docker-compose \
        ?exact-name(docker-compose-v2) dbus kmod systemd systemd-sysv",
    directory: "etc/docker",
    // Without BuildKit, older releases know few of a Dockerfile's forms.
    files: &[("daemon.json", "{\"features\": {\"buildkit\": true}}\n")],
    customize: include_str!("../../../../templates/docker/customize.sh"),
};

const START: &str = "exec /usr/bin/python3 -I -m aenv_interpreter";
const READY: &str = "curl -fsS --noproxy '*' http://127.0.0.1:49999/health";

impl Recipe {
    /// The name of the template, and of its layout's directory.
    pub fn name(self) -> &'static str {
        match self {
            Self::Base => "base",
            Self::CodeInterpreter => "code-interpreter-v1",
            Self::Docker => "docker",
        }
    }

    pub fn memory_mib(self) -> u32 {
        match self {
            Self::Base => 512,
            Self::CodeInterpreter | Self::Docker => 1024,
        }
    }

    /// Shell scripts for the default user: one to start after a boot, and one that succeeds once
    /// the template may be captured.
    pub fn startup(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Base => None,
            Self::CodeInterpreter => Some((START, READY)),
            Self::Docker => Some(("/sbin/init", "docker info")),
        }
    }

    pub(super) fn extension(self) -> Option<&'static Extension> {
        match self {
            Self::Base => None,
            Self::CodeInterpreter => Some(&CODE_INTERPRETER),
            Self::Docker => Some(&DOCKER),
        }
    }

    /// The `config` object of the image's configuration.
    pub(super) fn settings(self) -> Value {
        let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
        json!({
            "User": "user",
            "WorkingDir": "/home/user",
            "Env": [path, "LANG=C.UTF-8"],
            "Cmd": ["/bin/bash"],
        })
    }

    /// A hash that changes with anything that goes into the image, and with the host's release.
    pub(super) fn fingerprint(self, host: &Distribution) -> String {
        let settings = self.settings().to_string();
        let mut parts =
            vec![&host.codename, PACKAGES, OPTIONAL_PACKAGES, DPKG_OPTIONS, CUSTOMIZE, &settings];
        if let Some(Extension { packages, directory, files, customize }) = self.extension() {
            parts.extend([*packages, directory, customize]);
            parts.extend(files.iter().flat_map(|&(name, text)| [name, text]));
        }
        hex::encode(Sha256::digest(parts.join("\0")))
    }
}
