//! The few requests that Airlock makes of etcd, over gRPC.
//!
//! Their errors may reach a key's holder, so they hide the details. Those go to the log, and to
//! [`Etcd::explain`].

mod fault;
mod members;
mod proto;
mod session;

use std::sync::Mutex;
use std::time::Duration;

use airlock_common::config;
use airlock_common::error::{Error, Result, error};
use airlock_common::home::Home;
use airlock_common::locks::lock;

use self::fault::{Fault, Kind, SUBJECT};
use self::members::{DEADLINE, Delivery, Members};
use self::proto::compare::{Operand, Operator, Target};
use self::proto::{
    Compare, DeleteRequest, Operation, Pair, PutRequest, RangeRequest, TxnRequest, WatchCreateRequest, event,
    operation,
};
use self::session::{Dialer, MAX_MESSAGE, Session};

const PAGE_DEADLINE: Duration = Duration::from_secs(20);
/// etcd limits a page by its keys and not its bytes, so pages grow while they are small.
const FIRST_PAGE_KEYS: i64 = 128;
const MAX_PAGE_KEYS: i64 = 4096;
const REWATCH_DELAY: Duration = Duration::from_millis(50);

pub enum Condition {
    /// Zero means that the key is absent.
    Modified(String, i64),
    /// This is true of a key that is absent.
    ModifiedBefore(String, i64),
    Exists(String),
    Leased(String, i64),
}

pub enum Action {
    /// The number is the lease, or zero for none.
    Put(String, String, i64),
    Delete(String),
}

/// A key as it was at some revision. It has no value once it is deleted.
pub struct KeyValue {
    pub key: String,
    pub value: Option<String>,
    pub modified: i64,
}

pub struct Etcd {
    members: Members,
    /// This begins every key, and is hidden from callers.
    prefix: String,
    last_fault: Mutex<Option<Fault>>,
}

/// Turns a watch's responses into whole revisions, each once.
struct Revisions {
    /// The last one that was given out.
    last: i64,
    unfinished: Vec<KeyValue>,
}

impl Revisions {
    fn add(&mut self, changes: impl Iterator<Item = KeyValue>, is_fragment: bool) -> Vec<KeyValue> {
        let mut whole = std::mem::take(&mut self.unfinished);
        whole.extend(changes.filter(|change| change.modified > self.last));
        if is_fragment && let Some(newest) = whole.last().map(|change| change.modified) {
            self.unfinished = whole.split_off(whole.partition_point(|change| change.modified < newest));
        }
        self.last = whole.last().map_or(self.last, |change| change.modified);
        whole
    }
}

impl Etcd {
    pub fn new(home: &Home, settings: &config::Etcd, cluster: &str) -> Result<Self> {
        let prefix = format!("/{cluster}/");
        let dialer = Dialer::new(home, settings, prefix.clone().into())?;
        Ok(Self { members: Members::new(&settings.endpoints, dialer)?, prefix, last_fault: Mutex::default() })
    }

    fn key(&self, key: &str) -> Vec<u8> {
        format!("{}{key}", self.prefix).into()
    }

    /// `0` is the byte after `/`.
    fn end_of_keys(&self) -> Vec<u8> {
        format!("{}0", self.prefix.trim_end_matches('/')).into()
    }

    fn key_value(&self, pair: Pair, is_deleted: bool) -> KeyValue {
        KeyValue {
            key: String::from_utf8_lossy(&pair.key).strip_prefix(&self.prefix).unwrap_or_default().into(),
            value: (!is_deleted).then(|| String::from_utf8_lossy(&pair.value).into()),
            modified: pair.mod_revision,
        }
    }

    fn report(&self, fault: Fault) -> Error {
        let earlier = lock(&self.last_fault).replace(fault.clone());
        if earlier.is_none_or(|earlier| earlier.remedy != fault.remedy) {
            tracing::warn!("{fault}");
        }
        fault.into_error()
    }

    /// Gives the operator the details that one of this client's errors hides. It is `Invalid` if only the
    /// operator can mend it. Any other error is returned as it is.
    pub fn explain(&self, error: Error) -> Error {
        match lock(&self.last_fault).as_ref().filter(|_| error.to_string().starts_with(SUBJECT)) {
            Some(fault) if fault.remedy.is_some() => error!(Invalid, "{fault}"),
            Some(fault) => error.with_suffix(format_args!(" ({fault})")),
            None => error,
        }
    }

