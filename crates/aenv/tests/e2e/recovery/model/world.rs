//! What the model runs on, one server or a cluster, and the faults that strike it.

use std::fs;
use std::time::Duration;

use aenv_client::Client;
use aenv_harness::cluster::Cluster;
use aenv_harness::storage::{SharedStore, SmallDisk};
use aenv_harness::{Loss, LossyProxy, Seed, Server, eventually, kill, runs};
use aenv_types::server::GuestStatus;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::cluster::database::behind_a_lossy_proxy;

const OUTAGE: Duration = Duration::from_millis(700);
const STORE_FLAGS: [&str; 2] = ["--store-timeout=10s", "--cache-size=384M"];
/// How many the server keeps ready.
const SPARE_LINKS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KillServer,
    KillDaemon,
    KillVmm,
    KillServerAndDaemon,
    KillServerAndVmm,
    Upgrade,
    FillDisk,
    CutStore,
    /// For a while no commit is made, and to a node that looks as if its reply were lost.
    LoseCommits,
}

/// A guest, and the number of its node.
pub type Victim = (usize, GuestStatus);

pub enum World {
    Single {
        server: Box<Server>,
        store: SharedStore,
        disk: SmallDisk,
    },
    /// Its nodes lose the reply to every commit that they make.
    Cluster {
        cluster: Box<Cluster>,
        proxy: LossyProxy,
    },
}

impl World {
    pub async fn single(flags: &[&str]) -> Self {
        let (disk, store) = (SmallDisk::new(1024), SharedStore::directory());
        let flags = [&["--store", store.location()], &STORE_FLAGS[..], flags].concat();
        let server = Server::in_dir(&disk.path().join("data"), Seed::Tiny, &flags).await.into();
        Self::Single { server, store, disk }
    }

    pub async fn cluster() -> Self {
        let flags = [&["--lease=60s", "--pool-memory=0"], &STORE_FLAGS[..]].concat();
        let (cluster, proxy) = behind_a_lossy_proxy(2, &flags).await;
        proxy.lose(Loss::Replies);
        Self::Cluster { cluster: cluster.into(), proxy }
    }

    pub fn client(&self) -> Client {
        match self {
            Self::Single { server, .. } => Client::clone(server),
            Self::Cluster { cluster, .. } => Client::clone(cluster),
        }
    }

    /// The faults that it has besides kills.
    pub fn other_faults(&self) -> [Fault; 3] {
        let own = if let Self::Single { .. } = self { Fault::FillDisk } else { Fault::LoseCommits };
        [own, Fault::CutStore, Fault::Upgrade]
    }

    fn store(&self) -> &SharedStore {
        match self {
            Self::Single { store, .. } => store,
            Self::Cluster { cluster, .. } => &cluster.store,
        }
    }

    pub async fn guests(&self) -> Vec<Victim> {
        let nodes = match self {
            Self::Single { .. } => vec![self.client()],
            Self::Cluster { cluster, .. } => {
                (0..cluster.nodes.len()).map(|n| cluster.on(n)).collect()
            }
        };
        let mut guests = Vec::new();
        for (number, node) in nodes.iter().enumerate() {
            guests.extend(
                node.node_status().await.unwrap().guests.into_iter().map(|it| (number, it)),
            );
        }
        guests
    }

    /// Returns once the fault is over, and a server that it ended has been started again.
    pub async fn strike(&mut self, fault: Fault, delay: Duration, victim: Option<&Victim>) {
        let node = victim.map_or(0, |(node, _)| *node);
        let location = self.store().location().to_owned();
        match (fault, &*self) {
            (Fault::FillDisk, Self::Single { disk, .. }) => {
                disk.leave_free(0);
                sleep(OUTAGE).await;
                return disk.leave_free(u64::MAX);
            }
            (Fault::LoseCommits, Self::Cluster { proxy, .. }) => {
                sleep(delay).await;
                proxy.lose(Loss::Commits);
                sleep(OUTAGE).await;
                return proxy.lose(Loss::Replies);
            }
            (Fault::CutStore, _) => {
                fs::rename(&location, format!("{location}.away")).unwrap();
                sleep(OUTAGE).await;
                return fs::rename(format!("{location}.away"), location).unwrap();
            }
            _ => sleep(delay).await,
        }
        let ends_server = !matches!(fault, Fault::KillDaemon | Fault::KillVmm);
        let (daemon, vmms) = match self {
            Self::Single { server, .. } => {
                match fault {
                    Fault::Upgrade => server.leave(),
                    _ if ends_server => server.crash(),
                    _ => {}
                }
                (server.daemon(), server.vmms())
            }
            Self::Cluster { cluster, .. } => {
                let node = &mut cluster.nodes[node];
                if ends_server {
                    node.end(if fault == Fault::Upgrade { Signal::USR2 } else { Signal::KILL })
                        .await;
                }
                (node.daemon(), node.vmms())
            }
        };
        match fault {
            Fault::KillDaemon | Fault::KillServerAndDaemon => daemon.into_iter().for_each(kill),
            // A pause may have ended it meanwhile.
            Fault::KillVmm | Fault::KillServerAndVmm => {
                let vmm = victim.map(|(_, guest)| guest.pid);
                vmm.filter(|pid| vmms.contains(pid) && runs(*pid)).into_iter().for_each(kill);
            }
            _ => {}
        }
        match self {
            Self::Single { server, .. } if ends_server => server.restart().await,
            Self::Cluster { cluster, .. } if ends_server => cluster.start_node(node).await,
            _ => {}
        }
    }

    /// For a world in which only the template is left.
    pub async fn assert_empties(&mut self) {
        let client = self.client();
        match self {
            Self::Single { server, .. } => {
                assert_holds_only_its_pools(server).await;
                client.delete_template("tiny").await.unwrap();
                crate::recovery::assert_stops_clean(server);
                // A layer whose daemon died before it could name it is found at the next start.
                server.restart().await;
                server.collect_unknown().await.unwrap();
                assert_eq!(server.blobs().len(), 1, "only the kernel's modules are left here");
                assert_eq!(self.store().blobs(), [""; 0].map(std::path::PathBuf::from));
            }
            Self::Cluster { cluster, proxy } => {
                client.delete_template("tiny").await.unwrap();
                for node in 0..cluster.nodes.len() {
                    assert!(cluster.nodes[node].end(Signal::TERM).await.success());
                    assert_eq!(cluster.nodes[node].leftovers(), [""; 0]);
                    cluster.start_node(node).await;
                }
                client.collect_unknown().await.unwrap();
                assert_eq!(client.usage().await.unwrap().local.blobs, 0);
                assert_eq!(cluster.store.blobs().len(), 1, "only the kernel's modules are left");
                eprintln!("{} connections were broken at a commit", proxy.lost());
            }
        }
    }
}

/// For a server that has no sandbox, and has not been restarted since it last had one.
async fn assert_holds_only_its_pools(server: &Server) {
    let count = |dir: &str, kind: &str| {
        let entries = fs::read_dir(server.dir().join(dir)).unwrap().flatten();
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(kind)).count()
    };
    eventually("only the pools have VMMs, namespaces and files", async || {
        let pools = server.node_status().await.unwrap().pools;
        let pooled: usize = pools.iter().map(|pool| pool.ready).sum();
        count("private/run/jails", "") == pooled
            && crate::recovery::links() <= pooled + SPARE_LINKS
            && count("private/run/diskd/files", "drive") <= pooled
            && count("private/run/diskd/files", "recorder") <= pooled
            && count("private/store/staging", "") <= 2 * pooled
    })
    .await;
}
