//! The storage that one upload or one build takes while it is under way.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use airlock_common::config::Config;
use airlock_common::error::{Error, Result, error};
use airlock_common::locks::lock;
use airlock_common::units;

use super::cache::Cache;
use crate::account::{Allocation, RETRY_AFTER, Resource};

/// Room is reserved in multiples of this, so that most writes don't ask the ledger.
const STEP: u64 = 256 << 10;

/// Charges bytes to an owner before they are written. When it is dropped, the files that it has pinned count as
/// the cache's, and the rest must be gone or counted elsewhere.
pub struct Budget {
    cache: Arc<Cache>,
    config: Config,
    pinned: Mutex<HashSet<String>>,
    room: Mutex<Room>,
}

struct Room {
    allocation: Allocation,
    reserved: u64,
    charged: u64,
    /// After one refusal, nothing more is charged.
    refusal: Option<Error>,
}

impl Budget {
    pub(crate) fn new(cache: Arc<Cache>, config: Config) -> Self {
        let room = Room {
            allocation: cache.ledger.node_allocation(&cache.owner),
            reserved: 0,
            charged: 0,
            refusal: None,
        };
        Self { cache, config, pinned: Mutex::default(), room: Mutex::new(room) }
    }

    pub fn charge(&self, bytes: u64) -> Result<()> {
        let room = &mut *lock(&self.room);
        if let Some(refusal) = &room.refusal {
            return Err(refusal.clone());
        }
        room.charged = room.charged.saturating_add(bytes);
        let more = room.charged.div_ceil(STEP).saturating_mul(STEP) - room.reserved;
        if more > 0 {
            let grown = room.allocation.grow(&self.config, Resource::Storage, more);
            grown.inspect_err(|refusal| room.refusal = Some(refusal.clone()))?;
            room.reserved += more;
            self.cache.unfinished_bytes.fetch_add(more, SeqCst);
        }
        Ok(())
    }

    /// As [`Self::charge`], but the refusal says to wait if the owner's other budgets are all that is in the way.
    pub fn charge_or_advise_waiting(&self, bytes: u64) -> Result<()> {
        let Cache { owner, ledger, unfinished_bytes, .. } = &*self.cache;
        self.charge(bytes).map_err(|refusal| {
            let room = lock(&self.room);
            let unfinished = unfinished_bytes.load(SeqCst);
            let others = unfinished - room.reserved;
            let alone = ledger.used(owner, Resource::Storage).saturating_sub(unfinished);
            let max = Resource::Storage.limit(&self.config.quota_of(owner)).unwrap_or(u64::MAX);
            if others == 0 || alone.saturating_add(room.charged) > max {
                return refusal;
            }
            let [max, others] = [max, others].map(units::size);
            error!(
                Exhausted,
                "this key's quota for storage is {max}, and its other uploads and builds hold {others} of it"
            )
            .with_retry_after(RETRY_AFTER)
        })
    }

    pub(super) fn refusal(&self) -> Option<Error> {
        lock(&self.room).refusal.clone()
    }

    /// Returns the path of one of the cache's files, which is not evicted from now on. It need not exist yet.
    pub fn pin(&self, name: &str) -> PathBuf {
        if lock(&self.pinned).insert(name.into()) {
            self.cache.pin(name);
        }
        self.cache.folder.join(name)
    }

    pub fn unpin_all(&self) {
        self.cache.unpin(std::mem::take(&mut *lock(&self.pinned)));
    }
}

impl airlock_image::Budget for Budget {
    /// A pull asks from a single-threaded runtime of its own, where an eviction's `block_in_place` would panic.
    fn allows(&self, bytes: u64) -> bool {
        std::thread::scope(|scope| scope.spawn(|| self.charge(bytes).is_ok()).join().unwrap_or(false))
    }

    fn uses(&self, name: &str) {
        self.pin(name);
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.unpin_all();
        self.cache.unfinished_bytes.fetch_sub(lock(&self.room).reserved, SeqCst);
    }
}

#[test]
fn the_least_recently_used_file_gives_way_and_a_pinned_one_never_does() {
    use airlock_common::home::Home;
    use airlock_common::units::MIB;

    let folder = tempfile::tempdir().unwrap();
    let home = Home::at(folder.path()).unwrap();
    let config: Config = toml::from_str("quota.default.storage = '3500K'").unwrap();
    let ledger = crate::account::Ledger::default();
    let caches = super::cache::Caches::load(&home, &ledger);
    ledger.add_meter(&caches);
    let budget = |owner| Budget::new(caches.of(owner), config.clone());
    let store = |owner, name| {
        let budget = budget(owner);
        budget.charge(MIB).unwrap();
        std::fs::create_dir_all(&budget.cache.folder).unwrap();
        std::fs::write(budget.pin(name), vec![1; MIB as usize]).unwrap();
    };
    let cache = caches.of("a");
    let present = || ["1", "2", "3", "4"].map(|name| cache.folder.join(name).exists());
    store("b", "1");
    ["1", "2", "3"].into_iter().for_each(|name| store("a", name));
    assert!(cache.touch("1") && !cache.touch("4"));
    store("a", "4");
    assert_eq!(present(), [true, false, true, true]);

    let build = budget("a");
    build.pin("3");
    assert!(budget("a").charge(3 * MIB).is_err());
    assert_eq!(present(), [true, false, true, true], "an eviction that could not help removes nothing");
    build.charge(2 * MIB).unwrap();
    assert_eq!(present(), [false, false, true, false]);
    assert!(budget("a").charge_or_advise_waiting(MIB).unwrap_err().retry_after().is_some());
    assert!(budget("a").charge_or_advise_waiting(3 * MIB).unwrap_err().retry_after().is_none());
    assert!(build.charge(MIB).is_err() && build.charge(0).is_err() && present()[2]);
    drop(build);

    let reloaded = super::cache::Caches::load(&home, &ledger);
    for owner in ["a", "b"] {
        assert_eq!(ledger.used(owner, Resource::Storage), MIB);
        assert_eq!(crate::account::Meter::measure(&*reloaded, owner, Resource::Storage), MIB);
    }
}
