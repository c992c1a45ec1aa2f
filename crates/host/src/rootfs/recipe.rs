//! What goes into each image.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::distribution::Distribution;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipe {
    /// Python, Node.js, git and build tools, for `user`, who may `sudo`.
    Base,
}

pub(super) const PACKAGES: &str = "build-essential ca-certificates curl git iproute2 \
    iputils-ping less libcap2-bin netbase procps python-is-python3 python3 python3-dev sudo \
    unzip xz-utils";
/// Ubuntu has these in `universe`, which a host may have turned off.
pub(super) const OPTIONAL_PACKAGES: &str = "gh nodejs npm python3-pip python3-venv socat yarnpkg";

/// They stay in the image. Some packages fail to install without the directories of `man`.
pub(super) const DPKG_OPTIONS: &str = "force-unsafe-io
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*/*
path-exclude=/usr/share/man/*
path-include=/usr/share/man/man[1-9]
";

/// Runs inside the image, after the last package.
pub(super) const CUSTOMIZE: &str = include_str!("base.sh");

impl Recipe {
    /// The `config` object of the image's configuration.
    pub(super) fn settings(self) -> Value {
        let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
        match self {
            Self::Base => json!({
                "User": "user",
                "WorkingDir": "/home/user",
                "Env": [path, "LANG=C.UTF-8"],
                "Cmd": ["/bin/bash"],
            }),
        }
    }

    /// Changes with anything in this file, and with the host's release.
    pub(super) fn fingerprint(self, host: &Distribution) -> String {
        let settings = self.settings().to_string();
        let parts =
            [&host.codename, PACKAGES, OPTIONAL_PACKAGES, DPKG_OPTIONS, CUSTOMIZE, &settings];
        hex::encode(Sha256::digest(parts.join("\0")))
    }
}
