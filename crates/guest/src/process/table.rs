//! The processes that clients can name: those that run, and those that have just ended.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::messages::{Config, Listed, Selector};
use super::oom::OomKills;
use super::running::Process;
use crate::wire::{Fault, Result};

const RETENTION: Duration = Duration::from_secs(30);
/// How many of the ended processes keep output that nobody has read.
const BACKLOGS: usize = 64;

#[derive(Default)]
pub struct Table {
    running: RefCell<Vec<(Rc<Process>, Rc<Config>)>>,
    /// The ended processes, oldest first. They are pruned on use, so an idle agent has no timer.
    ended: RefCell<VecDeque<(Rc<Process>, Instant)>>,
    /// A container's latest main process, which has its log and its exit code.
    pub(super) main: RefCell<Option<Rc<Process>>>,
    pub(super) oom: OomKills,
}

impl Table {
    pub fn new(kernel_log: Option<File>) -> Self {
        Self { oom: OomKills::new(kernel_log), ..Self::default() }
    }

    pub fn any_alive(&self) -> bool {
        !self.running.borrow().is_empty()
    }

    pub(super) fn main(&self) -> Option<Rc<Process>> {
        self.main.borrow().clone()
    }

    pub(super) fn add(&self, process: Rc<Process>, config: Config) {
        self.running.borrow_mut().push((process, Rc::new(config)));
    }

    pub(super) fn retire(&self, process: &Rc<Process>) {
        self.running.borrow_mut().retain(|(other, _)| !Rc::ptr_eq(other, process));
        self.prune();
        let mut ended = self.ended.borrow_mut();
        ended.push_back((process.clone(), Instant::now()));
        if let Some((old, _)) = ended.iter().rev().nth(BACKLOGS) {
            old.output.forget_backlog();
        }
    }

    fn prune(&self) {
        let mut ended = self.ended.borrow_mut();
        while ended.pop_front_if(|(_, at)| at.elapsed() > RETENTION).is_some() {}
    }

    pub(super) fn list(&self) -> Vec<Listed> {
        let running = self.running.borrow();
        let all = running.iter().cloned();
        all.map(|(it, config)| Listed { pid: it.pid, tag: it.tag.clone(), config }).collect()
    }

    pub(super) fn running(&self, selector: &Selector) -> Result<Rc<Process>> {
        newest(self.running.borrow().iter().map(|entry| &entry.0), selector)
    }

    pub(super) fn running_or_ended(&self, selector: &Selector) -> Result<Rc<Process>> {
        self.prune();
        let ended = |_| newest(self.ended.borrow().iter().map(|entry| &entry.0), selector);
        self.running(selector)
            .or_else(ended)
            .or_else(|_| newest(self.main.borrow().iter(), selector))
    }
}

fn newest<'a>(
    mut processes: impl DoubleEndedIterator<Item = &'a Rc<Process>>,
    selector: &Selector,
) -> Result<Rc<Process>> {
    let (found, name) = match (selector.pid, &selector.tag) {
        (Some(pid), None) => (processes.rfind(|p| p.pid == pid), format!("pid {pid}")),
        (None, Some(tag)) => (processes.rfind(|p| p.tag == selector.tag), format!("tag {tag}")),
        _ => return Err(Fault::invalid("name the process by either `pid` or `tag`")),
    };
    found.cloned().ok_or_else(|| Fault::not_found(format!("process with {name} not found")))
}
