//! What users do, and what each answer lets the test believe.

use std::collections::BTreeSet;

use aenv_client::{Client, Error, Sandbox};
use serde_json::json;

use super::state::{Believed, FILES, Files, State, write_script};
use super::{Dice, Model};

const MOST_SANDBOXES: usize = 5;
const MOST_SNAPSHOTS: usize = 3;
const TIMEOUT: u32 = 4 * 3600;

/// Sandboxes and snapshots are named by their place in the model's lists.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Create {
        snapshot: Option<usize>,
        restores: bool,
    },
    Write {
        sandbox: usize,
        file: usize,
    },
    Pause(usize),
    Resume(usize),
    Snapshot(usize),
    Fork(usize),
    Checkpoint(usize),
    /// To its latest checkpoint.
    RollBack(usize),
    Delete(usize),
    DeleteSnapshot(usize),
}

#[derive(Debug)]
pub enum Made {
    Nothing,
    Sandbox(Sandbox),
    Snapshot(String),
    Checkpoint(String),
}

impl Operation {
    pub fn sandbox(self) -> Option<usize> {
        match self {
            Self::Create { .. } | Self::DeleteSnapshot(_) => None,
            Self::Write { sandbox, .. } => Some(sandbox),
            Self::Pause(it) | Self::Resume(it) | Self::Snapshot(it) => Some(it),
            Self::Fork(it) | Self::Checkpoint(it) | Self::RollBack(it) | Self::Delete(it) => {
                Some(it)
            }
        }
    }
}

impl Model {
    pub fn choose(&self, dice: &mut Dice) -> Operation {
        let (sandboxes, snapshots) = (self.sandboxes.len(), self.snapshots.len());
        loop {
            let (sandbox, snapshot) = (dice.below(sandboxes), dice.below(snapshots));
            let (room, paused) =
                (sandboxes < MOST_SANDBOXES, self.sandboxes.get(sandbox).map(Believed::is_paused));
            return match (dice.below(112), paused) {
                (0..12, _) if room => Operation::Create {
                    snapshot: Some(snapshot).filter(|_| snapshots > 0 && dice.below(2) == 0),
                    restores: dice.below(3) > 0,
                },
                (12..48, Some(false)) => {
                    Operation::Write { sandbox, file: dice.below(FILES.len()) }
                }
                (48..66, Some(false)) => Operation::Pause(sandbox),
                (12..66, Some(true)) => Operation::Resume(sandbox),
                (66..78, Some(_)) if snapshots < MOST_SNAPSHOTS => Operation::Snapshot(sandbox),
                (78..88, Some(false)) if room => Operation::Fork(sandbox),
                (88..95, Some(_)) if sandboxes > 1 => Operation::Delete(sandbox),
                (95..100, _) if snapshots > 0 => Operation::DeleteSnapshot(snapshot),
                (100..106, Some(_)) => Operation::Checkpoint(sandbox),
                (106.., Some(_)) if self.sandboxes[sandbox].checkpoint.is_some() => {
                    Operation::RollBack(sandbox)
                }
                _ => continue,
            };
        }
    }

    pub async fn call(&self, client: &Client, operation: Operation) -> Result<Made, Error> {
        let of = |at: usize| &self.sandboxes[at].sandbox;
        match operation {
            Operation::Create { snapshot, restores } => {
                let template = snapshot.map_or("tiny", |at| &self.snapshots[at].0);
                let on_fault = if restores { "restore" } else { "end" };
                let options = json!({"timeout": TIMEOUT, "onFault": on_fault});
                return client.create(template, options).await.map(Made::Sandbox);
            }
            Operation::Write { sandbox, file } => {
                let output = of(sandbox).run(&write_script(file, self.number)).await?;
                if output.code != 0 {
                    return Err(Error::Reply(String::from_utf8_lossy(&output.stderr).into()));
                }
            }
            Operation::Pause(at) => of(at).pause().await?,
            Operation::Resume(at) => drop(client.connect(of(at).id(), Some(TIMEOUT)).await?),
            Operation::Snapshot(at) => return of(at).snapshot(None).await.map(Made::Snapshot),
            Operation::Fork(at) => {
                return of(at).fork_for(1, Some(TIMEOUT)).await?.remove(0).map(Made::Sandbox);
            }
            Operation::Checkpoint(at) => {
                return Ok(Made::Checkpoint(
                    of(at).checkpoint(&Default::default()).await?.id.into(),
                ));
            }
            Operation::RollBack(at) => {
                of(at).roll_back(&self.sandboxes[at].checkpoint.as_ref().unwrap().0).await?;
            }
            Operation::Delete(at) => of(at).kill().await?,
            Operation::DeleteSnapshot(at) => client.delete_template(&self.snapshots[at].0).await?,
        }
        Ok(Made::Nothing)
    }

    /// `made` is `None` if the call failed.
    pub fn believe(&mut self, operation: Operation, made: Option<Made>) {
        let (done, number) = (made.is_some(), self.number);
        let (files, restores) = match operation {
            Operation::Create { snapshot, restores } => {
                let empty = || BTreeSet::from([Files::default()]);
                (snapshot.map_or_else(empty, |at| self.snapshots[at].1.clone()), restores)
            }
            Operation::DeleteSnapshot(at) => return drop(self.snapshots.remove(at)),
            Operation::Delete(at) if done => return drop(self.sandboxes.remove(at)),
            _ => {
                let believed = &mut self.sandboxes[operation.sandbox().unwrap()];
                match operation {
                    Operation::Write { file, .. } => {
                        believed.loose_write = Some(number).filter(|_| !done);
                        believed.apply(done, |mut state| {
                            state.files[file] = number;
                            state
                        });
                    }
                    Operation::Pause(_) => {
                        believed.apply(done, |state| State { paused: true, ..state.capture() });
                    }
                    Operation::Resume(_) => {
                        believed.apply(done, |state| State { paused: false, ..state });
                    }
                    Operation::RollBack(_) => {
                        let before = believed.states.clone();
                        believed.states.retain(|_| !done);
                        for &files in &believed.checkpoint.as_ref().unwrap().1 {
                            believed.states.extend(before.iter().map(|&it| State {
                                files,
                                captured: files,
                                ..it
                            }));
                        }
                    }
                    Operation::Delete(_) => drop(believed.may_end.insert("killed")),
                    _ => believed.apply(done, State::capture),
                }
                (believed.files(), believed.restores)
            }
        };
        match made {
            Some(Made::Sandbox(new)) => self.sandboxes.push(Believed::new(new, restores, &files)),
            Some(Made::Snapshot(id)) => self.snapshots.push((id, files)),
            Some(Made::Checkpoint(id)) => {
                self.sandboxes[operation.sandbox().unwrap()].checkpoint = Some((id, files))
            }
            _ => {}
        }
    }
}
