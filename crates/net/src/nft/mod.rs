//! nftables transactions on IPv4 tables. Numbers are those of `linux/netfilter/nf_tables.h`.

mod list;
mod notes;
mod rule;

use std::io;

pub use list::BaseChain;
pub use rule::{Address, Rule, Side, State, rule};

use crate::netlink::{APPEND, Attributes, CREATE, Message, Socket, attributes};
use crate::ranges::Ranges;

const SUBSYSTEM: u16 = 10 << 8;
const NEW_TABLE: u16 = SUBSYSTEM;
const DELETE_TABLE: u16 = SUBSYSTEM | 2;
const NEW_CHAIN: u16 = SUBSYSTEM | 3;
const NEW_RULE: u16 = SUBSYSTEM | 6;
const DELETE_RULE: u16 = SUBSYSTEM | 8;
const NEW_SET: u16 = SUBSYSTEM | 9;
const NEW_ELEMENTS: u16 = SUBSYSTEM | 12;
const BEGIN: u16 = 16;
const END: u16 = 17;
pub const IPV4: u8 = 2;
/// The kernel numbers an anonymous set itself, and frees it with the rule that uses it.
const ANONYMOUS: &str = "__set%d";
/// The chain that [`Batch::refusal`] makes.
const REFUSE: &str = "refuse";

/// Where in a packet's path a chain runs.
#[derive(Clone, Copy, Debug)]
pub enum Hook {
    /// On arrival, before the packet is tracked.
    Arrival,
    DestinationNat,
    Input,
    Forward,
    Output,
    SourceNat,
}

impl Hook {
    /// The chain's type, the kernel's number for the hook, and the priority there.
    fn place(self) -> (&'static str, u32, i32) {
        match self {
            Hook::Arrival => ("filter", 0, -300),
            Hook::DestinationNat => ("nat", 0, -100),
            Hook::Input => ("filter", 1, 0),
            Hook::Forward => ("filter", 2, 0),
            Hook::Output => ("filter", 3, 0),
            Hook::SourceNat => ("nat", 4, 100),
        }
    }
}

/// Changes to one table that take effect together or not at all.
#[derive(Debug)]
pub struct Batch {
    table: String,
    messages: Vec<Message>,
    sets: u32,
}

impl Batch {
    pub fn new(table: &str) -> Batch {
        Batch { table: table.to_owned(), messages: vec![boundary(BEGIN)], sets: 0 }
    }

    pub fn add_table(&mut self) {
        self.push(NEW_TABLE, CREATE, self.in_table());
    }

    /// Starts a batch that first deletes `table`, and succeeds also when there is none.
    pub fn deleting(table: &str) -> Batch {
        let mut batch = Batch::new(table);
        batch.add_table();
        batch.push(DELETE_TABLE, 0, batch.in_table());
        batch
    }

    pub fn chain(&mut self, name: &str, hook: Option<Hook>, rules: impl IntoIterator<Item = Rule>) {
        let mut chain = self.in_table().text(3, name);
        if let Some(hook) = hook {
            let (kind, number, priority) = hook.place();
            let hook = attributes().number(1, number).number(2, priority.cast_unsigned());
            chain = chain.nested(4, hook).text(7, kind);
        }
        self.push(NEW_CHAIN, CREATE, chain);
        self.append(name, rules);
    }

    /// Adds the chain that [`Rule::refuse`] jumps to. It answers at once, so that no client waits.
    pub fn refusal(&mut self, first: impl IntoIterator<Item = Rule>) {
        let answers = [rule().tcp().reset(), rule().prohibited()];
        self.chain(REFUSE, None, first.into_iter().chain(answers));
    }

    pub fn replace(&mut self, chain: &str, rules: impl IntoIterator<Item = Rule>) {
        self.push(DELETE_RULE, 0, self.in_table().text(2, chain));
        self.append(chain, rules);
    }

    pub fn append(&mut self, chain: &str, rules: impl IntoIterator<Item = Rule>) {
        self.insert(chain, None, rules);
    }

    /// Adds `rules` before the rule with the handle `before`, or else at the chain's end.
    pub fn insert(
        &mut self,
        chain: &str,
        before: Option<u64>,
        rules: impl IntoIterator<Item = Rule>,
    ) {
        for rule in rules.into_iter().filter(Rule::can_match) {
            let head = self.in_table().text(2, chain);
            let (head, flags) = match before {
                Some(handle) => (head.bytes(6, &handle.to_be_bytes()), CREATE),
                None => (head, CREATE | APPEND),
            };
            let rule = rule.encode(head, self);
            self.push(NEW_RULE, flags, rule);
        }
    }

    pub fn delete_rule(&mut self, chain: &str, handle: u64) {
        self.push(DELETE_RULE, 0, self.in_table().text(2, chain).bytes(3, &handle.to_be_bytes()));
    }

    pub fn commit(mut self, socket: &mut Socket) -> io::Result<()> {
        self.messages.push(boundary(END));
        socket.execute(&self.messages)
    }

    /// Adds a constant set of address intervals, and returns its id within this batch.
    fn set(&mut self, ranges: &Ranges) -> u32 {
        const ANONYMOUS_CONSTANT_INTERVALS: u32 = 7;
        const TYPE_IPV4_ADDRESS: u32 = 7;
        self.sets += 1;
        let id = self.sets;
        let named = self.in_table().text(2, ANONYMOUS);
        let set = named.clone().number(3, ANONYMOUS_CONSTANT_INTERVALS);
        self.push(NEW_SET, CREATE, set.number(4, TYPE_IPV4_ADDRESS).number(5, 4).number(10, id));

        // An interval is its first address and, flagged as an end, the one after its last.
        let edges: Vec<(u32, bool)> = ranges
            .spans()
            .flat_map(|(first, last)| [Some((first, false)), last.checked_add(1).zip(Some(true))])
            .flatten()
            .collect();
        for chunk in edges.chunks(1024) {
            let elements = chunk.iter().fold(attributes(), |list, &(address, end)| {
                let key = attributes().nested(1, attributes().number(1, address));
                list.nested(1, if end { key.number(3, 1) } else { key })
            });
            self.push(NEW_ELEMENTS, CREATE, named.clone().number(4, id).nested(3, elements));
        }
        id
    }

    fn in_table(&self) -> Attributes {
        attributes().text(1, &self.table)
    }

    fn push(&mut self, kind: u16, flags: u16, list: Attributes) {
        self.messages.push(Message::new(kind, flags, &[IPV4, 0, 0, 0], list));
    }
}

fn boundary(kind: u16) -> Message {
    Message::new(kind, 0, &[0, 0, 0, 10], attributes())
}
