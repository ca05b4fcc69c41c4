//! The task, on real files and SQLite, in the states that need no VM. The end-to-end tests have the others.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use airlock_common::error::{ErrorKind, Result, error};
use airlock_common::home::{Folder, Home};
use airlock_common::refusal::Refusal;
use airlock_common::units::now_ms;
use airlock_egress::{Egress, Gateway, Rules};
use serde_json::json;

use super::{Dependencies, Hooks, Initial, Origin, Request, Sandbox};
use crate::account::{Ledger, Resource};
use crate::disk_guard::DiskGuard;
use crate::fixtures;
use crate::history::History;
use crate::launcher::{Launcher, RestoreOptions};
use crate::layout::disk_path;
use crate::records::{Placement, SandboxRecord, State, TimeoutPolicy};
use crate::snapshot::Snapshots;
use crate::store::{RecordStore, Row, Store};

const HOUR_MS: u64 = 3_600_000;

/// A cluster's records, which take every write until they go down.
#[derive(Default)]
struct FlakyStore {
    is_down: AtomicBool,
}

#[async_trait::async_trait]
impl RecordStore for FlakyStore {
    async fn put(&self, _: &[Row]) -> Result<()> {
        self.delete("", "").await
    }

    async fn delete(&self, _: &str, _: &str) -> Result<()> {
        if self.is_down.load(SeqCst) { Err(error!(Unavailable, "the store is down")) } else { Ok(()) }
    }

    fn all(&self, _: &str) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

struct Fixture {
    sandbox: Sandbox,
    deps: Arc<Dependencies>,
    shared: Arc<FlakyStore>,
    ledger: Ledger,
    _folder: tempfile::TempDir,
}

impl Fixture {
    /// Starts the task of a lost sandbox, as `change` leaves its record.
    async fn start(change: impl FnOnce(&mut SandboxRecord)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(folder.path()).unwrap();
        home.prepare().unwrap();
        let mut record = SandboxRecord {
            state: State::Lost { cause: "a test".into() },
            expires_ms: None,
            timeout_policy: None,
            placement: None,
            parent: None,
            ephemeral: false,
            ..fixtures::record("sandbox")
        };
        change(&mut record);
        let own_folder = home.entry(Folder::Sandboxes, &record.id);
        fs::create_dir(&own_folder).unwrap();
        fs::write(disk_path(&home, &record), "disk").unwrap();

        let shared = Arc::new(FlakyStore::default());
        let store = Arc::new(Store::open(&home).unwrap().with_shared(Some(shared.clone())));
        store.put(&record).await.unwrap();
        let gateway = Gateway::open(&home, Default::default()).unwrap();
        let deps = Arc::new(Dependencies {
            launcher: Arc::new(Launcher::new(home.clone(), b"", None)),
            snapshots: Arc::new(Snapshots::load(&home, store.clone(), None).unwrap()),
            monitor: Arc::default(),
            storage: None,
            disk_guard: DiskGuard::start(&home).unwrap(),
            store,
            home,
        });
        let ledger = Ledger::default();
        let egress = Egress::new(&gateway, &record.owner, Rules::default(), own_folder);
        let initial = Initial {
            hooks: Hooks::install(
                &egress,
                History::new(deps.home.clone(), Box::new(|_| Vec::new())),
                &record,
            ),
            egress,
            allocation: ledger.allocation(&record.owner),
            live: None,
            origin: Origin::Record,
            record,
        };
        let (sandbox, task) = Sandbox::new(deps.clone(), initial);
        tokio::spawn(task);
        Self { sandbox, deps, shared, ledger, _folder: folder }
    }

    /// Returns what the next supervisor would find after the request.
    async fn stored_after(&self, request: Request) -> SandboxRecord {
        self.sandbox.request(request).await.unwrap();
        self.deps.store.all().unwrap().remove(0)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_sandbox_refuses_use_but_can_be_checkpointed() {
    let Fixture { sandbox, _folder, .. } = Fixture::start(|_| {}).await;
    let checkpoint = sandbox.snapshot(Some("last".into())).await.unwrap();
    assert_eq!(fs::read(checkpoint.folder.join("disk")).unwrap(), b"disk");
    let lost =
        Refusal::Lost { id: sandbox.view().record.id, last_checkpoint: Some(checkpoint.record.id.clone()) };
    assert_eq!(sandbox.guest().await.err().unwrap().refusals(), std::slice::from_ref(&lost));
    assert_eq!(
        sandbox.request(Request::Resume(RestoreOptions::default())).await.unwrap_err().refusals(),
        [lost]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn expiry_removes_the_record_the_files_and_the_allocation() {
    let fixture = Fixture::start(|_| {}).await;
    assert_eq!(fixture.ledger.totals().0[Resource::Sandboxes], 1);
    fixture.sandbox.request(Request::SetExpiry { unix_ms: 1, may_shorten: true }).await.unwrap();
    assert_eq!(fixture.sandbox.request(Request::Barrier).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert!(fixture.deps.store.all::<SandboxRecord>().unwrap().is_empty());
    assert!(fixture.deps.home.ids(Folder::Sandboxes).is_empty());
    assert_eq!(fixture.ledger.totals().0[Resource::Sandboxes], 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn expiry_suspends_if_the_policy_says_so_and_then_only_retention_counts() {
    let fixture = Fixture::start(|record| {
        record.timeout_policy = Some(TimeoutPolicy { pauses: true, ..TimeoutPolicy::default() });
        record.expires_ms = Some(1);
    })
    .await;
    let record = fixture.stored_after(Request::SetExpiry { unix_ms: 2, may_shorten: true }).await;
    assert_eq!((record.is_suspended(), record.expires_ms), (true, None));
    let earliest = now_ms() + HOUR_MS;
    assert!(
        fixture.stored_after(Request::SetRetention { ms: Some(HOUR_MS) }).await.expires_ms >= Some(earliest)
    );
    fixture.sandbox.request(Request::SetRetention { ms: Some(0) }).await.unwrap();
    assert_eq!(fixture.sandbox.request(Request::Barrier).await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expiry_is_brought_forward_only_if_that_is_allowed() {
    let later = now_ms() + 2 * HOUR_MS;
    let unix_ms = later - HOUR_MS;
    let fixture = Fixture::start(|record| record.expires_ms = Some(later)).await;
    for (may_shorten, expected) in [(false, later), (true, unix_ms)] {
        let record = fixture.stored_after(Request::SetExpiry { unix_ms, may_shorten }).await;
        assert_eq!(record.expires_ms, Some(expected));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn new_notes_keep_the_idempotency_key() {
    let fixture = Fixture::start(|record| record.notes = json!({"idempotency_key": "k", "old": 1})).await;
    let request = Request::ReplaceNetwork { rules: Rules::default(), notes: json!({"new": 2}) };
    assert_eq!(fixture.stored_after(request).await.notes, json!({"new": 2, "idempotency_key": "k"}));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_that_cannot_be_recorded_does_not_happen() {
    let fixture = Fixture::start(|record| record.placement = Some(Placement::default())).await;
    fixture.shared.is_down.store(true, SeqCst);
    for request in [Request::MakeEphemeral, Request::Remove] {
        assert_eq!(fixture.sandbox.request(request).await.unwrap_err().kind(), ErrorKind::Unavailable);
    }
    let record = fixture.sandbox.view().record;
    assert!(!record.ephemeral && disk_path(&fixture.deps.home, &record).exists());
    fixture.shared.is_down.store(false, SeqCst);
    assert!(fixture.stored_after(Request::MakeEphemeral).await.ephemeral);
}
