//! The way to the agent of a guest under gVisor.
//!
//! A checkpoint resets every connection on the guest's network, and would so break each command
//! that is running. It spares those on the loopback, to which gVisor forwards a socket of ours.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_types::agent::PORT;
use aenv_types::agent::gvisor::PASSWORD_BYTES;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;

use super::command::CONTAINER;
use super::control;
use crate::CallError;

/// A restored guest runs for a moment before its sockets listen again.
const TRY_AGAIN_AFTER: Duration = Duration::from_millis(1);
const TRIES: u32 = 12;
const END_IS_SEEN_WITHIN: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct AgentPort {
    pub(super) jail: Arc<Path>,
    pub(super) password: [u8; PASSWORD_BYTES],
}

impl AgentPort {
    /// Like a VM's, the streams of a guest that has died stay silent, so that its end is seen first.
    pub async fn dial(&self) -> io::Result<DuplexStream> {
        let on_break = self.clone().wait_if_dead();
        match self.admitted().await {
            Ok(wire) => {
                let (stream, carry) =
                    aenv_pacing::wrap(wire, aenv_pacing::FROM_HOST, Box::pin(on_break));
                tokio::spawn(carry);
                Ok(stream)
            }
            Err(error) => {
                on_break.await;
                Err(error)
            }
        }
    }

    async fn wait_if_dead(self) {
        // PID 1 listens for as long as it lives, and the kernel outlives it by a moment.
        if self.forward().await.is_err() {
            tokio::time::sleep(END_IS_SEEN_WITHIN).await;
        }
    }

    async fn admitted(&self) -> io::Result<UnixStream> {
        let mut tries = 0;
        let mut wire = loop {
            match self.forward().await {
                Err(CallError::Refused { .. }) if tries < TRIES => {
                    tokio::time::sleep(TRY_AGAIN_AFTER * (1 << tries)).await;
                    tries += 1;
                }
                Err(CallError::Connection(error)) => return Err(error),
                forwarded => break forwarded.map_err(io::Error::other)?,
            }
        };
        wire.write_all(&self.password).await?;
        wire.read_u8().await?;
        Ok(wire)
    }

    async fn forward(&self) -> Result<UnixStream, CallError> {
        let ((ours, theirs), to) =
            (UnixStream::pair()?, json!({"ContainerID": CONTAINER, "Port": PORT}));
        control::call(&self.jail, "containerManager.PortForward", to, &[theirs.as_fd()]).await?;
        Ok(ours)
    }
}
