//! Capture and restore. The lab runs these on Firecracker too.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant, SystemTime};

use aenv_client::{Command, Event, Method, Process, Sandbox, StatusCode};
use aenv_harness::{Image, Server, Shell, Swap, eventually};
use futures_util::future::join_all;
use serde_json::json;
use sqlx::Connection;

use crate::replies::AsJson;

/// Starts a command that has no deadline, and waits for its first output.
async fn started(sandbox: &Sandbox, script: &str) -> Process {
    let mut process = sandbox.start(&Command::shell(script)).await.unwrap();
    assert!(matches!(process.next().await.unwrap(), Event::Stdout(_)));
    process
}

async fn number(sandbox: &Sandbox, script: &str) -> usize {
    sandbox.sh(script).await.trim().parse().unwrap()
}

async fn forks(sandbox: &Sandbox, count: u32) -> Vec<Sandbox> {
    sandbox.fork_for(count, Some(3600)).await.unwrap().into_iter().map(Result::unwrap).collect()
}

#[tokio::test]
async fn eight_forks_of_a_busy_writer_go_on_from_one_instant() {
    let server = Server::start().await;
    let parent = server.sandbox().await;
    let _writer = started(&parent, "workload run").await;
    eventually("it has written", async || number(&parent, "workload count").await > 300).await;
    let before = number(&parent, "workload count").await;

    let mut family = forks(&parent, 8).await;
    family.push(parent);

    let histories = join_all(family.iter().map(async |sandbox| {
        sandbox.sh("workload hold; workload step; workload step").await;
        assert_eq!(sandbox.sh("workload check").await, "agree");
        sandbox.sh(&format!("touch /from-{}; sync", sandbox.id())).await;
        sandbox.sh(&format!("workload since {before}")).await
    }))
    .await;
    let mut partings = BTreeSet::new();
    for (index, one) in histories.iter().enumerate() {
        for other in &histories[..index] {
            let steps = one.split_whitespace().zip(other.split_whitespace());
            partings.insert(steps.take_while(|(mine, theirs)| mine == theirs).count());
        }
    }
    assert_eq!(partings.len(), 1, "they parted at different counts: {partings:?}");
    for (sandbox, history) in family.iter().zip(&histories) {
        assert!(history.split_whitespace().count() > *partings.first().unwrap());
        // By now every sibling has written other numbers to the same blocks.
        assert_eq!(sandbox.sh("workload check").await, "agree");
        let files = sandbox.sh("echo 3 > /proc/sys/vm/drop_caches; ls /from-*").await;
        assert_eq!(files, format!("/from-{}", sandbox.id()));
    }
}

#[tokio::test]
async fn twenty_generations_keep_every_byte_also_when_captures_fail() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let _writer = started(&sandbox, "workload run").await;
    let mut sums = String::new();
    let mut add = async |name: String| {
        // One file is in memory alone, one is on the disk, and one may be on its way there.
        let files = format!("/dev/shm/{name} /synced-{name} /cached-{name}");
        let write = format!("for f in {files}; do head -c 70000 /dev/urandom > $f; done");
        sums += &sandbox.sh(&format!("{write}; sync /synced-{name}; md5sum {files}")).await;
        sums.push('\n');
    };

    for generation in 0..20 {
        add(format!("{generation}")).await;
        if generation == 6 {
            let away = server.blob_dir().with_extension("away");
            fs::rename(server.blob_dir(), &away).unwrap();
            let error = sandbox.pause().await.unwrap_err();
            fs::rename(away, server.blob_dir()).unwrap();
            assert!(error.message().contains("cannot store"), "{error:?}");
            add("after-the-store-failed".into()).await;
        }
        if generation == 13 {
            // This fails last of all, when the pages are saved and the disk is sealed.
            let url = format!("sqlite://{}/private/catalog.db", server.dir().display());
            let mut other = sqlx::SqliteConnection::connect(&url).await.unwrap();
            let lock = other.begin_with("BEGIN IMMEDIATE").await.unwrap();
            let error = sandbox.pause().await.unwrap_err();
            lock.rollback().await.unwrap();
            assert!(error.message().contains("cannot record the snapshot"), "{error:?}");
            add("after-the-catalog-failed".into()).await;
        }
        sandbox.pause().await.unwrap();
        server.connect(sandbox.id(), Some(3600)).await.unwrap();
        assert_eq!(sandbox.sh("workload check").await, "agree", "in generation {generation}");
    }

    sandbox.sh("workload hold").await;
    sandbox.write_file("/dev/shm/sums", &sums).await.unwrap();
    let check = "md5sum -c /dev/shm/sums | grep -c OK";
    assert_eq!(number(&sandbox, check).await, 66);
    assert_eq!(
        number(&sandbox, &format!("sync; echo 3 > /proc/sys/vm/drop_caches; {check}")).await,
        66
    );
}

