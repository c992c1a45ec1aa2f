//! Where in the host's hierarchy a server's control groups go.
//!
//! | Host | Parent | Why |
//! |---|---|---|
//! | v1 | the server's own | nothing leaves the limits that the server was given |
//! | v2 under systemd | the top | systemd cannot restart a unit whose group has children with limits |
//! | v2 otherwise | the server's own | in a container, they must count towards it and end with it |

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use super::Group;

/// A v2 group has either processes or children with limits, so its processes are moved here.
const LEAF: &str = "aenv-rest";

/// The top of the hierarchy as far as it is mounted, and the group of this process.
#[derive(Debug, PartialEq, Eq)]
struct Hierarchy {
    top: Group,
    own: Group,
}

/// The group under which to make ours, ready for children with limits.
pub(super) fn parent(wanted: Option<&Path>) -> io::Result<Group> {
    let (mounts, groups) =
        (fs::read_to_string("/proc/self/mountinfo")?, fs::read_to_string("/proc/self/cgroup")?);
    let Hierarchy { top, own } = find(&mounts, &groups)
        .ok_or_else(|| io::Error::other("the cpu, memory and pids controllers are not mounted"))?;
    match (wanted, own) {
        (Some(path), _) => descend(top, path),
        (None, own @ Group::V1 { .. }) => Ok(own),
        (None, Group::V2(_)) if Path::new("/run/systemd/system").exists() => {
            descend(top, Path::new("/"))
        }
        (None, Group::V2(mut own)) => {
            if own.ends_with(LEAF) {
                own.pop();
            }
            // The kubelet sets this, so that one kill for want of memory ends the whole container.
            // The root group has no such file.
            let _ = fs::write(own.join("memory.oom.group"), "0");
            vacate(own)
        }
    }
}

fn descend(mut group: Group, path: &Path) -> io::Result<Group> {
    // Above the last it may be refused where it has been done. If it has not, the last fails too.
    for part in path.components().filter(|part| matches!(part, Component::Normal(_))) {
        let _ = group.delegate();
        group = group.child(part);
        group.create()?;
    }
    group.delegate().map(|()| group)
}

fn vacate(dir: PathBuf) -> io::Result<Group> {
    let (members, group) = (dir.join("cgroup.procs"), Group::V2(dir));
    // They may fork while they are being moved.
    for _ in 0..8 {
        match group.delegate() {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
            done => return done.map(|()| group),
        }
        let leaf = group.child(LEAF);
        leaf.create()?;
        for pid in fs::read_to_string(&members)?.lines().flat_map(str::parse) {
            // It may have ended.
            let _ = leaf.add(pid);
        }
    }
    group.delegate().map(|()| group)
}

fn find(mounts: &str, groups: &str) -> Option<Hierarchy> {
    // v2 is the hierarchy that names no controller.
    let locate = |kind: &str, controller: &str| {
        let has = |list: &str| list.split(',').any(|it| it == controller);
        let own = groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            has(controllers).then_some(Path::new(path))
        })?;
        mounts.lines().rev().find_map(|line| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let (mut mount, mut filesystem) = (mount.split(' ').skip(3), filesystem.split(' '));
            let (root, point) = (mount.next()?, PathBuf::from(mount.next()?));
            let fits =
                filesystem.next()? == kind && (controller.is_empty() || has(filesystem.nth(1)?));
            let own = point.join(own.strip_prefix(root).ok().filter(|_| fits)?);
            Some((point, own))
        })
    };
    if let [Some(cpu), Some(memory), Some(pids)] =
        ["cpu", "memory", "pids"].map(|controller| locate("cgroup", controller))
    {
        return Some(Hierarchy {
            top: Group::V1 { cpu: cpu.0, memory: memory.0, pids: pids.0 },
            own: Group::V1 { cpu: cpu.1, memory: memory.1, pids: pids.1 },
        });
    }
    let (top, own) = locate("cgroup2", "")?;
    Some(Hierarchy { top: Group::V2(top), own: Group::V2(own) })
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIFIED: &str = "30 24 0:26 / /cg/unified rw shared:4 - cgroup2 cgroup2 rw\n";

    #[test]
    fn v1_is_found_beside_an_empty_v2_and_through_a_containers_own_mounts() {
        let mounts = format!(
            "{UNIFIED}\
             31 24 0:27 /box /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
             32 24 0:28 /box /cg/memory rw - cgroup cgroup rw,memory\n\
             33 24 0:29 / /cg/pids rw - cgroup cgroup rw,pids\n\
             34 24 0:30 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
        );
        let groups = "4:cpuset:/\n3:pids:/box\n2:memory:/box/in\n1:cpu,cpuacct:/box\n0::/\n";
        let own = Group::V1 {
            cpu: "/cg/cpu,cpuacct".into(),
            memory: "/cg/memory/in".into(),
            pids: "/cg/pids/box".into(),
        };
        assert_eq!(find(&mounts, groups).unwrap().own, own);
    }

    #[test]
    fn v2_is_found_alone_and_nothing_is_found_unmounted() {
        let found = find(UNIFIED, "0::/a.slice/b:c\n").unwrap();
        assert_eq!(found.own, Group::V2("/cg/unified/a.slice/b:c".into()));
        assert_eq!(find("", "0::/\n"), None);
    }
}
