//! Which node gets a sandbox.

use std::sync::atomic::Ordering;

use aenv_types::fleet::Report;
use aenv_types::{MIB, Machine, Manifest, NodeId, Platform, Wanted, random_bytes};

use crate::{Fleet, Member};

/// A node's score is the share of its memory that is free, plus the terms that follow.
const FOR_ALL_CACHED: f32 = 0.3;
/// So a burst stays on the nodes that have its image only until they have four starts for each CPU.
const PER_START_AND_CPU: f32 = -FOR_ALL_CACHED / 4.0;
const PER_GUEST_AND_CPU: f32 = -0.02;
/// Gateways know nothing of each other's choices, and must not all make the same.
const FOR_LUCK: f32 = 0.03;
/// A start waits there, and may be refused.
const FOR_NO_ROOM: f32 = -1000.0;

/// What a sandbox needs of a node. The default is nothing.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub cpus: u32,
    pub memory_mib: u32,
    /// Present if saved memory must load.
    pub platform: Option<Platform>,
    blobs: Wanted,
}

impl Demand {
    /// Without `keeps_memory`, a node that cannot load the snapshot's memory boots its disk.
    pub fn of(manifest: &Manifest, keeps_memory: bool) -> Self {
        let Machine { cpus, memory_mib, .. } = manifest.machine;
        let memory = manifest.memory.as_ref().filter(|_| keeps_memory);
        let platform = memory.map(|memory| memory.platform.clone());
        Self { cpus, memory_mib, platform, blobs: Wanted::of(manifest) }
    }

    fn fits(&self, report: &Report) -> bool {
        self.cpus <= report.cpus
            && u64::from(self.memory_mib) * MIB <= report.memory_total
            && self.platform.as_ref().is_none_or(|it| {
                report.other_platforms.iter().chain([&report.platform]).any(|own| own.loads(it))
            })
    }
}

impl Member {
    /// Whether it would start such a sandbox without a wait.
    pub fn has_room_for(&self, demand: &Demand) -> bool {
        self.score(demand).is_some_and(|score| score > FOR_NO_ROOM / 2.0)
    }

    /// How well the node suits the sandbox. `None` if it cannot run it.
    fn score(&self, demand: &Demand) -> Option<f32> {
        let is_open = self.is_serving() && !self.entry.drained;
        let report = self.entry.report.as_ref().filter(|report| is_open && demand.fits(report))?;
        let (placed, cpus) = (self.placed.load(Ordering::Relaxed), report.cpus.max(1) as f32);
        Some(
            report.memory_free as f32 / report.memory_total.max(1) as f32
                + FOR_ALL_CACHED * report.cached.share(&demand.blobs) as f32 / 100.0
                + PER_START_AND_CPU * placed as f32 / cpus
                + PER_GUEST_AND_CPU * report.running as f32 / cpus
                + if placed < report.room { 0.0 } else { FOR_NO_ROOM },
        )
    }
}

/// Generates pseudo-random numbers from 0 to 1.
fn luck() -> impl FnMut() -> f32 {
    let mut state = u32::from_le_bytes(random_bytes());
    move || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        state as f32 / u32::MAX as f32
    }
}

fn choose<'a>(
    members: impl Iterator<Item = &'a Member>,
    demand: &Demand,
    count: u32,
) -> Option<Member> {
    let mut luck = luck();
    let scores = members.filter_map(|it| Some((it.score(demand)? + FOR_LUCK * luck(), it)));
    let (_, best) = scores.max_by(|a, b| a.0.total_cmp(&b.0))?;
    best.placed.fetch_add(count, Ordering::Relaxed);
    Some(best.clone())
}

impl Fleet {
    /// The node for `count` such sandboxes, which count against it from now on.
    pub fn place(&self, demand: &Demand, count: u32, but: Option<&NodeId>) -> Option<Member> {
        choose(self.members().values().filter(|it| Some(&it.entry.id) != but), demand, count)
    }

