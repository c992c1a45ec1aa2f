//! The end of what a VMM and its guest have printed.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::watch;
use tokio::time::Instant;

/// A guest can print without end, so only this much is kept.
const KEPT_BYTES: usize = 32 * 1024;
const MOST_LINE_CHARS: usize = 300;
/// A serial port gives a byte at a time. After this many reads in a [`ROUND`], the rest of it is
/// waited out, so that a flood arrives in large pieces and costs the server little.
const READS_PER_ROUND: u32 = 64;
const ROUND: Duration = Duration::from_millis(10);
/// QEMU says this once the balloon gives pages back. It has the memory's file for reading only.
const HARMLESS: &str = "warning: ram_block_discard_range";
/// After these lines a kernel may spin for ever, as not every machine can turn itself off.
pub(crate) const HALTS: [&str; 3] = [
    "reboot: Power down",
    "reboot: System halted",
    "reboot: Power off not available: System halted instead",
];

/// The most recent output of a VMM and its guest.
#[derive(Clone, Debug)]
pub struct Console(watch::Receiver<VecDeque<u8>>);

impl Console {
    /// The console, and the work that fills it until `output` ends.
    pub(crate) fn of(mut output: impl AsyncRead + Unpin) -> (Self, impl Future<Output = ()>) {
        let (sender, receiver) = watch::channel(VecDeque::new());
        let fill = async move {
            let mut chunk = [0; 1024];
            let (mut round_ends, mut reads) = (Instant::now(), 0);
            while let Ok(length @ 1..) = output.read(&mut chunk).await {
                sender.send_modify(|kept| {
                    kept.extend(&chunk[..length]);
                    kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
                });
                reads += 1;
                if reads == READS_PER_ROUND {
                    tokio::time::sleep_until(round_ends).await;
                    (round_ends, reads) = (Instant::now() + ROUND, 0);
                }
            }
        };
        (Self(receiver), fill)
    }

    /// Waits until `text` has been printed. False means that the output ended first.
    pub async fn shows(&self, text: &str) -> bool {
        self.0.clone().wait_for(|kept| printable(kept).contains(text)).await.is_ok()
    }

    /// Waits until the last line says that the guest's kernel has halted.
    pub(crate) async fn halts(&self) -> bool {
        let has_halted = |kept: &VecDeque<u8>| {
            let end = || kept.iter().rev().skip_while(|byte| byte.is_ascii_whitespace());
            let says = |words: &&str| words.as_bytes().iter().rev().eq(end().take(words.len()));
            kept.back() == Some(&b'\n') && HALTS.iter().any(says)
        };
        self.0.clone().wait_for(has_halted).await.is_ok()
    }

    /// The last `count` lines that tell anything, cut short and without control characters.
    pub fn last_lines(&self, count: usize) -> Vec<String> {
        let text = printable(&self.0.borrow());
        let tells = |line: &&str| !line.trim().is_empty() && !line.contains(HARMLESS);
        let lines: Vec<_> = text.lines().filter(tells).collect();
        let cut = |line: &&str| line.chars().take(MOST_LINE_CHARS).collect();
        lines[lines.len().saturating_sub(count)..].iter().map(cut).collect()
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
        assert_eq!(console.last_lines(2)[0].len(), MOST_LINE_CHARS);
        assert!(!console.halts().await);
        assert!(console.shows("last").await);
        assert!(!console.shows("first").await);
    }

    #[tokio::test]
    async fn qemus_warning_of_the_balloon_does_not_pass_for_a_guests_last_words() {
        let printed = "last words\nqemu: warning: ram_block_discard_range: Discarding memory\n\n";
        let (console, fill) = Console::of(printed.as_bytes());
        fill.await;
        assert_eq!(console.last_lines(1), ["last words"]);
    }
}
