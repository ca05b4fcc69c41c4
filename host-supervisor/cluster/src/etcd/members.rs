//! Chooses the member of etcd that gets this node's requests and its watch.
//!
//! All of them go to one member until one fails there. A failure names the [`Link`] that it happened on, and only
//! the first for a link leads to the next member. So requests that fail together move one step, together.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_common::error::{Result, error};
use airlock_common::locks::lock;
use hyper::Uri;
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, sleep, timeout};

use super::fault::{Fault, Kind};
use super::session::{Dialer, Session};

/// A member that takes longer than this to answer is left.
pub const DEADLINE: Duration = Duration::from_secs(3);
/// No attempt begins later than this after a request's first.
const RETRY_WINDOW: Duration = Duration::from_secs(4);
const ELECTION_POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    /// The request does no harm if it takes effect twice.
    AtLeastOnce,
    /// The request is sent again only if it surely had no effect.
    AtMostOnce,
}

pub struct Members {
    endpoints: Vec<(String, Uri)>,
    dialer: Dialer,
    current: Mutex<Arc<Link>>,
}

/// One period of using one member.
pub struct Link {
    member: usize,
    session: OnceCell<Session>,
    ended_by: watch::Sender<Option<Fault>>,
}

impl Link {
    fn to(member: usize) -> Arc<Self> {
        Arc::new(Self { member, session: OnceCell::new(), ended_by: watch::Sender::new(None) })
    }

    /// Waits until the node leaves this link, and tells why it did.
    pub async fn ended(&self) -> Fault {
        let mut changes = self.ended_by.subscribe();
        let _ = changes.wait_for(Option::is_some).await;
        let fault = self.ended_by.borrow().clone().expect("the sender outlives the wait");
        // It was another request whose outcome is unknown.
        Fault { kind: if fault.kind == Kind::Unknown { Kind::Unsent } else { fault.kind }, ..fault }
    }
}

fn parse_endpoint(endpoint: &str) -> Option<(String, Uri)> {
    let endpoint = endpoint.trim().trim_end_matches('/');
    let uri: Uri = endpoint.parse().ok()?;
    matches!(uri.scheme_str()?, "http" | "https").then(|| (endpoint.into(), uri))
}

async fn within<T>(deadline: Duration, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    timeout(deadline, work)
        .await
        .unwrap_or_else(|_| Err(Fault::new(Kind::Unknown, "it did not answer in time")))
}

impl Members {
    pub fn new(endpoints: &[String], dialer: Dialer) -> Result<Self> {
        if endpoints.iter().any(|endpoint| endpoint.contains('@')) {
            return Err(error!(
                Invalid,
                "an endpoint can't hold a login; give that as `user` and `password`"
            ));
        }
        let endpoints: Option<Vec<_>> = endpoints.iter().map(|endpoint| parse_endpoint(endpoint)).collect();
        let endpoints = endpoints
            .filter(|endpoints| !endpoints.is_empty())
            .ok_or_else(|| error!(Invalid, "give endpoints such as [\"https://etcd.example.com:2379\"]"))?;
        Ok(Self { endpoints, dialer, current: Mutex::new(Link::to(0)) })
    }

    pub fn current(&self) -> Arc<Link> {
        lock(&self.current).clone()
    }

    /// Leaves the link if the fault is its member's, and adds that member's endpoint to the fault.
    pub fn blame(&self, link: &Link, fault: Fault) -> Fault {
        let fault = fault.at(&self.endpoints[link.member].0);
        let next = match fault.kind {
            Kind::SessionEnded => link.member,
            Kind::Unsent | Kind::NoLeader | Kind::Unknown => (link.member + 1) % self.endpoints.len(),
            _ => return fault,
        };
        let mut current = lock(&self.current);
        if std::ptr::eq(Arc::as_ptr(&current), link) {
            *current = Link::to(next);
            link.ended_by.send_replace(Some(fault.clone()));
            if link.session.initialized() && fault.kind != Kind::SessionEnded {
                tracing::warn!("{fault}; trying {}", self.endpoints[next].0);
            }
        }
        fault
    }

