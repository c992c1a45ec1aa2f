//! Real trainers against a platform that fails, and against agents that attack it. The trainers are
//! in `tests/sdk/frameworks`. `AENV_MODEL_SEED` chooses another sequence of faults.

use std::time::Duration;

use aenv_harness::storage::SmallDisk;
use aenv_harness::{Internet, Seed, Server, kill};
use rustix::process::Signal;
use tokio::time::sleep;

use super::mirror::{Mirror, State};
use super::signal;
use crate::builds::{Hub, MIRROR};
use crate::recovery::model::{self, Dice, World};
use crate::sdk::Sdks;

const FLAGS: [&str; 5] = [Mirror::FLAG, "--dns", Internet::RESOLVER, MIRROR[0], MIRROR[1]];

#[derive(Clone, Copy, Debug)]
enum Fault {
    OfModel(model::Fault),
    StopServer,
    StopVmm,
    StopDaemon,
    StopServices,
    KillServices,
    SlowUpgrade,
    PlainRestart,
    KeepDiskFull,
    Mirror(State),
    StopResolver,
}

const FAULTS: [Fault; 19] = [
    Fault::OfModel(model::Fault::KillServer),
    Fault::OfModel(model::Fault::KillDaemon),
    Fault::OfModel(model::Fault::KillVmm),
    Fault::OfModel(model::Fault::KillServerAndDaemon),
    Fault::OfModel(model::Fault::KillServerAndVmm),
    Fault::OfModel(model::Fault::Upgrade),
    Fault::OfModel(model::Fault::FillDisk),
    Fault::OfModel(model::Fault::CutStore),
    Fault::StopServer,
    Fault::StopVmm,
    Fault::StopDaemon,
    Fault::StopServices,
    Fault::KillServices,
    Fault::SlowUpgrade,
    Fault::PlainRestart,
    Fault::KeepDiskFull,
    Fault::Mirror(State::Refusing),
    Fault::Mirror(State::Unavailable),
    Fault::StopResolver,
];

struct Platform {
    world: World,
    internet: Internet,
    mirror: Mirror,
}

impl Platform {
    /// Returns once the fault is over. One that has a length lasts for `length`.
    async fn strike(&mut self, fault: Fault, length: Duration, dice: &mut Dice) {
        let guests = self.world.guests().await;
        let victim = guests.get(dice.below(guests.len()));
        if let Fault::OfModel(fault) = fault {
            return self.world.strike(fault, Duration::ZERO, victim).await;
        }
        let World::Single { server, disk, .. } = &mut self.world else { unreachable!() };
        let stop = async |pid: Option<u32>| {
            pid.inspect(|pid| signal(*pid, Signal::STOP));
            sleep(length).await;
            pid.inspect(|pid| signal(*pid, Signal::CONT));
        };
        match fault {
            Fault::OfModel(_) => {}
            Fault::StopServer => stop(Some(server.pid())).await,
            Fault::StopVmm => stop(victim.map(|(_, guest)| guest.pid)).await,
            Fault::StopDaemon => stop(server.daemon()).await,
            Fault::StopServices => stop(server.services()).await,
            Fault::KillServices => server.services().into_iter().for_each(kill),
            Fault::SlowUpgrade => {
                server.leave();
                sleep(length).await;
                server.restart().await;
            }
            Fault::PlainRestart => {
                server.stop();
                server.restart().await;
            }
            Fault::KeepDiskFull => {
                disk.leave_free(0);
                sleep(length).await;
                disk.leave_free(u64::MAX);
            }
            Fault::Mirror(state) => {
                self.mirror.set(state).await;
                sleep(length).await;
                self.mirror.set(State::Up).await;
            }
            Fault::StopResolver => {
                self.internet.freeze(true);
                sleep(length).await;
                self.internet.freeze(false);
            }
        }
    }
}

/// Strikes with every fault in turn, until the trainer has its scores. A fault lasts for up to
/// `longest` seconds, and the calm after it up to as long.
async fn train(rollouts: u32, trials: u32, longest: usize) {
    let (internet, mirror, _hub) = (Internet::start(), Mirror::start().await, Hub::start().await);
    let mut platform = Platform { world: World::single(&FLAGS).await, internet, mirror };
    let World::Single { server, .. } = &platform.world else { unreachable!() };
    let (sdks, signs, mut dice) =
        (Sdks::plain(server.cli()), tempfile::tempdir().unwrap(), Dice::seeded());
    let words = format!("python run_rewards.py {} {rollouts} {trials}", signs.path().display());
    let train = move || sdks.run("frameworks", &Vec::from_iter(words.split(' ')));
    let trainer = tokio::task::spawn_blocking(train);

    while !signs.path().join("ready").exists() && !trainer.is_finished() {
        sleep(Duration::from_millis(100)).await;
    }
    let mut left = FAULTS.to_vec();
    while !trainer.is_finished() {
        let mut seconds = || Duration::from_millis(dice.below(1000 * longest) as u64);
        let (length, calm) = (seconds(), seconds());
        let fault = left.swap_remove(dice.below(left.len()));
        eprintln!("{} {fault:?} for {length:?}", aenv_types::now());
        platform.strike(fault, length, &mut dice).await;
        if left.is_empty() {
            std::fs::write(signs.path().join("struck"), "").unwrap();
            left = FAULTS.to_vec();
        }
        sleep(calm).await;
        while signs.path().join("wants-calm").exists() && !trainer.is_finished() {
            sleep(Duration::from_millis(100)).await;
        }
    }
    trainer.await.unwrap();
}

async fn attack(extent: &'static str) {
    let (_internet, _mirror, _hub) = (Internet::start(), Mirror::start().await, Hub::start().await);
    let disk = SmallDisk::new(1024);
    let server = Server::in_dir(&disk.path().join("data"), Seed::Tiny, &FLAGS).await;
    let sdks = Sdks::plain(server.cli());
    let trainer = move || sdks.run("frameworks", &["python", "run_hostile.py", extent]);
    tokio::task::spawn_blocking(trainer).await.unwrap();
}

/// They need Python 3.12, and `scripts/test` skips them without it.
mod frameworks {
    use super::*;

    #[tokio::test]
    async fn no_correct_rollout_scores_0_and_no_wrong_one_1_under_any_fault() {
        train(12, 2, 5).await;
    }

    #[tokio::test]
    #[ignore = "long: it takes a quarter of an hour"]
    async fn two_hundred_rollouts_get_the_right_rewards_under_faults() {
        train(200, 12, 24).await;
    }

    #[tokio::test]
    async fn hostile_agents_get_a_score_and_never_a_retry() {
        attack("short").await;
    }

    #[tokio::test]
    #[ignore = "long: it waits for guests that have gone silent"]
    async fn every_hostile_agent_gets_a_score_however_it_is_graded() {
        attack("long").await;
    }
}
