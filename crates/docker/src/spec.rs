//! What a container was created with, and the sandbox and the commands that follow from it.

use std::collections::BTreeMap;

use aenv_client::{Command, Signal};
use aenv_types::connect::{Contained, Limit};
use aenv_types::e2b::{Network, NewSandbox};
use aenv_types::{Defaults, MIB, Time, now};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::Size;
use crate::error::{Error, Result};
use crate::images::Image;
use crate::options::{is_unset, refuse_fields};
use crate::ports::{self, Bindings};

pub const HOSTNAME: &str = "sandbox";
/// The longest timeout that a sandbox can have. It is paused then, and not deleted.
pub const YEAR: u32 = 365 * 24 * 3600;
/// A container that has stopped gives its memory back after this long.
const IDLE_SECONDS: u32 = 10;
const LEAST_MEMORY_MIB: u64 = 128;
const NANOS: u64 = 1_000_000_000;
/// Each has the number that Linux gives it, counting from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD \
                       CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
/// Each has the number that Linux gives it, counting from 0.
const RESOURCES: &str = "cpu fsize data stack core rss nproc nofile memlock as locks sigpending \
                         msgqueue nice rtprio rttime";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Config {
    pub image: String,
    pub user: String,
    pub working_dir: String,
    pub env: Vec<String>,
    #[serde(deserialize_with = "words")]
    pub cmd: Option<Vec<String>>,
    #[serde(deserialize_with = "words")]
    pub entrypoint: Option<Vec<String>>,
    pub labels: BTreeMap<String, String>,
    pub exposed_ports: Map<String, Value>,
    pub tty: bool,
    pub open_stdin: bool,
    pub stdin_once: bool,
    pub attach_stdin: bool,
    pub attach_stdout: bool,
    pub attach_stderr: bool,
    pub network_disabled: bool,
    pub stop_signal: String,
    pub stop_timeout: Option<i64>,
    #[serde(flatten, skip_serializing)]
    pub others: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct HostConfig {
    pub auto_remove: bool,
    pub network_mode: String,
    pub port_bindings: Bindings,
    pub memory: u64,
    pub nano_cpus: u64,
    pub cpu_quota: u64,
    pub cpu_period: u64,
    pub shm_size: u64,
    pub ulimits: Vec<Ulimit>,
    /// The terminal's height and width.
    pub console_size: [u16; 2],
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Ulimit {
    name: String,
    soft: i64,
    hard: i64,
}

/// The body of a create.
#[derive(Deserialize)]
pub struct Request {
    #[serde(rename = "HostConfig", default)]
    host: HostConfig,
    #[serde(flatten)]
    pub config: Config,
}

/// A [`Request`] that has been checked, and completed from its image.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub config: Config,
    pub host: HostConfig,
    pub image_id: String,
    /// The image's settings, for a commit.
    pub defaults: Defaults,
    pub created: Time,
    limits: Vec<Limit>,
}

/// Docker takes a lone string as a list of one.
pub fn words<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
    match Value::deserialize(from)? {
        Value::String(word) => Ok(Some(vec![word])),
        list => serde_json::from_value(list).map_err(serde::de::Error::custom),
    }
}

pub fn signal(text: &str) -> Result<Signal> {
    let name = text.to_uppercase();
    let named =
        (1..).zip(SIGNALS.split(' ')).find(|(_, known)| *known == name.trim_start_matches("SIG"));
    let number =
        named.map(|(number, _)| number).or(text.parse().ok().filter(|it| (1..32).contains(it)));
    number.map(Signal).ok_or_else(|| Error::invalid(format!("invalid signal: {text}")))
}

