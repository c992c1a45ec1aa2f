//! The signals that ask this process to end.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

/// Resolves when the process is asked to end. From this call on, no such signal ends it.
pub fn stop() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