    async fn send<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        delivery: Delivery,
        deadline: Duration,
        request: impl Fn(Session) -> F,
    ) -> Result<T> {
        let sent = self.members.send(delivery, deadline, request).await;
        sent.map(|(reply, _)| reply).map_err(|fault| self.report(fault))
    }

    /// Reads one key, or else all. The number is the revision that they were read at.
    pub async fn read(&self, key: Option<&str>) -> Result<(Vec<KeyValue>, i64)> {
        let Some(key) = key else { return self.read_all().await };
        let request = RangeRequest { key: self.key(key), ..Default::default() };
        let reply =
            self.send(Delivery::AtLeastOnce, DEADLINE, |session| session.range(request.clone())).await?;
        let pairs = reply.pairs.into_iter().map(|pair| self.key_value(pair, false));
        Ok((pairs.collect(), reply.header.unwrap_or_default().revision))
    }

    /// Every page is read at the first one's revision.
    async fn read_all(&self) -> Result<(Vec<KeyValue>, i64)> {
        let mut all = Vec::new();
        let mut request = RangeRequest {
            key: self.key(""),
            range_end: self.end_of_keys(),
            limit: FIRST_PAGE_KEYS,
            revision: 0,
        };
        loop {
            let page = self
                .members
                .send(Delivery::AtLeastOnce, PAGE_DEADLINE, |session| session.range(request.clone()));
            let page = match page.await {
                Ok((page, _)) => page,
                Err(fault) if fault.kind == Kind::ReplyTooLarge && request.limit > 1 => {
                    request.limit = (request.limit / 16).max(1);
                    continue;
                }
                Err(fault) => return Err(self.report(fault)),
            };
            if request.revision == 0 {
                request.revision = page.header.unwrap_or_default().revision;
            }
            if page.pairs.iter().map(|pair| pair.value.len()).sum::<usize>() < MAX_MESSAGE / 8 {
                request.limit = (request.limit * 2).min(MAX_PAGE_KEYS);
            }
            let last = page.pairs.last().filter(|_| page.more).map(|last| last.key.clone());
            all.extend(page.pairs.into_iter().map(|pair| self.key_value(pair, false)));
            let Some(last) = last else { return Ok((all, request.revision)) };
            request.key = [last, vec![0]].concat();
        }
    }

    /// Returns the revision that it made, unless a condition was false. After an error, the transaction may have
    /// taken effect, or may yet.
    pub async fn transact(&self, conditions: &[Condition], actions: &[Action]) -> Result<Option<i64>> {
        let request = TxnRequest {
            compare: conditions.iter().map(|condition| self.compare(condition)).collect(),
            success: actions.iter().map(|action| self.operation(action)).collect(),
        };
        let reply = self.send(Delivery::AtMostOnce, DEADLINE, |session| session.txn(request.clone())).await?;
        *lock(&self.last_fault) = None;
        Ok(reply.succeeded.then(|| reply.header.unwrap_or_default().revision))
    }

    fn compare(&self, condition: &Condition) -> Compare {
        let (key, target, operator, operand) = match condition {
            Condition::Modified(key, at) => (key, Target::Mod, Operator::Equal, Operand::ModRevision(*at)),
            Condition::ModifiedBefore(key, at) => {
                (key, Target::Mod, Operator::Less, Operand::ModRevision(*at))
            }
            Condition::Exists(key) => (key, Target::Version, Operator::Greater, Operand::Version(0)),
            Condition::Leased(key, lease) => (key, Target::Lease, Operator::Equal, Operand::Lease(*lease)),
        };
        Compare {
            key: self.key(key),
            target: target.into(),
            operator: operator.into(),
            operand: Some(operand),
        }
    }

    fn operation(&self, action: &Action) -> Operation {
        let request = match action {
            Action::Put(key, value, lease) => operation::Request::Put(PutRequest {
                key: self.key(key),
                value: value.clone().into(),
                lease: *lease,
            }),
            Action::Delete(key) => operation::Request::Delete(DeleteRequest { key: self.key(key) }),
        };
        Operation { request: Some(request) }
    }

    pub async fn grant(&self, ttl: Duration) -> Result<i64> {
        // A second lease would hold nothing, and run out.
        let grant = |session: Session| session.grant(ttl.as_secs() as i64);
        Ok(self.send(Delivery::AtLeastOnce, DEADLINE, grant).await?.id)
    }

    /// Returns a revision that includes every write acknowledged before the call, unless the lease has run out.
    pub async fn renew(&self, lease: i64, deadline: Duration) -> Result<Option<i64>> {
        let renew = |session: Session| async move {
            loop {
                let renewed = session.keep_alive(lease).await?;
                if renewed.ttl <= 0 {
                    return Ok::<_, Fault>(None);
                }
                // A leader renews leases without a quorum, and so may do that after it was replaced.
                let confirmed = session.probe().await?;
                if confirmed.raft_term == renewed.header.unwrap_or_default().raft_term {
                    return Ok(Some(confirmed.revision));
                }
            }
        };
        self.send(Delivery::AtLeastOnce, deadline.min(DEADLINE), renew).await
    }

    /// Hands over every change after a revision, in order, and follows this node from member to member. It
    /// returns `Ok` when the changes can't be had any more, so that everything must be read again.
    pub async fn watch(&self, after: i64, mut changed: impl FnMut(Vec<KeyValue>)) -> Result<()> {
        let mut revisions = Revisions { last: after, unfinished: Vec::new() };
        loop {
            revisions.unfinished.clear();
            // Older releases drop a deletion that is at both the watch's first revision and the compacted one.
            // So the watch begins with a revision that was seen already.
            let request = WatchCreateRequest {
                key: self.key(""),
                range_end: self.end_of_keys(),
                start_revision: revisions.last,
                fragment: true,
            };
            let opening =
                self.members.send(Delivery::AtLeastOnce, DEADLINE, |session| session.watch(request.clone()));
            let (mut watch, link) = opening.await.map_err(|fault| self.report(fault))?;
            let fault = loop {
                let response = tokio::select! {
                    response = watch.next() => response.map_err(|fault| self.members.blame(&link, fault)),
                    fault = link.ended() => Err(fault),
                };
                let response = match response {
                    Ok(response) => response,
                    Err(fault) => break fault,
                };
                let changes = response.events.into_iter().filter_map(|event| {
                    let is_deleted = event.kind() == event::Kind::Delete;
                    Some(self.key_value(event.pair?, is_deleted))
                });
                changed(revisions.add(changes, response.fragment));
            };
            if matches!(fault.kind, Kind::Compacted | Kind::ReplyTooLarge) {
                tracing::info!("{fault}");
                return Ok(());
            }
            tokio::time::sleep(REWATCH_DELAY).await;
        }
    }

    /// Moves this node to the next member, for a fault that no request shows.
    pub fn leave_member(&self, cause: &str) {
        self.members.blame(&self.members.current(), Fault::new(Kind::Unknown, cause));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(20), ..Default::default() })]

        /// The watch begins with revision 1, which was seen, and its fragments end anywhere.
        #[test]
        fn fragments_give_each_new_revision_whole_and_once(
            sizes in prop::collection::vec(1..4usize, 1..8),
            fragment in 1..6usize,
        ) {
            let sent: Vec<i64> = sizes.iter().zip(1..).flat_map(|(&size, revision)| vec![revision; size]).collect();
            let mut revisions = Revisions { last: 1, unfinished: Vec::new() };
            let mut given = Vec::new();
            for (index, part) in sent.chunks(fragment).enumerate() {
                let changes = part.iter().map(|&modified| KeyValue { key: "k".into(), value: None, modified });
                let is_fragment = (index + 1) * fragment < sent.len();
                given.extend(revisions.add(changes, is_fragment).iter().map(|change| change.modified));
                let expected = sent.iter().copied().filter(|revision| (2..=revisions.last).contains(revision));
                prop_assert_eq!(&given, &expected.collect::<Vec<_>>());
            }
            prop_assert_eq!(revisions.last, sizes.len() as i64);
        }
    }
}