    /// A node for a request that starts nothing. Drained ones come last.
    pub fn any(&self) -> Option<Member> {
        let (members, mut luck) = (self.members(), luck());
        let serving = members.values().filter(|member| member.is_serving());
        let scores = serving.map(|it| (luck() - f32::from(u8::from(it.entry.drained)), it));
        scores.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, member)| member.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use aenv_types::fleet::{NodeEntry, NodeState};
    use aenv_types::{BlobId, Cached, Defaults, RuntimeKind, SnapshotId};

    use super::*;

    fn platform(cpu: &str) -> Platform {
        Platform {
            runtime: RuntimeKind::Firecracker,
            version: "1.16".into(),
            cpu: cpu.into(),
            host: Default::default(),
        }
    }

    fn node(name: &str, edit: impl FnOnce(&mut NodeEntry, &mut Report)) -> Member {
        let mut report = Report {
            version: String::new(),
            platform: platform("usual"),
            other_platforms: Vec::new(),
            cpus: 4,
            memory_total: 10_000 * MIB,
            memory_free: 5000 * MIB,
            room: 60,
            running: 0,
            waiting: 0,
            cached: Cached::default(),
        };
        let mut entry = NodeEntry {
            id: NodeId::random(),
            name: name.into(),
            address: String::new(),
            state: NodeState::Ready,
            drained: false,
            fenced: false,
            given_up: false,
            lease_ms: 10_000,
            silent_ms: 0,
            renewals: 1,
            report: None,
        };
        edit(&mut entry, &mut report);
        Member::new(NodeEntry { report: Some(report), ..entry }, None, Duration::ZERO)
    }

    fn image() -> Manifest {
        Manifest {
            version: Manifest::VERSION,
            id: SnapshotId::random(),
            parent: None,
            machine: Machine::default(),
            defaults: Defaults::default(),
            disk: vec![BlobId::random(), BlobId::random()],
            memory: None,
            drives: Vec::new(),
            prefetch: None,
        }
    }

    /// The names of the nodes that so many sandboxes go to, in turn.
    fn placed(nodes: &[Member], demand: &Demand, count: usize) -> String {
        let names = (0..count).filter_map(|_| choose(nodes.iter(), demand, 1));
        names.map(|member| member.entry.name.clone()).collect()
    }

    #[test]
    fn the_node_with_most_free_memory_is_chosen() {
        let nodes = [node("a", |_, _| {}), node("b", |_, report| report.memory_free *= 2)];
        assert_eq!(placed(&nodes, &Demand::default(), 3), "bbb");
    }

    #[test]
    fn a_burst_begins_where_its_image_is_cached_and_then_spreads() {
        let image = image();
        let warm = node("w", |_, report| report.cached = Cached::of(&image.disk));
        let order = placed(&[node("c", |_, _| {}), warm], &Demand::of(&image, false), 56);
        assert!(order.starts_with(&"w".repeat(14)), "{order}");
        assert!((18..=22).contains(&order.matches('c').count()), "{order}");
    }

    #[test]
    fn a_node_without_room_is_the_last_resort() {
        let nodes = [
            node("a", |_, it| (it.room, it.memory_free) = (1, 9000 * MIB)),
            node("b", |_, it| it.room = 2),
        ];
        assert_eq!(placed(&nodes, &Demand::default(), 4), "abba");
    }

    #[test]
    fn no_sandbox_goes_where_it_cannot_run() {
        let nodes = [
            node("drained", |entry, _| entry.drained = true),
            node("leaving", |entry, _| entry.state = NodeState::Leaving),
            node("silent", |entry, _| entry.silent_ms = entry.lease_ms),
            node("small", |_, report| report.cpus = 1),
            node("other", |_, report| report.platform = platform("other")),
        ];
        let demand = Demand { cpus: 2, platform: Some(platform("usual")), ..Demand::default() };
        assert_eq!(placed(&nodes, &demand, 1), "");
        assert_eq!(placed(&nodes, &Demand { platform: None, ..demand }, 1), "other");
    }
}
