//! One container's life.
//!
//! ```text
//!   created ──start──▶ running ──its main process ends──▶ exited ──start──▶ running
//! ```
//!
//! Its sandbox exists from the create to the removal. A running container has a request open, so
//! the server leaves it awake. Any other falls asleep, and wakes when its files or its log are read.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use aenv_client::{Event, Sandbox, Signal, StatusCode};
use aenv_types::connect::Reading;
use aenv_types::{Time, now};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Mutex, RwLock, watch};

use crate::error::{Error, Result, patiently};
use crate::follow::{Break, Follower, KILLED, check_undisturbed};
use crate::ports::{self, Listeners, Published};
use crate::spec::{self, Spec};

const USUAL_STOP_SECONDS: i64 = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    #[default]
    Created,
    Running,
    Exited,
    Removed,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub phase: Phase,
    /// That of the latest main process, or 0 if there has been none.
    pub pid: u32,
    /// The number of the first chunk of output that this process has written.
    pub first_chunk: usize,
    pub exit_code: i32,
    pub out_of_memory: bool,
    /// How the platform has failed it since its start. It then gives no exit code.
    pub fault: Option<String>,
    pub started_at: Option<Time>,
    pub finished_at: Option<Time>,
    pub ports: Vec<Published>,
}

/// The note of a container's sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Note {
    pub spec: Spec,
    pub state: State,
}

#[derive(Debug)]
pub struct Container {
    pub sandbox: Sandbox,
    pub name: String,
    pub spec: Spec,
    pub state: watch::Sender<State>,
    /// As the server last said.
    pub is_paused: AtomicBool,
    /// Each attached client reads this, so that `--rm` waits until it has had all output.
    pub readers: Arc<RwLock<()>>,
    /// Held while the state is changed and saved.
    turn: Mutex<()>,
    is_restarting: AtomicBool,
}

/// The exit code and Docker's words for a program that the agent could not start, if that is what failed.
pub fn cannot_run(error: &aenv_client::Error) -> Option<(i32, String)> {
    let why = error.message();
    let is_missing = why.starts_with("cannot run")
        && (why.contains("not found in PATH") || why.ends_with("does not exist"));
    match error.error_code()? {
        "invalid_argument" if is_missing => {
            Some((127, format!("{why}: executable file not found in $PATH")))
        }
        "invalid_argument" | "unauthenticated" => {
            Some((126, why.replace("Permission denied", "permission denied")))
        }
        _ => None,
    }
}

impl Container {
    /// One that is running is watched from now on.
    pub fn of(sandbox: Sandbox, name: String, Note { spec, state }: Note) -> Arc<Self> {
        let (is_paused, readers, turn, is_restarting) = Default::default();
        let (running, state) = (state.clone(), watch::Sender::new(state));
        let container =
            Arc::new(Self { sandbox, name, spec, state, is_paused, readers, turn, is_restarting });
        if running.phase == Phase::Running {
            let own = Arc::clone(&container);
            tokio::spawn(async move {
                // Another program may have taken a port meanwhile.
                let listeners = Listeners::bind(&running.ports).await.unwrap_or_default();
                own.state.send_modify(|state| state.ports = listeners.published());
                own.watch(listeners).await;
            });
        }
        container
    }

