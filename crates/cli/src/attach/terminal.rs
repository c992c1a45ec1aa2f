//! The user's terminal.

use std::io;
use std::os::fd::AsFd;

use aenv_client::Size;
use anyhow::{Context, Result};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};

/// A change to the terminal on standard input, which is undone when this is dropped.
pub struct Mode(Termios);

impl Mode {
    /// Every key, Ctrl-C too, is read as it is typed.
    pub fn raw() -> Result<Self> {
        Self::change(Termios::make_raw)
    }

    pub fn without_echo() -> Result<Self> {
        Self::change(|mode| {
            mode.local_modes.remove(LocalModes::ECHO);
            mode.local_modes.insert(LocalModes::ECHONL);
        })
    }

    fn change(edit: impl FnOnce(&mut Termios)) -> Result<Self> {
        let changed = termios::tcgetattr(io::stdin()).and_then(|before| {
            let mut mode = before.clone();
            edit(&mut mode);
            termios::tcsetattr(io::stdin(), OptionalActions::Now, &mode).map(|()| Self(before))
        });
        changed.context("cannot set the terminal's mode")
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

pub fn size() -> Size {
    let (stdout, stdin, stderr) = (io::stdout(), io::stdin(), io::stderr());
    let sizes = [stdout.as_fd(), stdin.as_fd(), stderr.as_fd()].map(termios::tcgetwinsize);
    let known = sizes.into_iter().flatten().find(|size| size.ws_col > 0 && size.ws_row > 0);
    known.map_or(Size { cols: 80, rows: 24 }, |size| Size { cols: size.ws_col, rows: size.ws_row })
}

/// The guest's `TERM`. Images lack the descriptions of most terminals, which all follow xterm.
pub fn kind() -> String {
    let is_dumb = std::env::var_os("TERM").is_some_and(|kind| kind == "dumb");
    if is_dumb { "dumb" } else { "xterm-256color" }.into()
}

/// Whether this process is a background job, which reading its terminal would stop.
pub fn is_in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|front| front != rustix::process::getpgrp())
}
