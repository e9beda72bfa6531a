//! How close to the host an address may lead, after IANA's registries of special addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// From the most open to the most guarded. A rule for a name reaches up to one of these.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    Public,
    Private,
    Loopback,
    /// Link-local, a cloud's metadata, a tunnel to another address, or reserved.
    Special,
    /// Not one machine's address.
    Nowhere,
}

/// The first match counts, and the rest is public.
const V4: [([u8; 4], u32, Scope); 18] = [
    ([0, 0, 0, 0], 8, Scope::Nowhere),
    ([224, 0, 0, 0], 4, Scope::Nowhere),
    ([255, 255, 255, 255], 32, Scope::Nowhere),
    ([127, 0, 0, 0], 8, Scope::Loopback),
    ([169, 254, 0, 0], 16, Scope::Special),
    // Alibaba's and Azure's services for a machine, which are not link-local.
    ([100, 100, 100, 200], 32, Scope::Special),
    ([168, 63, 129, 16], 32, Scope::Special),
    ([192, 0, 0, 0], 24, Scope::Special),
    ([192, 88, 99, 0], 24, Scope::Special),
    ([240, 0, 0, 0], 4, Scope::Special),
    ([10, 0, 0, 0], 8, Scope::Private),
    ([100, 64, 0, 0], 10, Scope::Private),
    ([172, 16, 0, 0], 12, Scope::Private),
    ([192, 168, 0, 0], 16, Scope::Private),
    // For benchmarks and documentation. The internet routes none of them, so sites use them as their own.
    ([198, 18, 0, 0], 15, Scope::Private),
    ([192, 0, 2, 0], 24, Scope::Private),
    ([198, 51, 100, 0], 24, Scope::Private),
    ([203, 0, 113, 0], 24, Scope::Private),
];

pub(crate) fn scope(address: IpAddr) -> Scope {
    match address.to_canonical() {
        IpAddr::V4(_) => {
            let has = |(first, bits, _): &&(_, _, _)| is_within(address, IpAddr::from(*first), *bits);
            V4.iter().find(has).map_or(Scope::Public, |(_, _, scope)| *scope)
        }
        IpAddr::V6(address) => scope_v6(address),
    }
}

fn scope_v6(address: Ipv6Addr) -> Scope {
    let [.., a, b, c, d] = address.octets();
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0] | [0xff00..=0xffff, ..] => Scope::Nowhere,
        [0, 0, 0, 0, 0, 0, 0, 1] => Scope::Loopback,
        // NAT64, which is how a host with only IPv6 reaches the rest.
        [0x64, 0xff9b, 0, 0, 0, 0, ..] if scope(Ipv4Addr::new(a, b, c, d).into()) == Scope::Public => {
            Scope::Public
        }
        // Amazon's and Google's metadata.
        [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..] => Scope::Special,
        // ISATAP, Teredo with the other protocol assignments, and 6to4 carry an IPv4 address.
        [_, _, _, _, 0 | 0x200, 0x5efe, ..] | [0x2001, 0..0x200, ..] | [0x2002, ..] => Scope::Special,
        // For documentation.
        [0x2001, 0xdb8, ..] | [0x3fff, 0..0x1000, ..] => Scope::Private,
        [0xfc00..=0xfdff, ..] => Scope::Private,
        [0x2000..=0x3fff, ..] => Scope::Public,
        _ => Scope::Special,
    }
}

/// Whether `address` has the first `bits` bits of `network`.
pub(crate) fn is_within(address: IpAddr, network: IpAddr, bits: u32) -> bool {
    match (address.to_canonical(), network) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= bits,
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= bits,
        _ => false,
    }
}
