//! What the test believes of a sandbox. Where a call got no answer, it believes several things.

use std::collections::BTreeSet;

use aenv_client::Sandbox;

/// Half of them are on the disk, and half in memory alone.
pub const FILES: [&str; 6] = ["/a", "/b", "/c", "/dev/shm/a", "/dev/shm/b", "/dev/shm/c"];
const LINES: u32 = 6000;

/// The number of the operation that last wrote each file. Zero is none.
pub type Files = [u32; FILES.len()];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct State {
    pub files: Files,
    pub captured: Files,
    pub paused: bool,
    /// A fault has returned it to its last capture since it was last looked at.
    pub rolled_back: bool,
}

impl State {
    pub fn starting_with(files: Files) -> Self {
        Self { files, captured: files, paused: false, rolled_back: false }
    }

    pub fn capture(self) -> Self {
        Self { captured: self.files, ..self }
    }
}

#[derive(Debug)]
pub struct Believed {
    pub sandbox: Sandbox,
    /// It has asked to be restored after a fault.
    pub restores: bool,
    pub rollbacks: u64,
    pub states: BTreeSet<State>,
    /// The causes with which it may have ended.
    pub may_end: BTreeSet<&'static str>,
    /// Its latest checkpoint, and the files that this may have.
    pub checkpoint: Option<(String, BTreeSet<Files>)>,
    /// A write that got no answer, and may still be running.
    pub loose_write: Option<u32>,
}

impl Believed {
    pub fn new(sandbox: Sandbox, restores: bool, from: &BTreeSet<Files>) -> Self {
        let states = from.iter().copied().map(State::starting_with).collect();
        Self {
            sandbox,
            restores,
            rollbacks: 0,
            states,
            may_end: BTreeSet::new(),
            checkpoint: None,
            loose_write: None,
        }
    }

    pub fn is_paused(&self) -> bool {
        self.states.iter().all(|state| state.paused)
    }

    pub fn files(&self) -> BTreeSet<Files> {
        self.states.iter().map(|state| state.files).collect()
    }

    /// A call that was not `acknowledged` has had all of its effect or none.
    pub fn apply(&mut self, acknowledged: bool, change: impl Fn(State) -> State) {
        let changed: Vec<_> = self.states.iter().copied().map(change).collect();
        self.states.retain(|_| !acknowledged);
        self.states.extend(changed);
    }

    /// Its VMM or its daemon may die at this point. That does nothing to a paused one.
    pub fn may_be_hit(&mut self) {
        if self.restores {
            self.apply(false, |state| match state.paused {
                true => state,
                false => State { files: state.captured, rolled_back: true, ..state },
            });
        } else if !self.is_paused() {
            self.may_end.insert("platform_fault");
        }
    }
}

/// Replaces a file whole or not at all. Every other write is left in the page cache.
pub fn write_script(file: usize, number: u32) -> String {
    let (path, line) = (FILES[file], format!("{file}:{number}"));
    let new = format!("{path}.{number}");
    let sync = if number.is_multiple_of(2) { "sync" } else { "true" };
    format!("yes {line} | head -n {LINES} > {new} && {sync} {new} && mv {new} {path} && {sync}")
}

/// Reads every byte, those that are on the disk from the disk. A `loose` write can do nothing after it.
pub fn read_script(loose: Option<u32>) -> String {
    let fence = loose.map_or_else(String::new, |number| {
        let names = FILES.map(|path| format!("{path}.{number}")).join(" ");
        format!("until rm -rf {names} && mkdir {names}; do :; done; ")
    });
    format!("{fence}echo 1 > /proc/sys/vm/drop_caches; cat {} 2>&1 | uniq -c", FILES.join(" "))
}

pub fn parse(output: &str) -> Files {
    let mut files = Files::default();
    for line in output.lines().filter(|line| !line.contains("No such file")) {
        let whole = || {
            let (file, number) = line.trim().strip_prefix(&format!("{LINES} "))?.split_once(':')?;
            Some((file.parse::<usize>().ok()?, number.parse().ok()?))
        };
        let (file, number) = whole().unwrap_or_else(|| panic!("a file is damaged:\n{output}"));
        files[file] = number;
    }
    files
}
