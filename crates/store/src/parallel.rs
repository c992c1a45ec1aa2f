//! Blocking work on many things at once.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use parking_lot::Mutex;

use crate::mode::{self, Mode, with_mode};

/// How many requests one call has under way. Calls share no limit, so none waits for another's.
pub(crate) const REQUESTS: usize = 32;

/// Calls `work` for every item, on up to `width` threads. After a failure it starts no more.
pub(crate) fn in_parallel<T: Sync, R: Send, E: Send>(
    items: &[T],
    width: usize,
    work: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let worker = || {
        loop {
            let at = next.fetch_add(1, Ordering::Relaxed);
            let Some(result) = items.get(at).map(&work) else { return };
            if result.is_err() {
                next.store(items.len(), Ordering::Relaxed);
            }
            results.lock().push((at, result));
        }
    };
    thread::scope(|scope| {
        for _ in 1..width.min(items.len()) {
            // The other workers take the share of one that cannot start.
            let _ = thread::Builder::new().name("store-work".into()).spawn_scoped(scope, worker);
        }
        worker();
    });
    let mut results = results.into_inner();
    results.sort_unstable_by_key(|(at, _)| *at);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Calls `read` for every item: here for those that need no network, and then again, in parallel,
/// for the others.
pub fn gather<T: Sync, R: Send, E: Send>(
    items: &[T],
    read: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let at_once = Mode { wait: false, ..mode::current() };
    let near: Vec<_> = with_mode(at_once, || items.iter().map(|item| read(item).ok()).collect());
    let far: Vec<_> = items.iter().zip(&near).filter(|(_, near)| near.is_none()).collect();
    let far: Vec<_> = far.into_iter().map(|(item, _)| item).collect();
    let mut far = in_parallel(&far, REQUESTS, |item| read(item))?.into_iter();
    Ok(near.into_iter().filter_map(|near| near.or_else(|| far.next())).collect())
}