    pub fn id(&self) -> &str {
        self.sandbox.id()
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    /// Waits until the state is as wanted, or the container has been removed.
    pub async fn until(&self, holds: impl Fn(&State) -> bool + Sync) -> State {
        let mut state = self.state.subscribe();
        let reached = state.wait_for(|it| it.phase == Phase::Removed || holds(it)).await;
        reached.map(|it| it.clone()).unwrap_or_default()
    }

    /// The main process's id, if the container can run commands now.
    pub fn check_running(&self) -> Result<u32> {
        self.check_unpaused()?;
        match self.state() {
            State { fault: Some(fault), .. } => Err(Error::fault(fault)),
            State { phase: Phase::Running, pid, .. } => Ok(pid),
            _ => Err(self.not_running()),
        }
    }

    pub fn check_unpaused(&self) -> Result<()> {
        match self.is_paused.load(Relaxed) {
            true => {
                Err(Error::conflict(format!("container {} is paused; unpause it first", self.id())))
            }
            false => Ok(()),
        }
    }

    pub fn not_running(&self) -> Error {
        Error::conflict(format!("container {} is not running", self.id()))
    }

    async fn save(&self, state: &State) -> Result<()> {
        let note = json!(Note { spec: self.spec.clone(), state: state.clone() }).to_string();
        Ok(patiently(|| self.sandbox.set_note(note.clone())).await?)
    }

    /// Returns false if it was running already. It goes on even if the caller leaves.
    pub async fn start(self: &Arc<Self>) -> Result<bool> {
        let own = Arc::clone(self);
        tokio::spawn(async move { own.start_main().await }).await.map_err(Error::fault)?
    }

    async fn start_main(self: Arc<Self>) -> Result<bool> {
        let turn = self.turn.lock().await;
        if self.state().phase == Phase::Running {
            return Ok(false);
        }
        let started = async {
            let listeners = Listeners::bind(&ports::wanted(&self.spec.host.port_bindings)?).await?;
            let main = self.spec.main();
            let process = patiently(|| self.sandbox.start(&main)).await;
            let explain = |error| {
                cannot_run(&error).map_or_else(|| error.into(), |(_, why)| Error::invalid(why))
            };
            Ok::<_, Error>((listeners, process.map_err(explain)?))
        };
        let (listeners, process) = match started.await {
            Err(error) if self.spec.host.auto_remove => return self.delete().await.and(Err(error)),
            started => started?,
        };
        let state = State {
            phase: Phase::Running,
            pid: process.pid(),
            first_chunk: process.position().chunk,
            started_at: Some(process.position().time),
            finished_at: self.state().finished_at,
            ports: listeners.published(),
            ..State::default()
        };
        drop(process);
        self.state.send_replace(state.clone());
        let saved = self.save(&state).await;
        drop(turn);
        tokio::spawn(self.watch(listeners));
        saved.map(|()| true)
    }

    async fn watch(self: Arc<Self>, listeners: Listeners) {
        let exited = tokio::select! {
            exited = self.outcome() => exited,
            never = listeners.serve(&self.sandbox) => match never {},
        };
        let turn = self.turn.lock().await;
        let known = self.state();
        let state = State {
            fault: known.fault.or(exited.fault),
            finished_at: Some(now()),
            ports: Vec::new(),
            ..exited
        };
        let must_go = self.spec.host.auto_remove && !self.is_restarting.load(Relaxed);
        if known.phase == Phase::Removed {
            return;
        } else if state.phase == Phase::Exited && !must_go {
            // If this fails, the agent is asked again when the container is next looked at.
            let _ = self.save(&state).await;
        }
        self.state.send_replace(state);
        drop(turn);
        if must_go {
            drop(self.readers.write().await);
            let _ = self.remove(false).await;
        }
    }

    /// Waits for the main process to end, and gives the state that follows.
    async fn outcome(&self) -> State {
        let mut state = State { phase: Phase::Exited, exit_code: KILLED, ..self.state() };
        let began = state.started_at.unwrap_or_default();
        let judged = loop {
            let end = async {
                Follower::open(&self.sandbox, state.pid, Reading::EndOnly).await?.next().await
            };
            match end.await {
                Ok(Event::End(end)) => {
                    state.exit_code = end.shell_code().map_or(KILLED, i32::from);
                    state.out_of_memory = end.is_out_of_memory();
                    // A signal is as a rule the client's own stop.
                    break if end.code > 0 {
                        check_undisturbed(&self.sandbox, began, false).await
                    } else {
                        Ok(())
                    };
                }
                Err(Break::Forgotten) => break Ok(()),
                Err(Break::Gone(error)) => {
                    state.phase = Phase::Removed;
                    break Err(error);
                }
                Ok(_) | Err(Break::Failed(_)) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        };
        State { fault: judged.err().filter(Error::is_fault).map(|error| error.message), ..state }
    }

    /// Makes every later command fail until a restart. That is the only way to tell a client which
    /// never asks for an exit code that the output it has read is not whole.
    pub async fn spoil(&self, error: &Error) {
        let _turn = self.turn.lock().await;
        self.state.send_modify(|state| state.fault = Some(error.message.clone()));
        let _ = self.save(&self.state()).await;
    }

    /// With SIGKILL, it waits for the container to exit.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        let running = Some(self.state())
            .filter(|it| it.phase == Phase::Running)
            .ok_or_else(|| self.not_running())?;
        if self.is_paused.load(Relaxed) {
            self.unpause().await?;
        }
        let process = self.sandbox.process(running.pid);
        match patiently(|| process.signal(signal)).await {
            Err(error) if error.error_code() != Some("not_found") => return Err(error.into()),
            _ if signal == Signal::KILL => {
                drop(self.until(|it| it.finished_at != running.finished_at).await)
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns false if it was not running.
    pub async fn stop(&self, signal: Option<&str>, seconds: Option<i64>) -> Result<bool> {
        let (config, before) = (&self.spec.config, self.state());
        let signal = signal.or(Some(&*config.stop_signal).filter(|it| !it.is_empty()));
        let signal = signal.map_or(Ok(Signal::TERM), spec::signal)?;
        let seconds = seconds.or(config.stop_timeout).unwrap_or(USUAL_STOP_SECONDS);
        let grace = u64::try_from(seconds).map_or(Duration::MAX, Duration::from_secs);
        let stopped = async {
            self.signal(signal).await?;
            match tokio::time::timeout(grace, self.until(|it| it.finished_at != before.finished_at))
                .await
            {
                Ok(_) => Ok(()),
                Err(_) => self.signal(Signal::KILL).await,
            }
        };
        match stopped.await {
            Err(error) if self.state().phase == Phase::Running => Err(error),
            _ => Ok(before.phase == Phase::Running),
        }
    }

    pub async fn restart(
        self: &Arc<Self>,
        signal: Option<String>,
        seconds: Option<i64>,
    ) -> Result<()> {
        let own = Arc::clone(self);
        let restarted = tokio::spawn(async move {
            own.is_restarting.store(true, Relaxed);
            let stopped = own.stop(signal.as_deref(), seconds).await;
            own.is_restarting.store(false, Relaxed);
            stopped?;
            own.start_main().await.map(drop)
        });
        restarted.await.map_err(Error::fault)?
    }

    pub async fn pause(&self) -> Result<()> {
        self.check_running()?;
        patiently(|| self.sandbox.pause()).await?;
        self.is_paused.store(true, Relaxed);
        Ok(())
    }

    pub async fn unpause(&self) -> Result<()> {
        if !self.is_paused.load(Relaxed) {
            return Err(Error::conflict(format!("container {} is not paused", self.id())));
        }
        let body = json!({"timeout": spec::YEAR});
        patiently(|| self.sandbox.request(aenv_client::Method::POST, "/connect", Some(&body)))
            .await?;
        self.is_paused.store(false, Relaxed);
        Ok(())
    }

    pub async fn remove(&self, force: bool) -> Result<()> {
        // A start may be waiting for a guest that does not answer, and must not hold up a forced removal.
        let _turn = if force { None } else { Some(self.turn.lock().await) };
        if self.state().phase == Phase::Running && !force {
            return Err(Error::conflict(format!(
                "cannot remove container {}: it is running; stop it, or force the removal",
                self.id()
            )));
        }
        self.delete().await
    }

    async fn delete(&self) -> Result<()> {
        match patiently(|| self.sandbox.kill()).await {
            Err(error) if error.status() != Some(StatusCode::NOT_FOUND) => return Err(error.into()),
            _ => {}
        }
        self.state.send_modify(|state| {
            if state.phase == Phase::Running {
                state.exit_code = KILLED;
            }
            state.phase = Phase::Removed;
        });
        Ok(())
    }
}
