//! Mends the kernel's saved state, in which most versions of gVisor get `epoll` wrong in two ways.
//!
//! A registration that a program has deleted may still be linked from another one. It is then
//! saved too, and reports events after a restore, with a pointer that the program has freed. And an
//! event during the save can leave a registration marked as queued when it is not, so that it never
//! reports again. A restore queues every registration that has a mask and is not marked. So this
//! empties each queue, clears each mark, and clears the mask of those that no instance has.
//!
//! The state is a header and then graphs of objects, in the format of gVisor's `pkg/state/wire`.

use std::collections::HashSet;
use std::ops::Range;

const BOOL: u64 = 0;
const FLOAT64: u64 = 4;
const NIL: u64 = 5;
const REFERENCE: u64 = 6;
const STRING: u64 = 7;
const SLICE: u64 = 8;
const ARRAY: u64 = 9;
const MAP: u64 = 10;
const STRUCT: u64 = 11;
const NO_FIELDS: u64 = 12;
const FIELDS: u64 = 13;
const INTERFACE: u64 = 14;
const COMPLEX64: u64 = 15;
const COMPLEX128: u64 = 16;
const TYPE: u64 = 17;

/// In the number that begins a graph, beside the count of its objects.
const IS_GRAPH: u64 = 1 << 63;
const MOST_DEPTH: u32 = 100;

/// Returns nothing if `saved` is not in the format.
pub(super) fn mend(saved: &[u8]) -> Option<Vec<u8>> {
    // A magic number, the length of some JSON, that JSON, and a checksum of them.
    let json = u64::from_be_bytes(*saved.get(8..)?.first_chunk()?);
    let (header, body) = saved.split_at_checked(usize::try_from(json).ok()?.checked_add(48)?)?;
    // Versions before September 2024 put a length before nearly every byte. One for all will do.
    let joined = if *body.first()? == 0 { Some(join(body)?) } else { None };
    let body = joined.as_deref().unwrap_or(body);

    let mut walk = Walk { bytes: body, ..Walk::default() };
    while walk.at < body.len() && walk.graph()? {}
    walk.cleared.sort_unstable_by_key(|field| field.start);
    let (mut mended, mut from) = (Vec::with_capacity(body.len()), 0);
    for field in walk.cleared {
        mended.extend(body.get(from..field.start)?);
        mended.push(u8::try_from(NIL).ok()?);
        from = field.end;
    }
    mended.extend(&body[from..]);
    let length = u32::try_from(mended.len()).ok()?.to_be_bytes();
    Some([header, if joined.is_some() { &length } else { &[] }, &mended].concat())
}

fn join(mut chunks: &[u8]) -> Option<Vec<u8>> {
    let mut joined = Vec::with_capacity(chunks.len() / 4);
    while let Some((length, rest)) = chunks.split_first_chunk() {
        let (chunk, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        joined.extend_from_slice(chunk);
        chunks = rest;
    }
    Some(joined)
}

#[derive(Default)]
struct Walk<'a> {
    bytes: &'a [u8],
    at: usize,
    /// The name and the fields of each type of this graph. Their ids begin at 1.
    types: Vec<(&'a [u8], Vec<&'a [u8]>)>,
    /// The id of the object that is being read.
    object: u64,
    registered: HashSet<u64>,
    masks: Vec<(u64, Range<usize>)>,
    cleared: Vec<Range<usize>>,
}

