//! How starting, calling and saving a VMM fail.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use crate::Ending;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot prepare the VMM's jail")]
    Jail(#[source] io::Error),
    #[error("cannot put the VMM under its limits")]
    Cgroup(#[source] io::Error),
    #[error("cannot run {}", program.display())]
    Spawn { program: PathBuf, source: io::Error },
    #[error("the VMM ended at once ({0})")]
    Ended(String),
    #[error("cannot hand the VMM its files")]
    Files(#[source] io::Error),
    #[error("the saved device state is not this runtime's")]
    ForeignState,
    #[error(transparent)]
    Call(#[from] CallError),
}

#[derive(Debug, thiserror::Error)]
pub enum AdoptError {
    #[error("the VMM has ended ({0})")]
    Ended(Ending),
    #[error("the VMM has no guest")]
    NoGuest,
    #[error("cannot read what the VMM's jail says of it")]
    Record(#[source] io::Error),
    #[error(transparent)]
    Call(#[from] CallError),
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("lost the connection to the VMM")]
    Connection(#[from] io::Error),
    #[error("the VMM did not answer `{call}` within {} s", limit.as_secs())]
    Timeout { call: String, limit: Duration },
    #[error("the VMM refused `{call}`: {message}")]
    Refused { call: String, message: String },
}

impl CallError {
    /// A VMM that its guest has taken over could say anything, at any length.
    pub(crate) fn refused(call: &str, message: &str) -> Self {
        let message = message.chars().filter(|c| !c.is_control()).take(500).collect();
        Self::Refused { call: call.to_owned(), message }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("cannot read the saved device state")]
    Devices(#[source] io::Error),
    #[error("cannot tell which pages have changed")]
    Pages(#[source] io::Error),
    #[error("cannot store the pages")]
    Store(#[source] io::Error),
}

/// For calls that do a fixed amount of work. It is generous because a host can be very busy.
pub(crate) const CALL_LIMIT: Duration = Duration::from_secs(60);
/// For calls that may write all of a guest's memory.
pub(crate) const SAVE_LIMIT: Duration = Duration::from_secs(900);

pub(crate) async fn within<T>(
    limit: Duration,
    call: &str,
    work: impl Future<Output = Result<T, CallError>>,
) -> Result<T, CallError> {
    let timeout = |_| CallError::Timeout { call: call.to_owned(), limit };
    tokio::time::timeout(limit, work).await.map_err(timeout)?
}
