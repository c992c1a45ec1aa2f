//! The bounds on what a request may ask for. `docs/reference/api.md` lists them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use aenv_types::sandbox::{OnTimeout, Settings};
use aenv_types::{Refusal, agent};

use crate::Result;

const HOUR: u32 = 3600;
const YEAR: u32 = 365 * 24 * HOUR;
pub(crate) const MOST_FORKS: u32 = 100;
pub(crate) const MOST_CHECKPOINT_FORKS: u32 = 1000;
const MOST_NAME_BYTES: usize = 256;
const MOST_METADATA_ENTRIES: usize = 256;
const MOST_METADATA_BYTES: usize = 64 * 1024;
const MOST_NOTE_BYTES: usize = 256 * 1024;
/// Linux passes a program no variable longer than 128 KiB.
const MOST_VARIABLE_BYTES: usize = 128 * 1024 - 2;
pub(crate) const MOST_ENV_BYTES: usize = 512 * 1024;

fn within(name: &str, value: u32, range: RangeInclusive<u32>) -> Result<()> {
    let (least, most) = (range.start(), range.end());
    let refusal =
        || Refusal::invalid(format!("{name} must be from {least} to {most}, not {value}"));
    range.contains(&value).then_some(()).ok_or_else(refusal)
}

pub(crate) fn timeout(seconds: u32) -> Result<()> {
    within("the timeout, in seconds,", seconds, 0..=YEAR)
}

pub(crate) fn retention(seconds: Option<u32>) -> Result<()> {
    seconds.map_or(Ok(()), |seconds| {
        within("the retention, in seconds,", seconds, HOUR..=100 * YEAR + 25 * 24 * HOUR)
    })
}

pub(crate) fn forks(count: u32, most: u32) -> Result<()> {
    within("the number of forks", count, 1..=most)
}

pub(crate) fn lease(seconds: u32) -> Result<()> {
    within("the lease, in seconds,", seconds, 1..=7 * 24 * HOUR)
}

/// Checks the name of a checkpoint or a run.
pub(crate) fn name(text: &str) -> Result<()> {
    if (1..=MOST_NAME_BYTES).contains(&text.len()) && !text.contains(char::is_control) {
        return Ok(());
    }
    let message = format!("a name has 1 to {MOST_NAME_BYTES} bytes, and no control character");
    Err(Refusal::invalid(message))
}

fn bytes(map: &BTreeMap<String, String>) -> usize {
    map.iter().map(|(key, value)| key.len() + value.len()).sum()
}

pub(crate) fn metadata(metadata: &BTreeMap<String, String>) -> Result<()> {
    if metadata.len() > MOST_METADATA_ENTRIES || bytes(metadata) > MOST_METADATA_BYTES {
        return Err(Refusal::invalid(format!(
            "metadata may have {MOST_METADATA_ENTRIES} entries and {MOST_METADATA_BYTES} bytes at most"
        )));
    }
    Ok(())
}

pub(crate) fn note(note: Option<&str>) -> Result<()> {
    match note.map_or(0, str::len) {
        0..=MOST_NOTE_BYTES => Ok(()),
        _ => Err(Refusal::invalid(format!("a note may have {MOST_NOTE_BYTES} bytes at most"))),
    }
}

pub(crate) fn env(env: &BTreeMap<String, String>) -> Result<()> {
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            let message = format!("{name:?} and its value cannot be an environment variable");
            return Err(Refusal::invalid(message));
        }
        if name.len() + value.len() > MOST_VARIABLE_BYTES {
            let message = format!("the variable {name:.40} is over {MOST_VARIABLE_BYTES} bytes");
            return Err(Refusal::invalid(message));
        }
    }
    if bytes(env) > MOST_ENV_BYTES {
        let message = format!("the variables are over {MOST_ENV_BYTES} bytes together");
        return Err(Refusal::invalid(message));
    }
    Ok(())
}

pub(crate) fn settings(settings: &Settings) -> Result<()> {
    timeout(settings.timeout_seconds)?;
    retention(settings.retention_seconds)?;
    within("the idle time, in seconds,", settings.idle_seconds.unwrap_or(0), 0..=YEAR)?;
    metadata(&settings.metadata)?;
    env(&settings.env)?;
    note(settings.note.as_deref())?;
    if settings.auto_resume && settings.on_timeout == OnTimeout::PauseDisk {
        let message = "traffic cannot resume a sandbox that pauses without its memory";
        return Err(Refusal::invalid(message));
    }
    let ingress = &settings.ingress;
    if let Some(port) = ingress.https_ports.iter().find(|port| [0, agent::PORT].contains(port)) {
        return Err(Refusal::invalid(format!("{port} cannot be an HTTPS port")));
    }
    if let Some(mask) = &ingress.host_mask {
        let host = mask.replace("${PORT}", "1");
        if host.contains('@') || host.parse::<http::uri::Authority>().is_err() {
            return Err(Refusal::invalid(format!("the host mask {mask:?} is not a host")));
        }
    }
    Ok(())
}
