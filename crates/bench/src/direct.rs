//! Commands sent straight to an agent, over a connection that is kept.

use std::fs::File;
use std::os::fd::AsFd;

use aenv_types::agent;
use aenv_types::network::GUEST_ADDRESS;
use anyhow::{Result, anyhow, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Agent(pub Box<dyn Stream>);

impl Agent {
    /// Connects to the agent of the guest whose VMM has this process id.
    pub fn of(pid: u32) -> Result<Self> {
        let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
        let connect = std::thread::spawn(move || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            std::net::TcpStream::connect((GUEST_ADDRESS, agent::PORT))
        });
        let stream = connect.join().map_err(|_| anyhow!("the thread panicked"))??;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self(Box::new(TcpStream::from_std(stream)?)))
    }

    /// Runs `script`, and returns at its exit event, as the SDKs do.
    pub async fn run(&mut self, script: &str) -> Result<()> {
        let message =
            json!({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", script]}, "stdin": false})
                .to_string();
        let frame = aenv_types::connect::frame(0, message.as_bytes());
        let head = format!(
            "POST /process.Process/Start HTTP/1.1\r\ncontent-type: application/connect+json\r\ncontent-length: {}\r\n\r\n",
            frame.len()
        );
        self.0.write_all(&[head.as_bytes(), &frame].concat()).await?;
        let mut reply = Vec::new();
        while !String::from_utf8_lossy(&reply).contains(r#""exited":true"#) {
            let has_more = self.0.read_buf(&mut reply).await? > 0;
            ensure!(has_more, "the command failed: {}", reply.escape_ascii());
        }
        let succeeded = String::from_utf8_lossy(&reply).contains(r#""exit status 0""#);
        ensure!(succeeded, "the command failed: {}", reply.escape_ascii());
        Ok(())
    }
}
