//! The service's messages, as protobuf's JSON spells them.

use std::collections::BTreeMap;
use std::rc::Rc;

use aenv_types::connect::{Contained, Reading};
use serde::{Deserialize, Serialize};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Start {
    pub process: Config,
    pub pty: Option<Pty>,
    pub tag: Option<String>,
    /// Whether the process gets a standard input, which it does by default.
    pub stdin: Option<bool>,
    pub container: Option<Contained>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Pty {
    pub size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

/// The requests that name a process. Each method reads its own field beside that.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Selected {
    pub process: Selector,
    pub input: Input,
    pub pty: Option<Pty>,
    /// The signal, by name or by number.
    pub signal: serde_json::Value,
    pub reading: Option<Reading>,
}

#[derive(Default, Deserialize)]
pub struct Selector {
    pub pid: Option<u32>,
    pub tag: Option<String>,
}

/// Input for a process, in base64.
#[derive(Default, Deserialize)]
pub struct Input {
    pub stdin: Option<String>,
    pub pty: Option<String>,
}

/// One message of `StreamInput`. With neither field it is a keepalive.
#[derive(Deserialize)]
pub struct InputEvent {
    pub start: Option<Selected>,
    pub data: Option<Selected>,
}

#[derive(Serialize)]
pub struct Listing {
    pub processes: Vec<Listed>,
}

#[derive(Serialize)]
pub struct Listed {
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    pub config: Rc<Config>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct End {
    #[serde(skip)]
    pub signal: Option<i32>,
    pub exit_code: i32,
    pub exited: bool,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}