impl<'a> Walk<'a> {
    fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.bytes.get(self.at)?;
            self.at += 1;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        let taken = self.bytes[self.at..].get(..usize::try_from(length).ok()?)?;
        self.at += taken.len();
        Some(taken)
    }

    fn text(&mut self) -> Option<&'a [u8]> {
        self.number().and_then(|length| self.take(length))
    }

    fn type_of(&self, id: u64) -> Option<&(&'a [u8], Vec<&'a [u8]>)> {
        self.types.get(usize::try_from(id).ok()?.checked_sub(1)?)
    }

    /// Returns whether a graph came next.
    fn graph(&mut self) -> Option<bool> {
        let Some(mut objects) = self.number()?.checked_sub(IS_GRAPH) else { return Some(false) };
        while objects > 0 {
            if self.number()? == TYPE {
                let name = self.text()?;
                let fields = (0..self.number()?).map(|_| self.text()).collect::<Option<_>>()?;
                self.types.push((name, fields));
            } else {
                self.object = self.number()?;
                self.value(0)?;
                objects -= 1;
            }
        }
        let deleted = self.masks.drain(..).filter(|(id, _)| !self.registered.contains(id));
        self.cleared.extend(deleted.map(|(_, field)| field));
        self.types.clear();
        self.registered.clear();
        Some(true)
    }

    fn value(&mut self, depth: u32) -> Option<u64> {
        let kind = self.number()?;
        self.value_of(kind, depth)
    }

    /// Returns the target of a reference, or the type of a struct.
    fn value_of(&mut self, kind: u64, depth: u32) -> Option<u64> {
        let depth = Some(depth + 1).filter(|depth| *depth < MOST_DEPTH)?;
        match kind {
            BOOL..=FLOAT64 => self.number(),
            NIL | NO_FIELDS => Some(0),
            COMPLEX64 | COMPLEX128 => self.number().and(self.number()),
            STRING => self.text().map(|_| 0),
            REFERENCE => self.reference(depth),
            SLICE => self.number().and(self.number()).and(self.reference(depth)),
            INTERFACE => self.type_spec(depth).and_then(|()| self.value(depth)),
            ARRAY => self.entries::<1>(depth),
            MAP => self.entries::<2>(depth),
            STRUCT => self.fields(depth),
            _ => None,
        }
    }

    /// Reads an array, or a map's keys and values. Only the first entry says its kinds.
    fn entries<const PARTS: usize>(&mut self, depth: u32) -> Option<u64> {
        let mut kinds = [None; PARTS];
        for _ in 0..self.number()? {
            let (start, mut parts) = (self.at, [0; PARTS]);
            for (kind, part) in kinds.iter_mut().zip(&mut parts) {
                *kind = kind.or_else(|| self.number());
                *part = self.value_of((*kind)?, depth)?;
            }
            if self.at == start {
                break;
            }
            if let (&[Some(STRUCT), Some(REFERENCE)], &[key, target]) = (&kinds[..], &parts[..])
                && self.type_of(key)?.0 == b"pkg/sentry/vfs.epollInterestKey"
            {
                self.registered.insert(target);
            }
        }
        Some(0)
    }

    fn fields(&mut self, depth: u32) -> Option<u64> {
        let (id, kind) = (self.number()?, self.number()?);
        if kind != FIELDS {
            return self.value_of(kind, depth).map(|_| id);
        }
        for index in 0..usize::try_from(self.number()?).ok()? {
            let start = self.at;
            self.value(depth)?;
            let (name, fields) = self.type_of(id)?;
            match (name.strip_prefix(b"pkg/sentry/vfs.epollInterest"), *fields.get(index)?) {
                (Some(b""), b"mask") => self.masks.push((self.object, start..self.at)),
                (Some(b""), b"ready") | (Some(b"List"), _) => self.cleared.push(start..self.at),
                _ => {}
            }
        }
        Some(id)
    }

    fn reference(&mut self, depth: u32) -> Option<u64> {
        let (target, steps) = (self.number()?, self.number()?);
        for _ in 0..steps {
            // It is an index if it is even, and otherwise has the length of a field's name.
            let step = self.number()?;
            self.take(if step % 2 == 1 { step / 2 + 1 } else { 0 })?;
        }
        if steps > 0 {
            self.type_spec(depth)?;
        }
        Some(target)
    }

    fn type_spec(&mut self, depth: u32) -> Option<()> {
        let depth = Some(depth + 1).filter(|depth| *depth < MOST_DEPTH)?;
        // A named type, a pointer, an array, a slice, a map or nil: each is some numbers and some types.
        let shapes = [(1, 0), (0, 1), (1, 1), (0, 1), (0, 2), (0, 0)];
        let (numbers, types) = *shapes.get(usize::try_from(self.number()?).ok()?)?;
        (0..numbers).try_for_each(|_| self.number().map(drop))?;
        (0..types).try_for_each(|_| self.type_spec(depth))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// An instance with registration 2, which still links to the deleted registration 3.
    fn state(queue: &[u8], ready: &[u8], deleted_mask: &[u8]) -> Vec<u8> {
        let text = |text: &str| [&[u8::try_from(text.len()).unwrap()], text.as_bytes()].concat();
        let kind = |name: &str, [a, b]: [&str; 2]| {
            [
                vec![17],
                text(&format!("pkg/sentry/vfs.epollInterest{name}")),
                vec![2],
                text(a),
                text(b),
            ]
            .concat()
        };
        [
            &[0; 48][..],
            &[0x84, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 1],
            &kind("", ["mask", "ready"]),
            &kind("Key", ["file", "num"]),
            &kind("List", ["head", "tail"]),
            &[2, 1, 10, 1, 11, 2, 13, 2, 6, 9, 1, 3, b'f', b'd', 0, 1, 1, 8, 6, 2, 0],
            &[2, 2, 11, 1, 13, 2, 2, 25],
            ready,
            &[2, 3, 11, 1, 13, 2],
            deleted_mask,
            &[5, 2, 4, 11, 3, 13, 2],
            queue,
        ]
        .concat()
    }

    fn faulty() -> Vec<u8> {
        state(&[6, 2, 0, 6, 2, 0], &[0, 1], &[2, 0x81, 0x40])
    }

    #[test]
    fn only_a_deleted_registration_loses_its_mask_and_nothing_stays_queued() {
        let right = state(&[5, 5], &[5], &[5]);
        assert_eq!(mend(&faulty()).unwrap(), right);

        let (mut chunked, length) = (vec![0; 48], u32::try_from(right.len() - 48).unwrap());
        chunked.extend(faulty()[48..].iter().flat_map(|byte| [0, 0, 0, 1, *byte]));
        assert_eq!(
            mend(&chunked).unwrap(),
            [&right[..48], &length.to_be_bytes(), &right[48..]].concat()
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_state_is_refused_or_gets_no_longer(damage: [(prop::sample::Index, u8); 3]) {
            let mut bytes = faulty();
            for (at, byte) in damage {
                *at.get_mut(&mut bytes) = byte;
            }
            prop_assert!(mend(&bytes).is_none_or(|mended| mended.len() <= bytes.len()));
        }
    }
}
