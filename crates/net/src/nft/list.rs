//! Reading the rule set back.

use std::io;

use super::{IPV4, SUBSYSTEM};
use crate::netlink::{DUMP, Message, Socket, attributes, find_array, find_text};

const GET_TABLE: u16 = SUBSYSTEM | 1;
const GET_CHAIN: u16 = SUBSYSTEM | 4;
const GET_RULE: u16 = SUBSYSTEM | 7;
const GET_GENERATION: u16 = SUBSYSTEM | 16;
const INET: u8 = 1;

/// A chain that forwarded IPv4 packets pass through.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForwardChain {
    pub family: u8,
    pub table: String,
    pub name: String,
    pub drops_by_default: bool,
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

    pub fn forward_chains(&mut self) -> io::Result<Vec<ForwardChain>> {
        let parse = |reply: &Message| {
            let family = *reply.body.first().filter(|family| [IPV4, INET].contains(family))?;
            let list = list(reply);
            find_array(list, &[4, 1]).filter(|hook| u32::from_be_bytes(*hook) == 2)?;
            Some(ForwardChain {
                family,
                table: find_text(list, &[1])?,
                name: find_text(list, &[3])?,
                drops_by_default: find_array(list, &[5])? == [0; 4],
            })
        };
        let replies = self.query(Message::new(GET_CHAIN, DUMP, &[0; 4], attributes()))?;
        Ok(replies.iter().filter_map(parse).collect())
    }

    /// The handles of a chain's rules that carry this comment.
    pub fn commented(&mut self, table: &str, chain: &str, comment: &str) -> io::Result<Vec<u64>> {
        let request = attributes().text(1, table).text(2, chain);
        let replies = self.query(Message::new(GET_RULE, DUMP, &[IPV4, 0, 0, 0], request))?;
        // `iptables-restore` moves a comment into a match of its own, so look everywhere.
        let comment = [comment.as_bytes(), &[0]].concat();
        let has_comment =
            |rule: &&Message| rule.body.windows(comment.len()).any(|it| it == comment);
        let handle = |rule| find_array(list(rule), &[3]).map(u64::from_be_bytes);
        Ok(replies.iter().filter(has_comment).filter_map(handle).collect())
    }
}

fn list(message: &Message) -> &[u8] {
    message.body.get(4..).unwrap_or_default()
}
