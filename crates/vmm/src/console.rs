//! The end of what a VMM and its guest have printed.

use std::collections::VecDeque;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::watch;

/// A guest can print without end, so only this much is kept.
const KEPT_BYTES: usize = 32 * 1024;

#[derive(Clone, Debug)]
pub struct Console(watch::Receiver<VecDeque<u8>>);

impl Console {
    /// The console, and the work that fills it until `output` ends.
    pub(crate) fn of(mut output: impl AsyncRead + Unpin) -> (Self, impl Future<Output = ()>) {
        let (sender, receiver) = watch::channel(VecDeque::new());
        let fill = async move {
            let mut chunk = [0; 1024];
            while let Ok(length @ 1..) = output.read(&mut chunk).await {
                sender.send_modify(|kept| {
                    kept.extend(&chunk[..length]);
                    kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
                });
            }
        };
        (Self(receiver), fill)
    }

    /// Waits until `text` has been printed. False means that the output ended first.
    pub async fn shows(&self, text: &str) -> bool {
        self.0.clone().wait_for(|kept| printable(kept).contains(text)).await.is_ok()
    }

    /// The last `count` lines that are not empty, without control characters.
    pub fn last_lines(&self, count: usize) -> Vec<String> {
        let text = printable(&self.0.borrow());
        let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        lines[lines.len().saturating_sub(count)..].iter().map(|&line| line.to_owned()).collect()
    }
}

fn printable(bytes: &VecDeque<u8>) -> String {
    let bytes: Vec<u8> = bytes.iter().copied().collect();
    String::from_utf8_lossy(&bytes).replace(|c: char| c.is_control() && c != '\n', "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_keeps_only_its_end_without_escapes() {
        let flood = format!("first\n{}\nlast\x1b[2J\r\n", "x".repeat(10 * KEPT_BYTES));
        let (console, fill) = Console::of(flood.as_bytes());
        fill.await;
        assert_eq!(console.last_lines(1), ["last[2J"]);
        assert!(console.shows("last").await);
        assert!(!console.shows("first").await);
    }
}
