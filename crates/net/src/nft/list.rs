//! Reading the rule set back.

use std::io;

use super::{Hook, IPV4, SUBSYSTEM};
use crate::netlink::{DUMP, Message, Socket, attributes, each, find, find_array, find_text};

const GET_TABLE: u16 = SUBSYSTEM | 1;
const GET_CHAIN: u16 = SUBSYSTEM | 4;
const GET_RULE: u16 = SUBSYSTEM | 7;
const GET_GENERATION: u16 = SUBSYSTEM | 16;
const INET: u8 = 1;

/// A chain on a hook that IPv4 packets pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseChain {
    pub family: u8,
    pub table: String,
    pub name: String,
    pub drops_by_default: bool,
}

#[derive(Debug)]
pub struct Listed {
    pub handle: u64,
    message: Message,
}

impl Listed {
    pub fn has_comment(&self, comment: &str) -> bool {
        // `iptables-restore` moves a comment into a match of its own, so look everywhere.
        let comment = [comment.as_bytes(), &[0]].concat();
        self.message.body.windows(comment.len()).any(|it| it == comment)
    }

    /// Whether it drops or rejects every packet that comes to it.
    pub fn refuses_all(&self) -> bool {
        let steps = find(list(&self.message), &[4]).into_iter().flat_map(each);
        // For each step that tests or decides something, whether it refuses.
        let mut effects = steps.filter_map(|(_, step)| {
            match (find_text(step, &[1])?.as_str(), find_text(step, &[2, 1]).as_deref()) {
                ("counter", _) | ("match", Some("comment")) => None,
                ("reject", _) | ("target", Some("REJECT")) => Some(true),
                ("immediate", _) => Some(find_array(step, &[2, 2, 2, 1]) == Some([0; 4])),
                _ => Some(false),
            }
        });
        effects.next() == Some(true)
    }
}

impl Socket {
    /// A number that changes whenever the rule set does.
    pub fn generation(&mut self) -> io::Result<Option<u32>> {
        let replies = self.query(Message::new(GET_GENERATION, 0, &[0; 4], attributes()))?;
        Ok(replies.iter().find_map(|reply| find_array(list(reply), &[1])).map(u32::from_be_bytes))
    }

    pub fn tables(&mut self) -> io::Result<Vec<String>> {
        let replies = self.query(Message::new(GET_TABLE, DUMP, &[IPV4, 0, 0, 0], attributes()))?;
        Ok(replies.iter().filter_map(|reply| find_text(list(reply), &[1])).collect())
    }

    pub fn base_chains(&mut self, hook: Hook) -> io::Result<Vec<BaseChain>> {
        let parse = |reply: &Message| {
            let family = *reply.body.first().filter(|family| [IPV4, INET].contains(family))?;
            let list = list(reply);
            find_array(list, &[4, 1]).filter(|at| u32::from_be_bytes(*at) == hook.place().1)?;
            Some(BaseChain {
                family,
                table: find_text(list, &[1])?,
                name: find_text(list, &[3])?,
                drops_by_default: find_array(list, &[5])? == [0; 4],
            })
        };
        let replies = self.query(Message::new(GET_CHAIN, DUMP, &[0; 4], attributes()))?;
        Ok(replies.iter().filter_map(parse).collect())
    }

    pub fn rules(&mut self, table: &str, chain: &str) -> io::Result<Vec<Listed>> {
        let request = attributes().text(1, table).text(2, chain);
        let replies = self.query(Message::new(GET_RULE, DUMP, &[IPV4, 0, 0, 0], request))?;
        let parse = |message| {
            Some(Listed { handle: u64::from_be_bytes(find_array(list(&message), &[3])?), message })
        };
        Ok(replies.into_iter().filter_map(parse).collect())
    }
}

fn list(message: &Message) -> &[u8] {
    message.body.get(4..).unwrap_or_default()
}
