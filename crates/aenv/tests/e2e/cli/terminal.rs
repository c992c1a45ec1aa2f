//! A terminal with a command on it, and somebody at its keys.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use aenv_harness::{Background, eventually};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

pub struct Terminal {
    keys: File,
    process: Background,
    /// What has been shown since the last thing that was waited for.
    unread: Vec<u8>,
}

impl Terminal {
    pub fn with(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keys = File::from(openpt(flags).unwrap());
        unlockpt(&keys).unwrap();
        rustix::io::ioctl_fionbio(&keys, true).unwrap();
        let line = ioctl_tiocgptpeer(&keys, flags).unwrap();
        let copy = || line.try_clone().unwrap();
        command.env("TERM", "xterm").stdin(copy()).stdout(copy()).stderr(copy());
        let control = copy();
        let take = move || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(&control)?)
        };
        // SAFETY: it makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(take) };
        resize(&keys, 30, 200);
        Self { process: Background::spawn(&mut command), keys, unread: Vec::new() }
    }

    pub fn resize(&self, rows: u16, cols: u16) {
        resize(&self.keys, rows, cols);
    }

    pub fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text`, and gives what came before it.
    pub async fn shows(&mut self, text: &str) -> String {
        let mut at = None;
        eventually(&format!("the terminal shows {text:?}"), async || {
            let has_ended = self.process.0.try_wait().unwrap().is_some();
            let _ = self.keys.read_to_end(&mut self.unread);
            at = self.unread.windows(text.len()).position(|part| part == text.as_bytes());
            let shown = String::from_utf8_lossy(&self.unread);
            assert!(at.is_some() || !has_ended, "it ended without {text:?}: {shown:?}");
            at.is_some()
        })
        .await;
        let seen: Vec<_> = self.unread.drain(..at.unwrap() + text.len()).collect();
        String::from_utf8_lossy(&seen[..at.unwrap()]).into_owned()
    }

    pub fn is_as_it_was(&self) -> bool {
        let usual = LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG;
        tcgetattr(&self.keys).unwrap().local_modes.contains(usual)
    }

    pub fn pid(&self) -> rustix::process::Pid {
        rustix::process::Pid::from_child(&self.process.0)
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        eventually("it exits", async || self.process.0.try_wait().unwrap().is_some()).await;
        self.process.0.wait().unwrap().code()
    }
}

fn resize(terminal: &File, rows: u16, cols: u16) {
    let size = Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 };
    tcsetwinsize(terminal, size).unwrap();
}
