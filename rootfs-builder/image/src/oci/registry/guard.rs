//! Keeps a stranger's pull away from addresses that are not for it.
//!
//! A name is looked up once, here, and its connections go only to the addresses that passed. A second answer from
//! DNS therefore can't lead elsewhere. A proxy does its own look-up, so behind one the check is of what this host
//! finds, if anything.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use reqwest::Url;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::time::timeout;

use crate::oci::names::address_of;
use crate::oci::settings::AddressPolicy;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);

type Answer = Result<Vec<IpAddr>, String>;

struct Pin {
    answer: Answer,
    /// A request has failed since, so the next one looks the name up again.
    is_stale: bool,
}

/// The resolver of one pull's client.
#[derive(Clone, Default)]
pub(super) struct Pins(Arc<Mutex<HashMap<String, Pin>>>);

impl Pins {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Pin>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Resolve for Pins {
    /// Every guarded request pins its host first, so a name without a pin is a proxy's or the operator's.
    fn resolve(&self, name: Name) -> Resolving {
        let pinned = self.all().get(name.as_str()).map(|pin| pin.answer.clone());
        Box::pin(async move {
            let addresses = match pinned {
                Some(answer) => answer?,
                None => look_up(name.as_str()).await?,
            };
            Ok(Box::new(addresses.into_iter().map(|address| SocketAddr::new(address, 0))) as Addrs)
        })
    }
}

async fn look_up(name: &str) -> Answer {
    let found = timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((name, 0))).await;
    let found = found.map_err(|_| "its name's look-up timed out")?.map_err(|error| error.to_string())?;
    Ok(found.map(|address| address.ip()).collect())
}

#[derive(Clone)]
pub(super) struct Guard {
    pub pins: Pins,
    pub policy: AddressPolicy,
    /// The operator has chosen these, as `HOST[:PORT]`, so any address will do.
    pub open: Vec<String>,
}

impl Guard {
    /// This must come before each request. A refusal says what kind of address the URL leads to.
    pub(super) async fn admit(&self, url: &Url) -> Result<(), &'static str> {
        // An entry with no port stands for each scheme's own.
        let spelled = |host| Url::parse(&format!("{}://{host}", url.scheme()));
        let is_open = self.open.iter().flat_map(spelled).any(|open| open.origin() == url.origin());
        let check = |address: &IpAddr| if is_open { Ok(()) } else { (self.policy)(*address) };
        if let Some(address) = address_of(url) {
            return check(&address);
        }
        let name = url.host_str().unwrap_or_default();
        let pinned = self.pins.all().get(name).filter(|pin| !pin.is_stale).map(|pin| pin.answer.clone());
        let answer = match pinned {
            Some(answer) => answer,
            None => look_up(name).await,
        };
        answer.iter().flatten().try_for_each(check)?;
        self.pins.all().insert(name.into(), Pin { answer, is_stale: false });
        Ok(())
    }

    /// The pin stays meanwhile, for the requests that it has admitted.
    pub(super) fn note_failure(&self, url: &Url) {
        if let Some(pin) = self.pins.all().get_mut(url.host_str().unwrap_or_default()) {
            pin.is_stale = true;
        }
    }
}

#[tokio::test]
async fn a_name_is_dialled_only_at_the_addresses_that_passed() {
    let policy = crate::oci::settings::refuse_loopback;
    let guard = Guard { pins: Pins::default(), policy, open: vec!["LocalHost:5000".into()] };
    let admit = async |url: &str| guard.admit(&url.parse().unwrap()).await.is_ok();
    let dialled = async || {
        let addresses = guard.pins.resolve("localhost".parse().unwrap()).await;
        addresses.ok().map(|addresses| addresses.map(|address| address.ip()).collect::<Vec<_>>())
    };
    assert!(admit("http://localhost:5000").await && admit("http://192.0.2.1").await);
    for url in
        ["http://localhost:5001", "https://localhost", "http://127.1:5000", "http://[::ffff:127.0.0.1]"]
    {
        assert!(!admit(url).await, "{url}");
    }

    // DNS gave another answer, or none, when the name was first looked up.
    for first in [Ok(vec![IpAddr::from([192, 0, 2, 1])]), Err(String::new())] {
        guard.pins.all().insert("localhost".into(), Pin { answer: first.clone(), is_stale: false });
        assert!(admit("http://localhost").await);
        guard.note_failure(&"http://localhost".parse().unwrap());
        assert!(!admit("http://localhost").await);
        assert_eq!(dialled().await, first.ok());
    }
}
