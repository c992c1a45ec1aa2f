//! A queue in which teams take turns.

use std::sync::atomic::{AtomicUsize, Ordering};

use aenv_cluster::KeyedLock;
use aenv_types::Team;
use tokio::sync::Mutex;

/// Both locks serve in order of arrival. So each team has one member waiting for the front, and
/// its next one goes behind those of all other teams.
#[derive(Debug, Default)]
pub(crate) struct FairQueue {
    teams: KeyedLock,
    front: Mutex<()>,
    length: AtomicUsize,
}

struct Member<'a>(&'a AtomicUsize);

impl Drop for Member<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl FairQueue {
    /// Awaits `wanted` once it is this caller's turn. The node's own work is a team of its own.
    pub async fn wait_for<T>(&self, team: Option<&Team>, wanted: impl Future<Output = T>) -> T {
        self.length.fetch_add(1, Ordering::Relaxed);
        let _member = Member(&self.length);
        let _first_of_team = self.teams.lock(team.map_or("", Team::as_str)).await;
        let _front = self.front.lock().await;
        wanted.await
    }

    pub fn length(&self) -> usize {
        self.length.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::sync::Semaphore;

    use super::*;

    #[tokio::test]
    async fn a_team_that_comes_late_waits_behind_one_member_of_each_other_team() {
        let (line, room) = (FairQueue::default(), Semaphore::new(0));
        let served = std::sync::Mutex::new(String::new());
        let members = "aaaaabbc".chars().map(async |name| {
            let team = name.to_string().parse().unwrap();
            line.wait_for(Some(&team), room.acquire()).await.unwrap().forget();
            served.lock().unwrap().push(name);
        });
        let open = async {
            assert_eq!(line.length(), 8);
            room.add_permits(8);
        };
        tokio::join!(biased; join_all(members), open);
        assert_eq!(*served.lock().unwrap(), "abcabaaa");
        assert_eq!(line.length(), 0);
    }
}
