//! A quiet sandbox beside one that takes all it can.

use std::cell::Cell;
use std::time::{Duration, Instant};

use aenv_client::{Command, Event, Sandbox};
use aenv_harness::{Seed, Server, Shell, eventually};
use aenv_types::MIB;

use super::{Sink, anonymous_mib};
use crate::vmm;

/// So that the guest's own OOM killer ends none of them.
const UNKILLABLE: &str = "echo -1000 > /proc/self/oom_score_adj";
/// Reserving most of the disk takes none of the host's.
const FILL_DISK: &str = "fallocate -l $(( $(df -k / | awk 'END {print $4}') - 32768 ))k /most; \
    ! dd if=/dev/zero of=/last bs=1M 2>&1";
const FILL_MEMORY: &str = "fallocate -l 100m /dev/shm/all; dd if=/dev/zero of=/dev/null bs=200M";
const FORK_BOMB: &str = "bomb() { bomb | bomb & sleep 3600; }; echo lit; bomb";
const BESIDE_THE_BOMB: u32 = 10;

/// Returns once it has all been set going, with the output that nobody reads.
async fn make_noise(noisy: &Sandbox, sink: &Sink) -> impl Sized + use<> {
    let start = async |script: &str| {
        noisy.start(&Command::shell(&format!("{UNKILLABLE}; {script}"))).await.unwrap()
    };
    noisy.sh("head -c 4194304 /dev/zero > /flood").await;
    assert!(noisy.sh(FILL_DISK).await.contains("No space left"));
    let starved = noisy.run(FILL_MEMORY).await.unwrap();
    assert!(starved.error.unwrap_or_default().starts_with("out of memory"));

    let unread = start("cat /dev/zero").await;
    let floods = [
        "while :; do dd if=/dev/zero of=/flood bs=1M count=4 oflag=direct conv=notrunc 2>&-; done",
        "yes flood > /dev/console",
        &format!("nc {} < /dev/zero", Sink::TAKES),
    ];
    for flood in floods {
        start(flood).await;
    }
    let mut output = start("cat /dev/zero").await;
    let mut read = 0;
    while read < 4 * MIB {
        let Event::Stdout(bytes) = output.next().await.unwrap() else { panic!("it ended") };
        read += bytes.len() as u64;
    }
    let reader = tokio::spawn(async move { while output.next().await.is_ok() {} });
    eventually("the network is flooded", async || sink.received() > 4 * MIB).await;
    let mut bomb = noisy.start(&Command::shell(FORK_BOMB)).await.unwrap();
    assert!(matches!(bomb.next().await.unwrap(), Event::Stdout(_)));
    (unread, reader, bomb)
}

#[tokio::test]
async fn beside_a_guest_that_exhausts_everything_commands_succeed_and_the_server_does_not_grow() {
    aenv_harness::needs_vm(
        "blocks that it reserves take the host's disk, and it has no killer of fork bombs",
    );
    let sink = Sink::start().await;
    let server = Server::with(Seed::Tiny, &[Sink::FLAG, "--pool-memory=0"]).await;
    let (noisy, quiet) = (server.sandbox().await, server.sandbox().await);
    quiet.sh("true").await;
    let before = anonymous_mib(server.pid());
    let is_lit = Cell::new(false);

    let noise = async {
        let noise = make_noise(&noisy, &sink).await;
        is_lit.set(true);
        noise
    };
    let work = async {
        let (mut count, mut beside_the_bomb) = (0, 0);
        let (mut most, mut slowest) = (before, Duration::ZERO);
        let mut lit_at = Instant::now();
        while beside_the_bomb < BESIDE_THE_BOMB || lit_at.elapsed() < seconds_of_bomb() {
            let start = Instant::now();
            let script =
                format!("echo {count} > /note; sync; nc {} | wc -c; cat /note", Sink::GIVES);
            assert_eq!(quiet.sh(&script).await, format!("{MIB}\n{count}"));
            (most, slowest) = (most.max(anonymous_mib(server.pid())), slowest.max(start.elapsed()));
            count += 1;
            match is_lit.get() {
                true => beside_the_bomb += 1,
                false => lit_at = Instant::now(),
            }
        }
        eprintln!(
            "{count} commands, the slowest in {slowest:?}; the server: {before} to {most} MiB"
        );
        most
    };
    let (_noise, most) = tokio::join!(noise, work);

    assert!(most <= before + 8, "the server grew from {before} to {most} MiB");
    let held = vmm(&server, &noisy).await.private_memory;
    assert!(held > 100 * MIB, "the noisy guest holds only {held} bytes");
    noisy.kill().await.unwrap();
    assert_eq!(quiet.sh("echo still").await, "still");
}

fn seconds_of_bomb() -> Duration {
    Duration::from_secs(std::env::var("AENV_NOISE_SECONDS").map_or(5, |it| it.parse().unwrap()))
}
