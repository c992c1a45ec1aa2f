//! Random operations on real guests, under random faults, against a model of what was acknowledged.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `AENV_MODEL_SEED` | another sequence of operations and faults; the timing of their races is never the same |

mod checks;
mod operations;
mod state;
mod world;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use aenv_client::{Client, Method};

use self::operations::{Made, Operation};
use self::state::{Believed, Files};
pub use self::world::{Fault, World};

/// A call that takes longer hangs.
const CALL_LIMIT: Duration = Duration::from_secs(90);

#[tokio::test]
async fn nothing_acknowledged_is_lost_or_wrong_and_nothing_leaks() {
    run(World::single(&[]).await, 48, 6).await;
}

#[tokio::test]
async fn nothing_acknowledged_is_lost_or_wrong_on_a_cluster_that_loses_every_reply_to_a_commit() {
    run(World::cluster().await, 48, 6).await;
}

#[tokio::test]
#[ignore = "long: it takes a quarter of an hour"]
async fn two_thousand_operations_with_a_hundred_kills() {
    run(World::single(&[]).await, 2000, 100).await;
}

#[tokio::test]
#[ignore = "long: it takes a quarter of an hour"]
async fn two_thousand_operations_on_a_cluster() {
    run(World::cluster().await, 2000, 100).await;
}

const KILLS: [Fault; 6] = [
    Fault::KillServer,
    Fault::KillDaemon,
    Fault::KillVmm,
    Fault::KillServerAndDaemon,
    Fault::KillServerAndVmm,
    Fault::KillServer,
];

/// SplitMix64, whose sequence no update of a library can change.
pub struct Dice(u64);

impl Dice {
    pub fn seeded() -> Self {
        Self(std::env::var("AENV_MODEL_SEED").map_or(1, |seed| seed.parse().unwrap()))
    }

    /// Zero if `limit` is.
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        usize::try_from(mixed ^ mixed >> 31).unwrap() % limit.max(1)
    }
}

#[derive(Default)]
struct Model {
    /// Of the operation under way.
    number: u32,
    sandboxes: Vec<Believed>,
    snapshots: Vec<(String, BTreeSet<Files>)>,
    ended: u32,
    rollbacks: u64,
    unanswered: u32,
}

async fn in_time<T>(call: impl Future<Output = T>) -> T {
    tokio::time::timeout(CALL_LIMIT, call).await.expect("a call hangs")
}

/// There are half as many faults of other kinds as `kills`.
async fn run(mut world: World, operations: usize, kills: usize) {
    let (mut dice, began) = (Dice::seeded(), Instant::now());
    let seed = dice.0;
    let (mut faults, others) = (BTreeMap::new(), world.other_faults());
    for fault in KILLS.iter().cycle().take(kills).chain(others.iter().cycle().take(kills / 2)) {
        let mut places = std::iter::repeat_with(|| 4 + dice.below(operations - 4));
        faults.insert(places.find(|at| !faults.contains_key(at)).unwrap(), *fault);
    }
    let (client, mut model) = (world.client(), Model::default());

    for at in 0..operations {
        model.number += 1;
        let (operation, fault) = (model.choose(&mut dice), faults.get(&at).copied());
        let id = operation.sandbox().map(|at| model.sandboxes[at].sandbox.id());
        eprintln!("{:.1?} #{}: {operation:?} {id:?} {fault:?}", began.elapsed(), model.number);
        match fault {
            Some(fault) => model.race(&mut world, operation, fault, &mut dice).await,
            None => model.perform(&client, operation).await,
        }
    }
    model.finish(&mut world).await;
    let Model { ended, rollbacks, unanswered, .. } = model;
    eprintln!(
        "seed {seed}: {operations} operations, {kills} kills and {} other faults in {:.0?}; \
         {unanswered} calls failed, {ended} sandboxes ended, {rollbacks} were rolled back",
        kills / 2,
        began.elapsed()
    );
}

impl Model {
    /// With no fault it must succeed, and a guest that it starts must have the right files.
    async fn perform(&mut self, server: &Client, operation: Operation) {
        let made = in_time(self.call(server, operation)).await.unwrap();
        let started = match (operation, &made) {
            (Operation::Resume(at) | Operation::RollBack(at), _) => Some(at),
            (_, Made::Sandbox(_)) => Some(self.sandboxes.len()),
            _ => None,
        };
        self.believe(operation, Some(made));
        if let Some(at) = started {
            assert!(self.sandboxes[at].check(server).await);
        }
    }

    async fn race(
        &mut self,
        world: &mut World,
        operation: Operation,
        fault: Fault,
        dice: &mut Dice,
    ) {
        let guests = world.guests().await;
        let target = operation.sandbox().map(|at| self.sandboxes[at].sandbox.id());
        let victim = guests.iter().find(|(_, guest)| Some(guest.sandbox.as_str()) == target);
        let victim = victim.or(guests.get(dice.below(guests.len())));
        let is_hit = |believed: &&mut Believed| match fault {
            Fault::KillDaemon | Fault::KillServerAndDaemon => true,
            Fault::KillVmm | Fault::KillServerAndVmm => {
                victim.is_some_and(|(_, guest)| guest.sandbox.as_str() == believed.sandbox.id())
            }
            _ => false,
        };
        // Most operations take some tens of milliseconds, and some a second.
        let longest = 1 << dice.below(9);
        let delay = Duration::from_millis(dice.below(longest) as u64);

        self.sandboxes.iter_mut().filter(is_hit).for_each(Believed::may_be_hit);
        let client = world.client();
        let strike = world.strike(fault, delay, victim);
        let ((), made) = tokio::join!(biased; strike, in_time(self.call(&client, operation)));
        let made = made.inspect_err(|error| eprintln!("  {}", error.message())).ok();
        let failed = made.is_none();
        let needs_no_room = matches!(
            operation,
            Operation::Write { .. } | Operation::Delete(_) | Operation::DeleteSnapshot(_)
        );
        assert!(!(failed && needs_no_room && fault == Fault::FillDisk), "a full disk failed it");
        self.unanswered += u32::from(failed);
        self.believe(operation, made);
        self.sandboxes.iter_mut().filter(is_hit).for_each(Believed::may_be_hit);
        self.check_all(&client, failed).await;
    }

    async fn finish(&mut self, world: &mut World) {
        let server = &world.client();
        self.check_all(server, false).await;
        while let Some(believed) = self.sandboxes.first() {
            if believed.is_paused() {
                self.perform(server, Operation::Resume(0)).await;
            }
            self.perform(server, Operation::Delete(0)).await;
        }
        while !self.snapshots.is_empty() {
            self.perform(server, Operation::Create { snapshot: Some(0), restores: false }).await;
            self.perform(server, Operation::Delete(0)).await;
            self.perform(server, Operation::DeleteSnapshot(0)).await;
        }
        while let Some(checkpoint) =
            server.request(Method::GET, "/aenv/v1/checkpoints", None).await.unwrap().1.get(0)
        {
            server
                .delete_checkpoint(checkpoint["checkpointID"].as_str().unwrap(), false)
                .await
                .unwrap();
        }
        world.assert_empties().await;
    }
}
