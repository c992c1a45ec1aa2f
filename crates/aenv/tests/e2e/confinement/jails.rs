//! What the kernel says of a VMM. The lab runs these on Firecracker and with cgroup v2.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aenv_client::Method;
use aenv_harness::{Seed, Server, Shell, eventually, on_gvisor};
use serde_json::json;

use super::{cgroup, field, has_cgroup_v2, memory_limit_file, proc};
use crate::vmm;

const NAMESPACES: [&str; 5] = ["mnt", "pid", "ipc", "uts", "net"];
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
/// All that any runtime is given.
const OWN_FILES: [&str; 13] = [
    "init",
    "runsc",
    "api",
    "changes",
    "dev",
    "disk",
    "firecracker",
    "initramfs",
    "kernel",
    "memory",
    "modules",
    "run",
    "incoming",
];

fn entries(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn setting(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap().trim().to_owned()
}

fn assert_is_powerless(pid: u32) {
    for thread in entries(format!("/proc/{pid}/task")) {
        // A worker may have ended, and the kernel's own for KVM run none of the VMM's code.
        let Ok(status) = fs::read_to_string(thread.join("status")) else { continue };
        if field(&status, "Name").starts_with("kvm-") {
            continue;
        }
        let [users, groups] = ["Uid", "Gid"].map(|name| field(&status, name));
        assert!(users.split(' ').chain(groups.split(' ')).all(|id| id != "0"), "{status}");
        assert!(field(&status, "Groups").split(' ').all(|id| id != "0"), "{status}");
        for (name, value) in [("Seccomp", "2"), ("NoNewPrivs", "1"), ("CapPrm", "0000000000000000")]
        {
            assert_eq!(field(&status, name), value, "{status}");
        }
        assert_eq!(
            field(&status, "Cpus_allowed"),
            field(&proc(std::process::id(), "status"), "Cpus_allowed")
        );
    }
    assert_eq!(field(&proc(pid, "status"), "NSpid"), format!("{pid} 1"));
    assert_eq!(proc(pid, "environ"), "");
}

fn assert_sees_only_its_own(pid: u32) {
    let is_own = |path: &Path| OWN_FILES.contains(&path.file_prefix().unwrap().to_str().unwrap());
    for file in entries(format!("/proc/{pid}/root")) {
        assert!(is_own(&file) || file.ends_with("sys"), "{}", file.display());
    }
    // From outside its root too: `mountinfo` would leave out what lies beyond a mere chroot.
    let mut inside = std::process::Command::new("nsenter");
    let host = inside.arg(format!("--mount=/proc/{pid}/ns/mnt")).arg("/bin/true").output().unwrap();
    assert!(String::from_utf8_lossy(&host.stderr).contains("No such file"), "{host:?}");
    for mount in proc(pid, "mountinfo").lines() {
        let point = mount.split(' ').nth(4).unwrap();
        assert!(point == "/" || is_own(point.as_ref()), "{mount}");
    }
    for open in entries(format!("/proc/{pid}/fd")) {
        if !fs::metadata(&open).is_ok_and(|it| it.is_dir()) {
            continue;
        }
        // gVisor has directories open, from none of which `..` leads to the host's root.
        assert!(on_gvisor(), "{:?}", fs::read_link(open));
        let top = entries(open.join("../".repeat(32)));
        assert!(top.iter().all(|file| is_own(file)), "{top:?}");
    }
}

/// The regular files that it has open or mapped, and whether it could write to each.
fn files(pid: u32) -> Vec<((u64, u64), bool)> {
    let identity = |path: &Path| fs::metadata(path).ok().filter(|it| it.is_file());
    let open = entries(format!("/proc/{pid}/fd")).into_iter().filter_map(|link| {
        let (file, access) = (identity(&link)?, fs::symlink_metadata(&link).ok()?.mode());
        Some(((file.dev(), file.ino()), access & 0o200 != 0))
    });
    let maps = proc(pid, "maps");
    let mapped = maps.lines().filter_map(|line| {
        let (range, rest) = line.split_once(' ')?;
        let file = identity(format!("/proc/{pid}/map_files/{range}").as_ref())?;
        Some(((file.dev(), file.ino()), rest[..4].ends_with('s')))
    });
    open.chain(mapped).collect()
}

fn assert_is_limited(pid: u32) {
    let (cpu, pids) = (cgroup(pid, "cpu"), cgroup(pid, "pids"));
    assert_eq!(setting(memory_limit_file(pid)), ((2 * 256 + 16 + 640) << 20).to_string());
    assert_eq!(setting(pids.join("pids.max")), if on_gvisor() { "8192" } else { "129" });
    let (members, namespace) = (setting(pids.join("cgroup.procs")), |pid: &str| {
        fs::read_link(format!("/proc/{pid}/ns/pid")).ok()
    });
    let all = entries("/proc").into_iter().filter_map(|it| it.file_name()?.to_str()?.parse().ok());
    let inside = all.filter(|it: &u32| namespace(&it.to_string()) == namespace(&pid.to_string()));
    assert_eq!(BTreeSet::from_iter(inside), members.lines().flat_map(str::parse).collect());
    let shares = match has_cgroup_v2() {
        true => [("cpu.weight", "100"), ("cpu.max", "150000 100000")],
        false => [("cpu.shares", "1024"), ("cpu.cfs_quota_us", "150000")],
    };
    for (name, value) in shares {
        assert_eq!(setting(cpu.join(name)), value);
    }
}

#[tokio::test]
async fn each_vmm_has_its_own_user_namespaces_root_and_limits_and_can_write_nothing_shared() {
    let mut server = Server::with(Seed::Tiny, &["--cpu-limit=150"]).await;
    let sandboxes = [server.sandbox().await, server.sandbox().await, server.sandbox().await];
    // This one's VMM boots, where the others' restore.
    sandboxes[2].request(Method::POST, "/pause", Some(&json!({"memory": false}))).await.unwrap();
    sandboxes[2].resume().await.unwrap();
    let mut pids = Vec::new();
    for sandbox in &sandboxes {
        assert_eq!(sandbox.sh("nproc; grep -c ^processor /proc/cpuinfo").await, "1\n1");
        pids.push(vmm(&server, sandbox).await.pid);
    }

    for &pid in &pids {
        assert_is_powerless(pid);
        assert_sees_only_its_own(pid);
        assert_is_limited(pid);
    }
    let everyone = || pids.iter().copied().chain([server.pid()]);
    for name in NAMESPACES {
        let namespace = |pid| fs::read_link(format!("/proc/{pid}/ns/{name}")).unwrap();
        assert_eq!(everyone().map(namespace).collect::<BTreeSet<_>>().len(), 4, "{name}");
    }
    for name in ["Uid", "NSsid"] {
        let values = everyone().map(|pid| field(&proc(pid, "status"), name));
        assert_eq!(values.collect::<BTreeSet<_>>().len(), 4, "{name}");
    }
    let exports = fs::metadata(server.dir().join("private/run/diskd/files")).unwrap().dev();
    let (mut shared, siblings) = (files(pids[0]), files(pids[1]));
    shared.retain(|(file, _)| file.0 == exports && siblings.iter().any(|(other, _)| other == file));
    let distinct: BTreeSet<_> = shared.iter().map(|(file, _)| file).collect();
    assert_eq!(
        distinct.len(),
        if on_gvisor() { 0 } else { 2 },
        "VMs share their memory and their modules"
    );
    assert!(shared.iter().all(|(_, writable)| !writable));

    let groups = CONTROLLERS.map(|controller| cgroup(pids[0], controller));
    if !has_cgroup_v2() {
        let own = CONTROLLERS.map(|controller| cgroup(server.pid(), controller));
        assert!(groups.iter().zip(own).all(|(group, own)| group.starts_with(own)));
    }
    sandboxes[0].kill().await.unwrap();
    eventually("its groups have gone", async || groups.iter().all(|it| !it.exists())).await;
    server.stop();
    assert!(groups.iter().all(|group| !group.parent().unwrap().exists()));
}

/// It moves its own process, so only the lab runs it.
#[tokio::test]
#[ignore = "needs cgroup v2 and a machine of its own: scripts/test --lab"]
async fn with_cgroup_v2_vmms_stay_in_their_servers_container_unless_another_place_is_named() {
    let (top, container) = (Path::new("/sys/fs/cgroup"), Path::new("/sys/fs/cgroup/container"));
    fs::write(top.join("cgroup.subtree_control"), "+cpu +memory +pids").unwrap();
    fs::create_dir_all(container).unwrap();
    fs::write(container.join("cgroup.procs"), "0").unwrap();
    // As the kubelet leaves a pod's container.
    fs::write(container.join("memory.oom.group"), "1").unwrap();
    fs::write("/proc/self/oom_score_adj", "997").unwrap();
    let parent = async |server: &Server| {
        let group = cgroup(vmm(server, &server.sandbox().await).await.pid, "memory");
        group.ancestors().nth(2).unwrap().to_owned()
    };

    let mut server = Server::with(Seed::Tiny, &["--pool-memory=0"]).await;
    assert_eq!(parent(&server).await, container);
    assert_eq!(cgroup(server.pid(), "memory"), container.join("aenv-rest"));
    assert_eq!(fs::read_to_string(container.join("memory.oom.group")).unwrap(), "0\n");
    let score = |pid| fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap();
    assert_eq!([server.pid(), server.vmms().pop_first().unwrap()].map(score), ["0\n", "500\n"]);
    server.stop();
    server.restart_with(&["--pool-memory=0", "--cgroup-parent=/else/where"]).await;
    assert_eq!(parent(&server).await, top.join("else/where"));
    fs::write(top.join("cgroup.procs"), "0").unwrap();
}
