//! Keeps watches up to date, for clients that stream their events and for those that poll.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use tokio::io::Interest;
use tokio::sync::{Mutex, Notify};
use tokio::task::AbortHandle;

use super::watch::{Event, Watch};
use crate::pollable::{self, Pollable};
use crate::wire::connect::{Frames, Source};
use crate::wire::{self, Fault, Result};

/// A watch, and the task that follows new directories whether or not a client is asking.
pub struct Watcher {
    watch: Arc<Mutex<Watch>>,
    news: Rc<Notify>,
    task: AbortHandle,
}

impl Watcher {
    pub fn start(watch: Watch) -> Result<Self> {
        let inotify = pollable::register(watch.inotify.clone(), Interest::READABLE);
        let inotify = inotify.map_err(|error| Fault::internal(&error))?;
        let (watch, news) = (Arc::new(Mutex::new(watch)), Rc::new(Notify::new()));
        let task = tokio::task::spawn_local(follow(inotify, watch.clone(), news.clone()));
        Ok(Self { watch, news, task: task.abort_handle() })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn follow(inotify: Pollable, watch: Arc<Mutex<Watch>>, news: Rc<Notify>) {
    while let Ok(mut guard) = inotify.readable().await {
        if collect(&watch).await.unwrap_or(true) {
            guard.clear_ready();
        }
        news.notify_one();
    }
}

async fn collect(watch: &Arc<Mutex<Watch>>) -> Result<bool> {
    let mut watch = watch.clone().lock_owned().await;
    wire::blocking(move || Ok(watch.collect())).await
}

impl Source for Watcher {
    const KEEPALIVE: &'static str = r#"{"keepalive":{}}"#;

    async fn fill(&mut self, frames: &mut Frames) {
        while !self.watch.lock().await.has_news() {
            self.news.notified().await;
        }
        match self.watch.lock().await.take() {
            Err(fault) => frames.end(Some(&fault)),
            Ok(events) => {
                for event in events {
                    frames.push(&[br#"{"filesystem":"#, &wire::to_json(&event), b"}"]);
                }
            }
        }
    }
}

/// The watchers that clients poll, by id.
#[derive(Default)]
pub struct Watchers {
    all: RefCell<BTreeMap<String, Watcher>>,
    made: Cell<u64>,
}

impl Watchers {
    pub(super) fn add(&self, watch: Watch) -> Result<String> {
        // With the pid, so that an id from before the agent's restart names no other watcher.
        let id = format!("w{}-{}", std::process::id(), self.made.replace(self.made.get() + 1));
        self.all.borrow_mut().insert(id.clone(), Watcher::start(watch)?);
        Ok(id)
    }

    pub(super) async fn events(&self, id: &str) -> Result<Vec<Event>> {
        let watch = self.all.borrow().get(id).ok_or_else(|| unknown(id))?.watch.clone();
        // A client that has just changed a file expects its event in this very answer.
        collect(&watch).await?;
        watch.lock().await.take()
    }

    pub(super) fn remove(&self, id: &str) -> Result<()> {
        self.all.borrow_mut().remove(id).map(drop).ok_or_else(|| unknown(id))
    }
}

fn unknown(id: &str) -> Fault {
    Fault::not_found(format!("watcher with id {id} not found"))
}