#[tokio::test]
async fn clones_have_their_own_identity_and_random_numbers() {
    let server = Server::start().await;
    let mut clones = forks(&server.sandbox().await, 2).await;
    clones.extend([server.sandbox().await, server.sandbox().await]);

    let mut drawn = BTreeSet::new();
    for clone in &clones {
        drawn.insert(clone.sh("head -c 16 /dev/urandom | md5sum").await);
        assert_eq!(clone.sh("echo $E2B_SANDBOX_ID").await, clone.id());
    }
    assert_eq!(drawn.len(), clones.len());
}

#[tokio::test]
async fn after_a_resume_the_time_is_right_and_uptime_has_not_gone_back() {
    let host_time =
        || usize::try_from(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()).unwrap();
    let uptime = "cut -d' ' -f1 /proc/uptime | tr -d .";
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let up = number(&sandbox, &format!("date -s 2001-01-01 > /dev/null; {uptime}")).await;

    sandbox.pause().await.unwrap();
    let earliest = host_time();
    sandbox.resume().await.unwrap();

    let guest_time = number(&sandbox, "date +%s").await;
    assert!((earliest..=host_time()).contains(&guest_time), "{guest_time} is not about {earliest}");
    assert!(number(&sandbox, uptime).await >= up);
}

#[tokio::test]
async fn a_second_snapshot_of_an_idle_sandbox_stores_only_what_is_new() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let sum = sandbox.sh("head -c 20000000 /dev/urandom > /dev/shm/big; md5sum /dev/shm/big").await;
    sandbox.snapshot(None).await.unwrap();

    let before = server.blobs();
    let second = sandbox.snapshot(None).await.unwrap();

    let stored: u64 = server
        .blobs()
        .iter()
        .filter(|(name, _)| !before.contains_key(*name))
        .map(|(_, size)| size)
        .sum();
    assert!(stored < 3 << 20, "it stored {stored} bytes");
    let restored = server.create(&second, json!({})).await.unwrap();
    assert_eq!(restored.sh("md5sum /dev/shm/big").await, sum);
}

#[tokio::test]
async fn a_resume_over_the_templates_memory_stores_nothing_twice_and_keeps_zeros() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let check = "md5sum /dev/shm/big";
    sandbox.sh("head -c 8000000 /dev/urandom > /dev/shm/big").await;
    sandbox
        .sh("dd if=/dev/zero of=/dev/shm/big bs=4096 seek=100 count=200 conv=notrunc 2>&1")
        .await;
    let sums = sandbox.sh(check).await;
    sandbox.pause().await.unwrap();

    for _ in 0..2 {
        sandbox.resume().await.unwrap();
        assert_eq!(sandbox.sh(check).await, sums);
        let before = server.blobs();
        sandbox.pause().await.unwrap();
        let new = server.blobs().into_iter().filter(|(name, _)| !before.contains_key(name));
        let stored: u64 = new.map(|(_, size)| size).sum();
        assert!(stored < 5 << 20, "it stored {stored} bytes");
    }
}

/// The inode numbers of the disk daemon's files that the sandbox's VMM maps.
async fn mapped_files(server: &Server, sandbox: &Sandbox) -> BTreeSet<u64> {
    let maps = format!("/proc/{}/map_files", crate::vmm(server, sandbox).await.pid);
    let files = fs::read_dir(maps).unwrap().flatten().filter_map(|it| fs::metadata(it.path()).ok());
    let size = sandbox.info().await.json().unwrap()["memoryMB"].as_u64().unwrap() << 20;
    files.filter(|file| file.len() == size).map(|file| file.ino()).collect()
}

