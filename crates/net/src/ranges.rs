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

    /// The complement: every address that is not in this set.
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn nets() -> impl Strategy<Value = Vec<Ipv4Net>> {
        let address = prop_oneof![any::<u32>(), 0..64_u32, u32::MAX - 64..=u32::MAX];
        let net = (address, prop_oneof![0..=32_u8, 27..=32_u8]);
        prop::collection::vec(
            net.prop_map(|(a, length)| Ipv4Net::new_assert(a.into(), length)),
            0..8,
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_difference_holds_what_is_in_one_list_and_not_the_other(a in nets(), b in nets()) {
            let difference = Ranges::of(a.clone()).without(&Ranges::of(b.clone()));
            prop_assert!(difference.0.windows(2).all(|pair| pair[0].1 + 1 < pair[1].0));
            for net in a.iter().chain(&b) {
                let (first, last) = (u32::from(net.network()), u32::from(net.broadcast()));
                for edge in [first.wrapping_sub(1), first, last, last.wrapping_add(1)] {
                    let edge = Ipv4Addr::from(edge);
                    let listed = |nets: &[Ipv4Net]| nets.iter().any(|net| net.contains(&edge));
                    prop_assert_eq!(difference.contains(edge), listed(&a) && !listed(&b));
                }
            }
        }
    }
}
