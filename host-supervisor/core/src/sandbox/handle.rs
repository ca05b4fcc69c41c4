//! The handle by which the rest of the core, and the front ends, reach a sandbox.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::error::{Result, error};
use airlock_common::ids::Named;
use airlock_common::refusal::Refusal;
use airlock_common::units;
use airlock_egress::{Egress, Rules};
use tokio::sync::{SetOnce, mpsc, oneshot, watch};

use super::request::{Envelope, Reply, Request};
use super::task::{Dependencies, Initial, SandboxTask};
use super::view::{GuestAccess, View, not_running, removed};
use crate::account::RETRY_AFTER;
use crate::disk_guard::DiskGuard;
use crate::guest::{Guest, Series};
use crate::records::SandboxRecord;
use crate::snapshot::Snapshot;

const QUEUE: usize = 64;
/// How long a removal waits behind other requests before it kills the VM that they wait on.
const REMOVAL_GRACE: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Sandbox {
    id: String,
    name: String,
    pub egress: Arc<Egress>,
    pub(super) samples: Series,
    disk_guard: Arc<DiskGuard>,
    requests: mpsc::Sender<Envelope>,
    view: watch::Receiver<View>,
    access: watch::Sender<GuestAccess>,
    evicted: Arc<SetOnce<()>>,
}

impl Sandbox {
    /// Returns the handle, and the task to spawn, which ends when the sandbox is removed.
    pub(crate) fn new(dependencies: Arc<Dependencies>, initial: Initial) -> (Self, impl Future<Output = ()>) {
        let (requests, inbox) = mpsc::channel(QUEUE);
        let (task, triggers) = SandboxTask::new(dependencies, initial);
        let sandbox = Self {
            id: task.record.id.clone(),
            name: task.record.name.clone(),
            egress: task.egress.clone(),
            samples: task.samples.clone(),
            disk_guard: task.deps.disk_guard.clone(),
            requests,
            view: task.view.subscribe(),
            access: task.access.clone(),
            evicted: task.evicted.clone(),
        };
        (sandbox, task.run(inbox, triggers))
    }

    pub fn view(&self) -> View {
        self.view.borrow().clone()
    }

    /// Reads the record without copying it.
    pub fn with_record<T>(&self, read: impl FnOnce(&SandboxRecord) -> T) -> T {
        read(&self.view.borrow().record)
    }

    /// Destroys this node's copy. The VM ends at once, whatever its task is busy with.
    pub async fn evict(&self) {
        self.egress.set_rules(Rules::default());
        self.view.borrow().kill_switch.trigger();
        let _ = self.evicted.set(());
        let _ = self.request(Request::Evict).await;
    }

    pub fn owner(&self) -> String {
        self.view.borrow().record.owner.clone()
    }

    pub fn is_removed(&self) -> bool {
        self.requests.is_closed()
    }

    pub async fn removed(&self) {
        self.requests.closed().await;
    }

    /// Requests are done one at a time, in order, and to their end even if the caller goes away.
    async fn send(&self, request: Request) -> Reply {
        let (reply, outcome) = oneshot::channel();
        let envelope = Envelope { request, reply, span: tracing::Span::current() };
        self.requests.send(envelope).await.map_err(|_| removed(&self.id))?;
        outcome.await.map_err(|_| removed(&self.id))?
    }

    pub async fn request(&self, request: Request) -> Result<()> {
        let is_removal = matches!(request, Request::Remove);
        let mut sending = std::pin::pin!(self.send(request));
        loop {
            tokio::select! {
                outcome = &mut sending => return outcome.map(drop),
                () = tokio::time::sleep(REMOVAL_GRACE), if is_removal => self.view.borrow().kill_switch.trigger(),
            }
        }
    }

    /// The sandbox's time is up `ttl_ms` from now, unless it had longer and `may_shorten` is false.
    pub async fn set_timeout(&self, ttl_ms: u64, may_shorten: bool) -> Result<()> {
        let unix_ms = units::now_ms() + ttl_ms;
        if !may_shorten && self.with_record(|record| record.expires_ms >= Some(unix_ms)) {
            return Ok(());
        }
        self.request(Request::SetExpiry { unix_ms, may_shorten }).await
    }

    pub async fn snapshot(&self, keep_as: Option<String>) -> Result<Arc<Snapshot>> {
        self.send(Request::Snapshot(keep_as)).await?.ok_or_else(|| error!(Other, "no snapshot was taken"))
    }

    /// Lets the sandbox go on, if it is held.
    pub async fn release(&self) -> Result<()> {
        if self.with_record(|record| record.is_held) { self.request(Request::Release).await } else { Ok(()) }
    }

    /// Requests that are under way wait out a stall, but a new one is told of it.
    fn check_not_stalled(&self) -> Result<()> {
        let is_stalled = self.view.borrow().is_stalled;
        if is_stalled && self.disk_guard.is_full() {
            return Err(Refusal::Stalled { id: self.id.clone() }.into_error().with_retry_after(RETRY_AFTER));
        }
        Ok(())
    }

    /// Returns the guest, woken if it is only idle. It won't idle again while the result is held.
    pub async fn guest(&self) -> Result<GuestHandle> {
        self.egress.check_fence()?;
        self.check_not_stalled()?;
        self.access.send_modify(|access| access.users += 1);
        let in_use = UseGuard(self.access.clone());
        loop {
            let guest = self.access.borrow().guest.clone();
            match guest {
                Some(guest) => return Ok(GuestHandle { guest, _in_use: Some(in_use) }),
                None => self.request(Request::Wake).await?,
            }
        }
    }

    /// Returns the guest for monitoring, which must neither wake it nor keep it awake.
    pub async fn guest_if_awake(&self) -> Result<GuestHandle> {
        self.check_not_stalled()?;
        let mut access = self.access.subscribe();
        loop {
            let guest = access.borrow_and_update().guest.clone();
            if let Some(guest) = guest {
                return Ok(GuestHandle { guest, _in_use: None });
            }
            let record = self.view().record;
            if !record.is_running() {
                return Err(not_running(&record));
            }
            // A change is under way. It may be an idle pause, which asking for the guest would undo.
            tokio::select! {
                _ = access.changed() => {}
                () = self.requests.closed() => return Err(removed(&self.id)),
            }
        }
    }
}

pub struct GuestHandle {
    guest: Arc<Guest>,
    _in_use: Option<UseGuard>,
}

struct UseGuard(watch::Sender<GuestAccess>);

impl Drop for UseGuard {
    fn drop(&mut self) {
        self.0.send_modify(|access| access.users -= 1);
    }
}

impl Deref for GuestHandle {
    type Target = Arc<Guest>;

    fn deref(&self) -> &Arc<Guest> {
        &self.guest
    }
}

impl Named for Sandbox {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        &self.name
    }
}
