//! The host's own lookups and connections. The guest never chooses the address behind a name.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use rustix::io::Errno;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::policy::{ResolvedAddress, Target, unwrap_ipv4};
use crate::settings::{LOOKUP_TIMEOUT, Settings};
use crate::share::Bandwidth;
use crate::upstream::{self, Upstream};

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// One address gets this long before the next is tried in parallel.
const ATTEMPT_INTERVAL: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 4;

/// Returns the addresses, alternating IPv4 and IPv6. There are none if the name does not exist.
pub async fn resolve(settings: &Settings, target: &Target) -> Result<Vec<IpAddr>> {
    let name = match target {
        Target::Address(address) => return Ok(vec![*address]),
        Target::Name(name) => name,
    };
    if let Some(pin) = settings.limits.pins.get(name) {
        return Ok(vec![pin.address]);
    }
    // The final dot keeps the host's search domains out of it.
    let lookup = timeout(LOOKUP_TIMEOUT, settings.resolver()?.lookup_ip(format!("{name}."))).await;
    let found = match lookup.map_err(|_| error!(Unavailable, "the host's resolver did not answer"))? {
        Err(error) if error.is_no_records_found() => return Ok(Vec::new()),
        found => found.context("the host's resolver failed")?,
    };
    let (v4, v6): (Vec<_>, Vec<_>) =
        found.iter().map(|address| address.to_canonical()).partition(IpAddr::is_ipv4);
    let mut ranked: Vec<_> = v4.into_iter().enumerate().chain(v6.into_iter().enumerate()).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    Ok(ranked.into_iter().map(|(_, address)| address).collect())
}

/// Asks the routing table whether an address is this host's. Nothing is sent.
pub fn classify(address: IpAddr) -> ResolvedAddress {
    // A NAT64 gateway would bring a connection back to the IPv4 address that is inside.
    let inner = unwrap_ipv4(address);
    ResolvedAddress { address, is_own: is_own(inner) || inner != address && is_own(address) }
}

fn is_own(address: IpAddr) -> bool {
    // IPv4 would pick the interface's first address for a secondary one, but refuses a foreign source.
    // IPv6 always picks the destination itself, if it is ours.
    let from = if address.is_ipv4() { address } else { Ipv6Addr::UNSPECIFIED.into() };
    let source = UdpSocket::bind((from, 0))
        .and_then(|socket| socket.connect((address, 9)).and_then(|()| socket.local_addr()));
    match source.map_err(|error| Errno::from_io_error(&error)) {
        Ok(source) => source.ip() == address,
        // A guest may be able to cause these errors, so they must not open anything.
        Err(Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::ADDRINUSE)) => true,
        Err(_) => false,
    }
}

/// Connects to the first of these checked addresses that answers.
pub async fn connect(
    settings: &Settings,
    addresses: Vec<ResolvedAddress>,
    port: u16,
    bandwidth: &Bandwidth,
) -> Result<(Upstream, ResolvedAddress)> {
    let racing = async {
        let mut remaining = addresses.into_iter().take(MAX_ADDRESSES);
        let mut attempts = JoinSet::new();
        let mut first_failure = None;
        loop {
            if let Some(resolved) = remaining.next() {
                let proxy = settings.proxy.clone();
                let bandwidth = bandwidth.clone();
                let address = SocketAddr::new(resolved.address, port);
                attempts.spawn(async move {
                    upstream::open(proxy, address, &bandwidth).await.map(|upstream| (upstream, resolved))
                });
            }
            tokio::select! {
                ended = attempts.join_next() => match ended.map(|ended| ended.context("a task failed").flatten()) {
                    Some(Ok(connected)) => return Ok(connected),
                    Some(Err(error)) => drop(first_failure.get_or_insert(error)),
                    None => return Err(first_failure.unwrap_or_else(|| error!(NotFound, "it has no address"))),
                },
                () = sleep(ATTEMPT_INTERVAL), if remaining.len() > 0 => {}
            }
        }
    };
    let timed_out = |_| error!(Unavailable, "it did not answer within {} s", DIAL_TIMEOUT.as_secs());
    timeout(DIAL_TIMEOUT, racing).await.map_err(timed_out)?
}
