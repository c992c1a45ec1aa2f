//! An image's configuration: read from any image, and written for ours.

use std::collections::BTreeMap;

use aenv_types::build::VM_LABEL;
use aenv_types::{Defaults, Startup};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::OpenError;
use crate::manifest::{Platform, check_digest};

const DOCKER_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Labels for the defaults that Docker has no setting for.
const START_LABEL: &str = "aenv.start-cmd";
const READY_LABEL: &str = "aenv.ready-cmd";

const HOME_LABEL: &str = "aenv.starts-at-home";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImageConfig {
    /// `ENV`, `USER` and `WORKDIR`, with Docker's `PATH` and `/` where the image has none.
    pub defaults: Defaults,
    /// The digest of the manifest for linux/amd64, or of an archive's configuration.
    pub digest: String,
}

impl ImageConfig {
    /// The OCI configuration. It has no time in it, so that the same disk is always the same image.
    pub(crate) fn to_document(&self, diff_ids: &[&str]) -> Value {
        let Defaults { user, workdir, env, startup, vm, shell, on_build, entrypoint, cmd } =
            &self.defaults;
        let mut labels = BTreeMap::from_iter(workdir.is_none().then_some((HOME_LABEL, "true")));
        labels.extend(vm.then_some((VM_LABEL, "true")));
        if let Some(Startup { command, ready, .. }) = startup {
            labels.extend([(START_LABEL, command.as_str()), (READY_LABEL, ready)]);
        }
        let mut settings = json!({
            "Env": Vec::from_iter(env.iter().map(|(name, value)| format!("{name}={value}"))),
            "User": user.as_deref().unwrap_or_default(),
            "WorkingDir": workdir.as_deref().unwrap_or_default(),
            "Labels": labels,
        });
        for (name, words) in
            [("Shell", shell), ("OnBuild", on_build), ("Entrypoint", entrypoint), ("Cmd", cmd)]
        {
            if !words.is_empty() {
                settings[name] = json!(words);
            }
        }
        let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
        json!({"os": "linux", "architecture": "amd64", "config": settings, "rootfs": rootfs})
    }
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    user: Option<String>,
    working_dir: Option<String>,
    env: Option<Vec<String>>,
    cmd: Option<Words>,
    entrypoint: Option<Words>,
    shell: Option<Words>,
    on_build: Option<Vec<String>>,
    labels: Option<BTreeMap<String, Option<String>>>,
}

/// Docker takes a lone string as a list of one.
#[derive(Clone, Deserialize)]
#[serde(untagged)]
enum Words {
    One(String),
    Many(Vec<String>),
}

impl From<Words> for Vec<String> {
    fn from(words: Words) -> Self {
        match words {
            Words::One(word) => vec![word],
            Words::Many(words) => words,
        }
    }
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

impl Config {
    /// The settings and diff ids of an image with this many layers, if it can run here.
    pub fn accept(
        self,
        layers: usize,
        digest: String,
    ) -> Result<(ImageConfig, Vec<String>), OpenError> {
        if !self.platform.is_ours() {
            return Err(OpenError::Platform { platforms: vec![self.platform.to_string()] });
        }
        let diff_ids = self.rootfs.diff_ids.unwrap_or_default();
        if diff_ids.len() != layers {
            let listed = diff_ids.len();
            let reason = format!("it has {layers} layers, and its configuration lists {listed}");
            return Err(OpenError::Invalid(reason));
        }
        diff_ids.iter().try_for_each(|diff_id| check_digest(diff_id).map(drop))?;
        let defaults = self.config.unwrap_or_default().defaults()?;
        Ok((ImageConfig { defaults, digest }, diff_ids))
    }
}

impl Settings {
    fn defaults(&self) -> Result<Defaults, OpenError> {
        let label = |name: &str| self.labels.as_ref()?.get(name)?.clone();
        let (start, ready) = (label(START_LABEL), label(READY_LABEL));
        let variables = self.env.as_deref().unwrap_or_default();
        let others = [&self.user, &self.working_dir, &start, &ready].into_iter().flatten();
        if variables.iter().chain(others).any(|text| text.contains('\0')) {
            return Err(OpenError::Invalid("one of its settings holds a NUL byte".to_owned()));
        }
        let mut env = BTreeMap::from([("PATH".to_owned(), DOCKER_PATH.to_owned())]);
        let pairs = variables.iter().filter_map(|variable| variable.split_once('='));
        env.extend(pairs.filter(|(name, _)| !name.is_empty()).map(|(n, v)| (n.into(), v.into())));
        let workdir = self.working_dir.as_deref().unwrap_or_default();
        let words = |words: &Option<Words>| words.clone().map(Vec::from).unwrap_or_default();
        let at_home = workdir.is_empty() && label(HOME_LABEL).is_some();
        Ok(Defaults {
            startup: start.map(|command| Startup {
                command,
                ready: ready.unwrap_or_default(),
                ..Startup::default()
            }),
            user: self.user.clone().filter(|user| !user.is_empty()),
            workdir: (!at_home).then(|| format!("/{}", workdir.trim_start_matches('/'))),
            env,
            vm: label(VM_LABEL).is_some_and(|it| it == "true"),
            shell: words(&self.shell),
            entrypoint: words(&self.entrypoint),
            cmd: words(&self.cmd),
            on_build: self.on_build.clone().unwrap_or_default(),
        })
    }
}
