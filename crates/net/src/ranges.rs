//! Sets of IPv4 addresses.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

/// First and last addresses of spans, in order, that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(Vec<(u32, u32)>);

impl Ranges {
    pub fn of(nets: impl IntoIterator<Item = Ipv4Net>) -> Ranges {
        let span = |net: Ipv4Net| (net.network().into(), net.broadcast().into());
        Ranges::merge(nets.into_iter().map(span).collect())
    }

    /// Guests have no IPv6, so such a range has nothing to allow and is denied already.
    pub fn of_ipv4(nets: &[IpNet]) -> Ranges {
        Ranges::of(nets.iter().filter_map(|net| match net {
            IpNet::V4(net) => Some(*net),
            IpNet::V6(_) => None,
        }))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, address: Ipv4Addr) -> bool {
        let address = u32::from(address);
        let next = self.0.partition_point(|&(_, last)| last < address);
        self.0.get(next).is_some_and(|&(first, _)| first <= address)
    }

    pub fn spans(&self) -> impl Iterator<Item = (u32, u32)> {
        self.0.iter().copied()
    }

    pub fn with(&self, other: &Ranges) -> Ranges {
        Ranges::merge(self.spans().chain(other.spans()).collect())
    }

    pub fn without(&self, other: &Ranges) -> Ranges {
        self.rest().with(other).rest()
    }

    /// Every other address.
    pub fn rest(&self) -> Ranges {
        let mut gaps = Vec::new();
        let mut next = Some(0);
        for (first, last) in self.spans() {
            gaps.extend(next.zip(first.checked_sub(1)));
            next = last.checked_add(1);
        }
        gaps.extend(next.zip(Some(u32::MAX)));
        Ranges(gaps)
    }

    fn merge(mut spans: Vec<(u32, u32)>) -> Ranges {
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1.saturating_add(1);
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        Ranges(spans)
    }
}
