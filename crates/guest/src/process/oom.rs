//! Tells a kill for lack of memory from any other, by the kernel's log.
//!
//! The log is read only after a death by SIGKILL, so other commands pay nothing. The kernel writes
//! its line before the victim can finish exiting.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Read};

const REMEMBERED: usize = 64;

#[derive(Default)]
pub struct OomKills {
    log: Option<File>,
    /// The pids and names of victims that no end event has reported.
    victims: RefCell<VecDeque<(u32, String)>>,
}

impl OomKills {
    pub fn new(log: Option<File>) -> Self {
        Self { log, victims: RefCell::default() }
    }

    /// The error for a process that died of SIGKILL or, if it `exited`, passed on a child's death.
    pub fn blame(&self, pid: u32, exited: bool) -> Option<String> {
        self.catch_up();
        let mut victims = self.victims.borrow_mut();
        // The log names no parent, but a descendant is younger and so has a higher pid.
        let guilty =
            |(victim, _): &(u32, String)| if exited { *victim > pid } else { *victim == pid };
        let index = victims.iter().rposition(guilty)?;
        let (victim, name) = victims.remove(index)?;
        Some(format!("out of memory: the kernel killed process {victim} ({name})"))
    }

    fn catch_up(&self) {
        let Some(mut log) = self.log.as_ref() else { return };
        let (mut victims, mut record) = (self.victims.borrow_mut(), vec![0; 8192]);
        loop {
            match log.read(&mut record) {
                Ok(size @ 1..) => victims.extend(victim(&String::from_utf8_lossy(&record[..size]))),
                // The log has overwritten records that were never read.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => return,
            }
            if victims.len() > REMEMBERED {
                victims.pop_front();
            }
        }
    }
}

/// Reads `…;Out of memory: Killed process 71 (python3) total-vm:…`.
fn victim(record: &str) -> Option<(u32, String)> {
    let (pid, rest) = record.split_once(": Killed process ")?.1.split_once(" (")?;
    Some((pid.parse().ok()?, rest.split_once(") total-vm")?.0.to_owned()))
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    #[test]
    fn a_kill_is_reported_once_and_only_for_the_victim_or_an_older_process_that_exited() {
        let mut log = tempfile::tempfile().unwrap();
        writeln!(log, "3,512,9000,-;Out of memory: Killed process 71 (a (b)) total-vm:9kB")
            .unwrap();
        log.rewind().unwrap();
        let kills = OomKills::new(Some(log));
        assert_eq!(kills.blame(70, false), None);
        assert_eq!(kills.blame(72, true), None);
        let blamed = kills.blame(70, true).unwrap();
        assert_eq!(blamed, "out of memory: the kernel killed process 71 (a (b))");
        assert_eq!(kills.blame(71, false), None);
    }
}
