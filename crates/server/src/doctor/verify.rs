//! `aenv doctor --verify`: real sandboxes on the running server.

use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use aenv_cli::data_dir::DataDir;
use aenv_cli::local::LocalServer;
use aenv_cli::{Global, connect, explain, failure};
use aenv_client::{Client, Sandbox};
use aenv_setup::{Check, Outcome};
use aenv_types::network::GATEWAY_ADDRESS;
use aenv_types::storage::Level;
use aenv_types::{causes, random_hex};
use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

const STEP_LIMIT: Duration = Duration::from_secs(180);
const MOST_ADDRESSES: usize = 16;
/// Leaves a process running, and 8 MiB of noise on the disk and in memory.
const PREPARE: &str = "for dir in /tmp /dev/shm; do head -c 8388608 /dev/urandom > $dir/noise; done
    sleep 3600 </dev/null >/dev/null 2>&1 & echo $! > /tmp/pid";
const DESCRIBE: &str = "kill -0 $(cat /tmp/pid) && sha256sum /tmp/noise /dev/shm/noise";
const CONNECT: &str = r#"connect() {
    if command -v bash >/dev/null; then timeout 3 bash -c ": <>/dev/tcp/$1/$2"; else timeout 3 nc $1 $2 </dev/null; fi
}"#;

/// A sandbox, and what each copy of it must say of its state.
struct Subject {
    client: Client,
    sandbox: Sandbox,
    state: String,
}

pub(super) async fn run(template: &str, data_dir: &DataDir, global: &Global) -> Vec<Check> {
    let mut started = None;
    let start = async {
        let client = connect(global)?;
        let info = client.info().await?;
        let sandbox = client.create(template, json!({"timeout": 900})).await?;
        let subject = started.insert(Subject { client, sandbox, state: String::new() });
        subject.state = shell(&subject.sandbox, &format!("{PREPARE}; {DESCRIBE}")).await?;
        Ok(format!("aenv {} ran `{template}`; its runtime is {}", info.version, info.platform))
    };
    let mut checks = vec![step("start", start).await];
    let Some(subject) = started else { return checks };
    if !subject.state.is_empty() {
        checks.push(step("fork", subject.fork()).await);
        checks.push(step("pause and resume", subject.pause()).await);
        checks.push(match LocalServer::on(data_dir.clone()) {
            Some(server) if server.url == subject.client.url() => {
                step("isolation", subject.confine()).await
            }
            _ => {
                let problem = "skipped, as the sandbox may be on another machine".into();
                let mend = "run this beside a single server, with its --data-dir".into();
                Check { name: "isolation", outcome: Outcome::Warning { problem, mend } }
            }
        });
        checks.push(step("store", subject.store()).await);
    }
    // It ends at its timeout in any case.
    let _ = subject.sandbox.kill().await;
    checks
}

async fn step(name: &'static str, work: impl Future<Output = Result<String>>) -> Check {
    let began = Instant::now();
    let done = tokio::time::timeout(STEP_LIMIT, work).await.context("it did not end in time");
    let outcome = match done.and_then(|done| done).map_err(explain) {
        Ok(detail) => Outcome::Ok(format!("{detail} ({} ms)", began.elapsed().as_millis())),
        Err(error) => {
            let mend = failure::hint(&error).unwrap_or("the server's log says more").to_owned();
            Outcome::Failure { problem: causes(error.as_ref()), mend }
        }
    };
    Check { name, outcome }
}

async fn shell(sandbox: &Sandbox, script: &str) -> Result<String> {
    let output = sandbox.run(script).await?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.code == 0,
        "a command exited with {}: {:.200}",
        output.code,
        said.escape_debug().to_string()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Subject {
    async fn compare(&self, sandbox: &Sandbox) -> Result<()> {
        ensure!(shell(sandbox, DESCRIBE).await? == self.state, "its files or its memory differ");
        Ok(())
    }

    /// Compares a copy, changes it, and deletes it. The original must not have changed.
    async fn check_copy(&self, copy: Sandbox) -> Result<()> {
        let change = "echo | tee /tmp/noise /dev/shm/noise";
        let checked = self.compare(&copy).await.and(shell(&copy, change).await);
        copy.kill().await?;
        checked?;
        self.compare(&self.sandbox).await
    }

    async fn fork(&self) -> Result<String> {
        self.check_copy(self.sandbox.fork(1).await?.pop().context("there is no child")??).await?;
        Ok("the child has its parent's process, memory and files, and cannot change them".into())
    }

    async fn pause(&self) -> Result<String> {
        self.sandbox.pause().await?;
        self.sandbox.resume().await?;
        self.compare(&self.sandbox).await?;
        Ok("its process, memory and files are kept".into())
    }

    /// The guest dials only this host's own addresses, at a port that this process holds.
    async fn confine(&self) -> Result<String> {
        // This shows that the guest can dial at all.
        shell(&self.sandbox, &format!("{CONNECT}; connect {GATEWAY_ADDRESS} 53")).await?;
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        listener.set_nonblocking(true)?;
        let (mut addresses, port) = (aenv_net::host_addresses()?, listener.local_addr()?.port());
        addresses.retain(|address| !address.is_loopback());
        addresses.sort_by_key(Ipv4Addr::is_link_local);
        addresses.truncate(MOST_ADDRESSES);
        let dials = String::from_iter(addresses.iter().map(|it| format!("connect {it} {port} & ")));
        shell(&self.sandbox, &format!("{CONNECT}; {dials}wait")).await?;
        if let Ok((stream, _)) = listener.accept() {
            let problem = format!("a guest reached this host at {}", stream.local_addr()?.ip());
            bail!(failure::hinted(
                problem,
                "that is right only if --allow-private opens this address"
            ));
        }
        Ok(format!("a guest reached none of {} addresses of this host", addresses.len()))
    }

    async fn store(&self) -> Result<String> {
        let client = &self.client;
        let level =
            client.check_level(Level::Stored).await.map_or(Level::Synced, |()| Level::Stored);
        let name = format!("doctor-{}", random_hex::<8>());
        let snapshot = self.sandbox.snapshot(Some(&name)).await?;
        let checked = async {
            client.wait_for(&snapshot, level).await?;
            let verified = client.verify(std::slice::from_ref(&snapshot)).await?;
            if let Some(bad) = verified.bad.first() {
                bail!("the blob {} did not read back: {}", bad.blob, bad.problem);
            }
            self.check_copy(client.create(&snapshot, json!({})).await?).await?;
            Ok(format!(
                "a snapshot was {level}, its {} blobs read back, and it starts",
                verified.checked
            ))
        };
        let checked = checked.await;
        client.delete_template(&snapshot).await?;
        checked
    }
}