#[tokio::test]
async fn resumes_and_forks_share_the_templates_memory_also_when_it_spans_the_device_gap() {
    aenv_harness::needs_vm("a restore copies all memory");
    let server = Server::start().await;
    // Firecracker maps a guest of more than 3 GiB in two parts.
    server.pull_sized(&Image::tiny(), "large", 1, 3200).await.unwrap();
    let sandbox = server.create("large", json!({"timeout": 3600})).await.unwrap();
    let sum = sandbox.sh("head -c 300000 /dev/urandom > /dev/shm/own; md5sum /dev/shm/own").await;
    let templates = mapped_files(&server, &sandbox).await;
    assert_eq!(templates.len(), 1);

    let child = forks(&sandbox, 1).await.remove(0);
    sandbox.pause().await.unwrap();
    sandbox.resume().await.unwrap();

    for restored in [&sandbox, &child] {
        assert_eq!(restored.sh("md5sum /dev/shm/own").await, sum);
        assert_eq!(mapped_files(&server, restored).await, templates);
    }
    let new = server.create("large", json!({})).await.unwrap();
    assert_eq!(new.sh("ls /dev/shm").await, "");
}

#[tokio::test]
async fn a_stream_names_the_pause_that_ends_it_and_a_new_reader_goes_on() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let mut ticker = started(&sandbox, "while echo tick; do sleep 0.2; done").await;
    let pid = ticker.pid();
    sandbox.snapshot(None).await.unwrap();
    for _ in 0..3 {
        assert!(
            matches!(ticker.next().await.unwrap(), Event::Stdout(_)),
            "a snapshot cuts no stream"
        );
    }

    sandbox.pause().await.unwrap();
    let error = ticker.wait().await.unwrap_err();
    assert!(error.message().contains("was paused"), "{error:?}");

    sandbox.resume().await.unwrap();
    assert!(matches!(sandbox.attach(pid).await.unwrap().next().await.unwrap(), Event::Stdout(_)));
}

#[tokio::test]
async fn a_dead_vmm_ends_its_streams_at_once_as_a_fault_of_the_platform() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    let sleeper = started(&sandbox, "echo; sleep 1000").await;

    let vmm = rustix::process::Pid::from_raw(crate::vmm(&server, &sandbox).await.pid.cast_signed());
    rustix::process::kill_process(vmm.unwrap(), rustix::process::Signal::KILL).unwrap();
    let killed = Instant::now();

    let error = sleeper.wait().await.unwrap_err();
    assert!(killed.elapsed() < Duration::from_secs(2), "it took {:?}", killed.elapsed());
    assert!(error.message().contains("fault of the platform: its VMM died"), "{error:?}");
    assert_eq!(sandbox.info().await.unwrap_err().status(), Some(StatusCode::NOT_FOUND));
}

#[tokio::test]
async fn a_guest_that_crashes_is_not_a_fault_of_the_platform() {
    aenv_harness::needs_vm("a guest cannot crash its kernel");
    let server = Server::start().await;
    let error = server.sandbox().await.run("echo c > /proc/sysrq-trigger").await.unwrap_err();
    assert!(error.message().contains("guest crashed"), "{error:?}");
}

#[tokio::test]
async fn a_stop_pauses_what_runs_and_the_next_start_resumes_it() {
    let mut server = Server::start().await;
    let (running, paused) = (server.sandbox().await, server.sandbox().await);
    running.sh("echo running > /dev/shm/state").await;
    paused.sh("echo paused > /dev/shm/state").await;
    paused.snapshot(Some("saved")).await.unwrap();
    paused.pause().await.unwrap();
    let vmms = server.vmms();

    server.stop();
    assert!(vmms.iter().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap()));
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    assert!(!mounts.contains(server.dir().to_str().unwrap()), "{mounts}");
    assert!(!fs::read_to_string("/proc/thread-self/net/dev").unwrap().contains("aenv"));
    server.restart().await;

    let running = server.sandbox_named(running.id()).await;
    assert_eq!(running.sh("cat /dev/shm/state").await, "running");
    assert_eq!(
        server.sandbox_named(paused.id()).await.info().await.json().unwrap()["state"],
        "paused"
    );
    let paused = server.connect(paused.id(), None).await.unwrap();
    assert_eq!(paused.sh("cat /dev/shm/state").await, "paused");
    let saved = server.create("saved", json!({})).await.unwrap();
    assert_eq!(saved.sh("cat /dev/shm/state").await, "paused");
}

#[tokio::test]
async fn a_resume_that_fails_leaves_the_sandbox_paused() {
    let server = Server::start().await;
    let (sandbox, before) = (server.sandbox().await, server.blobs());
    sandbox.sh("echo kept > /dev/shm/state").await;
    sandbox.pause().await.unwrap();

    for name in server.blobs().keys().filter(|name| !before.contains_key(*name)) {
        let (blob, away) = (server.blob_dir().join(name), server.dir().join("away"));
        fs::rename(&blob, &away).unwrap();
        let error = sandbox.resume().await.unwrap_err();
        fs::rename(away, blob).unwrap();
        assert!(error.message().contains(name), "{error:?}");
        assert_eq!(sandbox.info().await.json().unwrap()["state"], "paused");
    }

    sandbox.resume().await.unwrap();
    assert_eq!(sandbox.sh("cat /dev/shm/state").await, "kept");
}

