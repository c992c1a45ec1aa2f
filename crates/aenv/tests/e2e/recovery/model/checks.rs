//! Comparing the server with what the test believes.

use aenv_client::{Client, SandboxFilter, StatusCode};
use aenv_harness::eventually;

use super::state::{Believed, parse, read_script};
use super::{Model, in_time};
use crate::recovery::end_of;
use crate::replies::AsRows;

impl Believed {
    /// Keeps the states that agree with the sandbox, of which there must be one. False if it has
    /// ended, for which there must be a reason.
    pub async fn check(&mut self, server: &Client) -> bool {
        let (id, mut seen) = (self.sandbox.id().to_owned(), None);
        let look = async || {
            let before = serde_json::json!(in_time(self.sandbox.info()).await?);
            let mut files = None;
            if before["state"] == "running" {
                let output = in_time(self.sandbox.run(&read_script(self.loose_write))).await?;
                files = Some(parse(&String::from_utf8_lossy(&output.stdout)));
            }
            let after = serde_json::json!(in_time(self.sandbox.info()).await?);
            let is_steady = ["state", "rollbacks"].iter().all(|key| before[key] == after[key]);
            Ok::<_, aenv_client::Error>(
                is_steady.then(|| (files, after["rollbacks"].as_u64().unwrap())),
            )
        };
        let is_gone = async || {
            self.sandbox.info().await.is_err_and(|it| it.status() == Some(StatusCode::NOT_FOUND))
        };
        eventually(&format!("{id} answers or has ended"), async || {
            seen = look().await.inspect_err(|error| eprintln!("  {id}: {error}")).ok().flatten();
            seen.is_some() || is_gone().await
        })
        .await;

        let Some((files, rollbacks)) = seen else {
            let ended = end_of(server, &self.sandbox).await.expect("every end has a cause");
            assert!(self.may_end.contains(ended["cause"].as_str().unwrap()), "{ended}\n{self:?}");
            return false;
        };
        let agrees = |state: &&super::state::State| {
            state.paused == files.is_none()
                && state.rolled_back == (rollbacks > self.rollbacks)
                && files.is_none_or(|files| files == state.files)
        };
        let agreeing: Vec<_> = self.states.iter().filter(agrees).copied().collect();
        assert!(!agreeing.is_empty(), "it has {files:?} after {rollbacks} rollbacks\n{self:?}");
        self.states = agreeing.into_iter().collect();
        self.apply(true, |state| super::state::State { rolled_back: false, ..state });
        (self.rollbacks, self.loose_write) = (rollbacks, None);
        self.may_end.clear();
        true
    }
}

impl Model {
    /// Checks every sandbox, and deletes what calls that got no answer have made.
    pub async fn check_all(&mut self, server: &Client, strays_allowed: bool) {
        for mut believed in std::mem::take(&mut self.sandboxes) {
            let rollbacks = believed.rollbacks;
            if believed.check(server).await {
                self.rollbacks += believed.rollbacks - rollbacks;
                self.sandboxes.push(believed);
            } else {
                self.ended += 1;
            }
        }
        for listed in server.sandboxes(&SandboxFilter::default()).await.rows().unwrap() {
            let id = listed["sandboxID"].as_str().unwrap();
            if !self.sandboxes.iter().any(|believed| believed.sandbox.id() == id) {
                assert!(strays_allowed, "{listed} should not exist");
                server.sandbox(id).await.unwrap().kill().await.unwrap();
            }
        }
        let listed = server.snapshots(None).await.rows().unwrap();
        let listed: Vec<_> = listed.iter().map(|it| it["snapshotID"].as_str().unwrap()).collect();
        assert!(self.snapshots.iter().all(|(id, _)| listed.contains(&id.as_str())), "{listed:?}");
        for stray in listed.into_iter().filter(|it| !self.snapshots.iter().any(|(id, _)| id == it))
        {
            assert!(strays_allowed, "snapshot {stray} should not exist");
            server.delete_template(stray).await.unwrap();
        }
    }
}