/// A name without a value asks to remove the variable, which is fine if there is none.
pub fn variables(
    list: &[String],
    inherited: &BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>> {
    if let Some(name) = list.iter().find(|name| inherited.contains_key(*name)) {
        return Err(Error::unsupported(format!("removing the variable {name}")));
    }
    let pairs = list.iter().filter_map(|pair| pair.split_once('='));
    Ok(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}

pub fn terminal([rows, cols]: [u16; 2]) -> aenv_client::Size {
    if rows == 0 || cols == 0 {
        aenv_client::Size { rows: 24, cols: 80 }
    } else {
        aenv_client::Size { rows, cols }
    }
}

/// Whether a field asks for nothing that a sandbox does not have anyway.
fn is_moot(name: &str, value: &Value) -> bool {
    let all = |holds: &dyn Fn(&Value) -> bool| match value {
        Value::Array(items) => items.iter().all(holds),
        other => other.as_object().is_some_and(|fields| fields.values().all(holds)),
    };
    let is_empty = |it: &Value| it.as_object().is_some_and(|fields| fields.values().all(is_unset));
    match name {
        // Root has every capability, there is no swap, and an init reaps orphans.
        "CapAdd" | "MemorySwap" | "MemorySwappiness" | "Init" | "ArgsEscaped" => true,
        "Hostname" => value == HOSTNAME,
        "PidsLimit" => value == -1,
        "IpcMode" => value == "private",
        "SecurityOpt" => all(&|it| it.as_str().is_some_and(|it| it.ends_with("unconfined"))),
        "Healthcheck" => value["Test"][0] == "NONE",
        "RestartPolicy" => is_unset(&value["Name"]) || value["Name"] == "no",
        "LogConfig" => {
            (is_unset(&value["Type"]) || value["Type"] == "json-file") && is_unset(&value["Config"])
        }
        // The endpoints are named by `NetworkMode`, which is checked.
        "NetworkingConfig" => {
            all(&|it| is_unset(it) || it.as_object().is_some_and(|it| it.values().all(is_empty)))
        }
        _ => false,
    }
}

impl Config {
    /// The image's settings, with these laid over them by Docker's rules.
    pub fn over(&self, mut image: Defaults) -> Result<Defaults> {
        let own = |text: &String| Some(text.clone()).filter(|it| !it.is_empty());
        if own(&self.working_dir).is_some_and(|it| !it.starts_with('/')) {
            return Err(Error::invalid(format!(
                "the working directory '{}' is not absolute",
                self.working_dir
            )));
        }
        image.env.extend(variables(&self.env, &image.env)?);
        if let Some(entrypoint) = &self.entrypoint {
            if !entrypoint.is_empty() {
                image.cmd.clear();
            }
            image.entrypoint = if *entrypoint == [""] { Vec::new() } else { entrypoint.clone() };
        }
        image.cmd = self.cmd.clone().filter(|cmd| !cmd.is_empty()).unwrap_or(image.cmd);
        Ok(Defaults {
            user: own(&self.user).or(image.user),
            workdir: own(&self.working_dir).or(image.workdir),
            ..image
        })
    }

    /// The same, showing these settings.
    pub fn with(self, defaults: &Defaults) -> Self {
        let words = |words: &Vec<String>| Some(words.clone()).filter(|it| !it.is_empty());
        Self {
            user: defaults.user.clone().unwrap_or_default(),
            working_dir: defaults.workdir.clone().unwrap_or_default(),
            env: defaults.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            cmd: words(&defaults.cmd),
            entrypoint: words(&defaults.entrypoint),
            ..self
        }
    }
}

impl Spec {
    pub fn new(Request { config, mut host }: Request, image: &Image) -> Result<Self> {
        refuse_fields(&config.others, is_moot)?;
        refuse_fields(&host.others, is_moot)?;
        if !["", "default", "bridge", "none"].contains(&host.network_mode.as_str()) {
            return Err(Error::unsupported(format!("the network `{}`", host.network_mode)));
        }
        host.others.retain(|_, value| !is_unset(value));
        ports::wanted(&host.port_bindings)?;
        if !config.stop_signal.is_empty() {
            signal(&config.stop_signal)?;
        }
        let defaults = config.over(image.info.defaults.clone())?;
        if defaults.entrypoint.is_empty() && defaults.cmd.is_empty() {
            return Err(Error::invalid("no command specified"));
        }
        let limit = |Ulimit { name, soft, hard }: &Ulimit| {
            let found = (0..).zip(RESOURCES.split(' ')).find(|(_, known)| known == name);
            let (resource, _) =
                found.ok_or_else(|| Error::invalid(format!("invalid ulimit: {name}")))?;
            Ok(Limit { resource, soft: soft.cast_unsigned(), hard: hard.cast_unsigned() })
        };
        let limits = host.ulimits.iter().map(limit).collect::<Result<_>>()?;
        let config = Config { env: Vec::new(), ..config };
        Ok(Self { config, host, image_id: image.id(), defaults, created: now(), limits })
    }

    /// Its size, and a warning for each limit that had to be raised.
    pub fn size(&self, usual: Size) -> Result<(Size, Vec<String>)> {
        let HostConfig { memory, nano_cpus, cpu_quota, cpu_period, shm_size, .. } = self.host;
        let period = if cpu_period == 0 { 100_000 } else { cpu_period };
        let nanos = nano_cpus.max(cpu_quota.saturating_mul(NANOS) / period);
        let mib = memory.div_ceil(2 * MIB).saturating_mul(2).max(LEAST_MEMORY_MIB);
        let fitted = |asked, value: u64, usual| {
            if asked == 0 { usual } else { value.try_into().unwrap_or(u32::MAX) }
        };
        let size = Size {
            cpus: fitted(nanos, nanos.div_ceil(NANOS), usual.cpus),
            memory_mib: fitted(memory, mib, usual.memory_mib),
        };
        if shm_size > u64::from(size.memory_mib) * MIB / 2 {
            return Err(Error::unsupported(
                "a `ShmSize` of more than half of the container's memory",
            ));
        }
        let warnings = [
            (nanos % NANOS != 0)
                .then(|| format!("a sandbox has whole CPUs, so it gets {}", size.cpus)),
            (1..LEAST_MEMORY_MIB * MIB)
                .contains(&memory)
                .then(|| format!("a sandbox needs {LEAST_MEMORY_MIB} MiB, and gets that")),
        ];
        Ok((size, warnings.into_iter().flatten().collect()))
    }

    /// Its sandbox, but for the metadata and the note.
    pub fn sandbox(&self, size: Size) -> NewSandbox {
        let is_online = self.host.network_mode != "none" && !self.config.network_disabled;
        let mut env = BTreeMap::from([("HOSTNAME".to_owned(), HOSTNAME.to_owned())]);
        env.extend(self.defaults.env.clone());
        NewSandbox {
            timeout: Some(YEAR),
            auto_pause: Some(true),
            idle_pause_seconds: Some(IDLE_SECONDS),
            cpu_count: Some(size.cpus),
            memory_mb: Some(size.memory_mib),
            env_vars: Some(env),
            allow_internet_access: Some(is_online),
            // Only what the container publishes is reachable, and only through this process.
            network: Some(Network {
                allow_public_traffic: Some(false),
                allow_mirrors: Some(is_online),
                ..Network::default()
            }),
            ..NewSandbox::default()
        }
    }

    /// A command with the container's user, directory and limits.
    pub fn command(&self, words: &[String], is_main: bool) -> Command {
        let (program, args) =
            words.split_first().map_or(("", words), |(first, rest)| (first, rest));
        Command {
            user: self.defaults.user.clone(),
            cwd: self.defaults.workdir.clone(),
            container: Some(Contained { is_main, limits: self.limits.clone() }),
            ..Command::new(program, args)
        }
    }

    pub fn main_words(&self) -> Vec<String> {
        [&self.defaults.entrypoint[..], &self.defaults.cmd].concat()
    }

    pub fn main(&self) -> Command {
        Command {
            stdin: self.config.open_stdin,
            pty: self.config.tty.then(|| terminal(self.host.console_size)),
            ..self.command(&self.main_words(), true)
        }
    }
}
