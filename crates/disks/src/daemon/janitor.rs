//! A thread for slow cleaning up that no reply should wait for.

use std::io;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

/// A job for the thread. `None` tells the thread to stop.
type Chore = Option<Box<dyn FnOnce() + Send>>;

#[derive(Clone, Debug)]
pub(super) struct Janitor(Sender<Chore>);

/// Dropping it waits for the chores given so far.
#[derive(Debug)]
pub(super) struct JanitorThread {
    chores: Sender<Chore>,
    thread: Option<JoinHandle<()>>,
}

impl Janitor {
    pub(super) fn start() -> io::Result<(Self, JanitorThread)> {
        let (chores, queue) = mpsc::channel::<Chore>();
        let work = move || queue.iter().map_while(|chore| chore).for_each(|chore| chore());
        let thread = thread::Builder::new().name("disks-janitor".into()).spawn(work)?;
        Ok((Self(chores.clone()), JanitorThread { chores, thread: Some(thread) }))
    }

    /// Once the thread has stopped, the chore is only dropped.
    pub(super) fn later(&self, chore: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Some(Box::new(chore)));
    }
}

impl Drop for JanitorThread {
    fn drop(&mut self) {
        let _ = self.chores.send(None);
        self.thread.take().map(JoinHandle::join);
    }
}
