//! Where a key's pull of an image may go. It leaves from the supervisor, so no sandbox's rules apply.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::address::{is_public, unwrap_ipv4};
use super::destination::ResolvedAddress;

/// Clouds' metadata services that are not link-local: Alibaba's, Azure's, Oracle's, Amazon's and Google's.
const METADATA_V4: [Ipv4Addr; 3] =
    [Ipv4Addr::new(100, 100, 100, 200), Ipv4Addr::new(168, 63, 129, 16), Ipv4Addr::new(192, 0, 0, 192)];
const METADATA_V6_PREFIXES: [[u16; 2]; 3] = [[0xfd00, 0xc1], [0xfd00, 0xec2], [0xfd20, 0xce]];

/// A refusal says what kind of address it is.
pub fn check_pull(resolved: ResolvedAddress, block_private: bool) -> Result<(), &'static str> {
    let address = unwrap_ipv4(resolved.address);
    let is_metadata_v6 =
        |v6: Ipv6Addr| METADATA_V6_PREFIXES.iter().any(|start| v6.segments().starts_with(start));
    let is_link_local = match address {
        IpAddr::V4(v4) => v4.is_link_local() || METADATA_V4.contains(&v4),
        IpAddr::V6(v6) => v6.is_unicast_link_local() || is_metadata_v6(v6),
    };
    if resolved.is_own || address.is_loopback() || address.is_unspecified() {
        Err("this host")
    } else if is_link_local {
        Err("a link-local or metadata address")
    } else if block_private && !is_public(address) {
        Err("a private address")
    } else {
        Ok(())
    }
}

#[test]
fn only_the_private_ranges_depend_on_the_setting() {
    let passes = |address: &str, is_own| {
        let resolved = || ResolvedAddress { address: address.parse().unwrap(), is_own };
        [false, true].map(|block_private| check_pull(resolved(), block_private).is_ok())
    };
    let never = "127.0.0.1 127.9.9.9 0.0.0.0 :: ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 169.254.169.254 \
                 ::ffff:169.254.170.2 fe80::1 fd00:ec2::254 fd20:ce::254 100.100.100.200 168.63.129.16";
    for address in never.split(' ') {
        assert_eq!(passes(address, false), [false; 2], "{address}");
    }
    for address in ["10.0.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1", "fd12::1", "::ffff:10.0.0.1"] {
        assert_eq!(passes(address, false), [true, false], "{address}");
    }
    for address in ["9.0.0.1", "2600::1"] {
        assert_eq!([passes(address, false), passes(address, true)], [[true; 2], [false; 2]], "{address}");
    }
}