    /// Tries each member in turn, and waits out an election. `deadline` is for one attempt.
    pub async fn send<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        delivery: Delivery,
        deadline: Duration,
        request: impl Fn(Session) -> F,
    ) -> Result<(T, Arc<Link>), Fault> {
        let end = Instant::now() + RETRY_WINDOW;
        let mut round: Vec<Fault> = Vec::new();
        loop {
            let link = self.current();
            let fault = match self.attempt(&link, delivery, deadline, &request).await {
                Ok(reply) => return Ok((reply, link)),
                Err(fault) => fault,
            };
            match fault.kind {
                Kind::SessionEnded => {}
                Kind::Unsent | Kind::NoLeader => round.push(fault.clone()),
                Kind::Unknown if delivery == Delivery::AtLeastOnce => round.push(fault.clone()),
                _ => return Err(fault),
            }
            let has_tried_all = round.len() >= self.endpoints.len();
            let is_electing = round.iter().any(|fault| fault.kind == Kind::NoLeader);
            if Instant::now() >= end || (has_tried_all && !is_electing) {
                // A wrong setting matters more than a member that is down.
                return Err(round.into_iter().find(|fault| fault.remedy.is_some()).unwrap_or(fault));
            }
            if has_tried_all {
                round.clear();
                sleep(ELECTION_POLL_INTERVAL).await;
            }
        }
    }

    async fn attempt<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        link: &Link,
        delivery: Delivery,
        deadline: Duration,
        request: &impl Fn(Session) -> F,
    ) -> Result<T, Fault> {
        let session = tokio::select! {
            biased;
            fault = link.ended() => return Err(fault),
            session = link.session.get_or_try_init(|| self.open(link, deadline.min(DEADLINE))) => session?,
        };
        if session.is_closed() {
            return Err(self.blame(link, Fault::new(Kind::SessionEnded, "it closed the connection")));
        }
        tokio::select! {
            biased;
            reply = within(deadline, request(session.clone())) => {
                reply.map_err(|fault| self.blame(link, session.interpret(fault)))
            }
            // A write is left to finish, since only its answer can tell its outcome.
            fault = link.ended(), if delivery == Delivery::AtLeastOnce => Err(fault),
        }
    }

    async fn open(&self, link: &Link, deadline: Duration) -> Result<Session, Fault> {
        within(deadline, Box::pin(self.dialer.open(&self.endpoints[link.member].1))).await.map_err(|fault| {
            let kind = if fault.kind == Kind::NoLeader { Kind::NoLeader } else { Kind::Unsent };
            self.blame(link, Fault { kind, ..fault })
        })
    }
}

#[cfg(test)]
mod tests {
    use airlock_common::config;
    use airlock_common::home::Home;

    use super::*;

    #[test]
    fn requests_that_fail_together_move_to_the_next_member_and_no_further() {
        let dialer = Dialer::new(&Home::at("/".as_ref()).unwrap(), &config::Etcd::default(), Vec::new());
        let endpoints = ["http://a.test:2379/", "https://[::1]:2379", "http://c.test"].map(String::from);
        let members = Members::new(&endpoints, dialer.unwrap()).unwrap();
        let first = members.current();
        for _ in 0..3 {
            members.blame(&first, Fault::new(Kind::Unknown, "silent"));
        }
        let second = members.current();
        assert_eq!(second.member, 1);
        members.blame(&second, Fault::new(Kind::Refused, "no"));
        assert!(Arc::ptr_eq(&second, &members.current()));
        members.blame(&second, Fault::new(Kind::SessionEnded, "old token"));
        members.blame(&second, Fault::new(Kind::NoLeader, "late"));
        assert!(!Arc::ptr_eq(&second, &members.current()) && members.current().member == 1);
    }
}
