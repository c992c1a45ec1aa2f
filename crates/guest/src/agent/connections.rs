//! The tasks that hold a connection to the host, in the order they began.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use tokio::task::AbortHandle;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(u64);

#[derive(Default)]
pub struct Connections {
    next: Cell<ConnectionId>,
    open: RefCell<BTreeMap<ConnectionId, AbortHandle>>,
}

impl Connections {
    pub fn spawn<F: Future<Output = ()> + 'static>(
        self: &Rc<Self>,
        serve: impl FnOnce(ConnectionId) -> F,
    ) {
        let id = self.next.replace(ConnectionId(self.next.get().0 + 1));
        // Boxed, or the task would hold the future twice: as a capture and while it runs.
        let (connections, work) = (self.clone(), Box::pin(serve(id)));
        let task = tokio::task::spawn_local(async move {
            work.await;
            connections.open.borrow_mut().remove(&id);
        });
        self.open.borrow_mut().insert(id, task.abort_handle());
    }

    /// Aborts the connections that began before `id`. Only those can be from before the restore.
    pub fn drop_older_than(&self, id: ConnectionId) {
        let mut open = self.open.borrow_mut();
        while let Some(oldest) = open.first_entry().filter(|oldest| *oldest.key() < id) {
            oldest.remove().abort();
        }
    }
}
