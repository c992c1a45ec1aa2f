//! `aenv upload` and `aenv download`, which place a copy as `cp -r` does.

pub mod copy;
mod destination;
pub mod download;
mod script;
pub mod upload;

use indicatif::ProgressBar;

use crate::print;
use crate::pull::progress::style;

/// How many files are on their way at a time.
const AT_ONCE: usize = 8;

/// The name that a copy has inside a directory. `DIR/.` has none, and so copies what it holds.
fn own_name(path: &str) -> Option<&str> {
    let path = path.trim_end_matches('/');
    path.rsplit('/').next().filter(|name| !["", ".", ".."].contains(name) && path != "~")
}

fn join(dir: &str, name: &str) -> String {
    format!("{}/{name}", dir.trim_end_matches('/'))
}

/// Makes a progress bar that is drawn only on a terminal, and is cleared when it is dropped.
fn bar() -> ProgressBar {
    ProgressBar::new(0).with_style(style("[{bar:24}] {bytes}/{total_bytes} {bytes_per_sec}"))
}

fn warn(bar: &ProgressBar, text: std::fmt::Arguments<'_>) {
    bar.suspend(|| print::note(format_args!("warning: {text}")));
}

fn finish(bar: &ProgressBar, to: impl std::fmt::Display) {
    bar.finish_and_clear();
    print::note(format_args!("copied {} to {to}", indicatif::HumanBytes(bar.position())));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_ends_in_a_name_has_one() {
        assert_eq!(["a", "/x/a/", "~/a"].map(own_name), [Some("a"); 3]);
        assert_eq!(["", "/", ".", "a/.", "a/..", "~", "~/"].map(own_name), [None; 7]);
    }
}
