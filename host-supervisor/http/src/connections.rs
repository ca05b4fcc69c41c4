//! Keeps any one party from taking all of a listener's connections.
//!
//! A listener never stops accepting. When it is full, the oldest connection of the party that has the most is
//! closed. A connection is anonymous until a request on it shows a credential, and those have a lower bound.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use airlock_common::locks::lock;
use tokio::sync::Notify;

const MAX_CONNECTIONS: usize = 16_384;
const MAX_ANONYMOUS: usize = 2048;

/// `None` stands for all anonymous clients.
type Party = Option<String>;

#[derive(Default)]
struct Table {
    /// Each party's connections, oldest first, with what closes them.
    parties: HashMap<Party, BTreeMap<u64, Arc<Notify>>>,
    len: usize,
    last_id: u64,
}

impl Table {
    fn insert(&mut self, party: Party, id: u64, close: Arc<Notify>) {
        self.parties.entry(party).or_default().insert(id, close);
        self.len += 1;
    }

    fn remove(&mut self, party: &Party, id: u64) -> Option<Arc<Notify>> {
        let own = self.parties.get_mut(party)?;
        let close = own.remove(&id)?;
        if own.is_empty() {
            self.parties.remove(party);
        }
        self.len -= 1;
        Some(close)
    }

    /// Makes room for one more, if there is none.
    fn make_room(&mut self) -> Option<()> {
        let (party, own) = match self.parties.get_key_value(&None) {
            Some(anonymous) if anonymous.1.len() >= MAX_ANONYMOUS => anonymous,
            _ if self.len >= MAX_CONNECTIONS => self.parties.iter().max_by_key(|(_, own)| own.len())?,
            _ => return None,
        };
        let oldest = *own.keys().next()?;
        let party = party.clone();
        self.remove(&party, oldest).map(|close| close.notify_one())
    }
}

#[derive(Default)]
pub(crate) struct Connections(Arc<Mutex<Table>>);

impl Connections {
    pub fn add(&self, peer: SocketAddr) -> Arc<Connection> {
        let close = Arc::<Notify>::default();
        let mut table = lock(&self.0);
        table.make_room();
        table.last_id += 1;
        let id = table.last_id;
        table.insert(None, id, close.clone());
        Arc::new(Connection { peer, id, party: Mutex::default(), close, table: self.0.clone() })
    }
}

/// Each request has its connection among its extensions, in an `Arc`.
pub struct Connection {
    pub peer: SocketAddr,
    id: u64,
    party: Mutex<Party>,
    close: Arc<Notify>,
    table: Arc<Mutex<Table>>,
}

impl Connection {
    /// Counts the connection as this party's from now on.
    pub fn identify(&self, name: &str) {
        let mut party = lock(&self.party);
        if party.as_deref() == Some(name) {
            return;
        }
        let mut table = lock(&self.table);
        if let Some(close) = table.remove(&party, self.id) {
            *party = Some(name.into());
            table.insert(party.clone(), self.id, close);
        }
    }

    /// Waits until the connection must make room for another.
    pub(crate) async fn evicted(&self) {
        self.close.notified().await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        lock(&self.table).remove(&lock(&self.party), self.id);
    }
}

#[test]
fn only_the_party_with_the_most_loses_connections() {
    let connections = Connections::default();
    let add = |party: Option<&str>, count: usize| -> Vec<_> {
        let one = |_| {
            let connection = connections.add(([127, 0, 0, 1], 0).into());
            party.into_iter().for_each(|name| connection.identify(name));
            connection
        };
        (0..count).map(one).collect()
    };
    let held = |party: Option<&str>| lock(&connections.0).parties[&party.map(String::from)].len();
    let all = [add(Some("modest"), 10), add(Some("greedy"), MAX_CONNECTIONS), add(None, 2 * MAX_ANONYMOUS)];
    assert_eq!(
        [Some("modest"), Some("greedy"), None].map(held),
        [10, MAX_CONNECTIONS - MAX_ANONYMOUS - 10, MAX_ANONYMOUS]
    );
    drop(all);
    let table = lock(&connections.0);
    assert!(table.len == 0 && table.parties.is_empty());
}