#[tokio::test]
async fn a_pause_of_the_disk_alone_keeps_unsynced_files_and_boots_again() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    sandbox.sh("echo kept > /file; echo lost > /dev/shm/file").await;

    sandbox.request(Method::POST, "/pause", Some(&json!({"memory": false}))).await.unwrap();
    sandbox.resume().await.unwrap();

    assert_eq!(sandbox.sh("cat /file; ls /dev/shm").await, "kept");
}

#[tokio::test]
async fn a_snapshot_of_a_paused_sandboxs_disk_alone_keeps_unsynced_files() {
    let server = Server::start().await;
    let drives = json!([{"template": "tiny", "path": "/drive", "writable": true}]);
    let sandbox = server.sandbox_with(json!({"drives": drives})).await;
    sandbox.sh("echo kept > /file; echo too > /drive/file; echo lost > /dev/shm/file").await;
    sandbox.pause().await.unwrap();

    let disk_alone = json!({"memory": false});
    let snapshot = sandbox.request(Method::POST, "/snapshots", Some(&disk_alone)).await.unwrap();
    sandbox.kill().await.unwrap();

    let started = server.create(snapshot["snapshotID"].as_str().unwrap(), json!({})).await.unwrap();
    assert_eq!(started.sh("cat /file /drive/file; ls /dev/shm").await, "kept\ntoo");
}

#[tokio::test]
async fn a_boot_of_a_sandbox_that_was_paused_with_its_memory_keeps_unsynced_files() {
    let server = Server::start().await;
    let sandbox = server.sandbox().await;
    sandbox.sh("echo kept > /file; echo lost > /dev/shm/file").await;
    sandbox.pause().await.unwrap();

    let larger = json!({"memory": false, "timeout": 3600, "memoryMB": 384});
    sandbox.request(Method::POST, "/connect", Some(&larger)).await.unwrap();
    server.collect().await.unwrap();

    assert_eq!(sandbox.sh("cat /file; ls /dev/shm").await, "kept");
    assert_eq!(sandbox.info().await.json().unwrap()["memoryMB"], 384);
}

#[tokio::test]
async fn after_the_last_delete_nothing_is_left() {
    let server = Server::start().await;
    let before = server.blobs();
    let parent = server.sandbox().await;
    parent.sh("echo one > /one; sync").await;
    let snapshot = parent.snapshot(None).await.unwrap();
    let children = forks(&parent, 2).await;
    children[0].pause().await.unwrap();
    server.delete_template(&snapshot).await.unwrap();
    parent.kill().await.unwrap();
    assert_eq!(
        children[1].sh("echo 3 > /proc/sys/vm/drop_caches; cat /one; echo two > /two; sync").await,
        "one"
    );

    for child in &children {
        child.kill().await.unwrap();
    }

    let count = |dir: &str| fs::read_dir(server.dir().join(dir)).unwrap().count();
    eventually("the blobs are those of the start", async || server.blobs() == before).await;
    eventually("no top is left, and no jail but the pools'", async || {
        let pooled: usize =
            server.node_status().await.unwrap().pools.iter().map(|pool| pool.ready).sum();
        count("private/run/jails") == pooled && count("private/store/staging") == 0
    })
    .await;
    server.delete_template("tiny").await.unwrap();
    eventually("only the kernel's modules are left", async || server.blobs().len() == 1).await;
}

#[tokio::test]
#[ignore = "turns on swap for the whole machine: scripts/test --lab"]
async fn a_guest_that_the_host_has_swapped_out_is_captured_whole() {
    let server = Server::start().await;
    let _swap = Swap::on();
    let sandbox = server.sandbox().await;
    let sum = sandbox.sh("head -c 8000000 /dev/urandom > /dev/shm/big; md5sum /dev/shm/big").await;

    let swapped = Swap::push_out(crate::vmm(&server, &sandbox).await.pid);
    assert!(swapped > 7_000_000, "only {swapped} bytes were swapped out");
    sandbox.pause().await.unwrap();
    sandbox.resume().await.unwrap();

    assert_eq!(sandbox.sh("md5sum /dev/shm/big").await, sum);
}
