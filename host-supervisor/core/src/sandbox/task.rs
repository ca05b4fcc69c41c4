//! The task that owns one sandbox.
//!
//! Only this task changes the sandbox's record, its files and its VM. It takes one event at a time, and finishes
//! it before the next, so no two changes race and none is left half done by a caller that hangs up. An event is
//! one of these, in order of priority:
//!
//! 1. The VMM exits.
//! 2. The sandbox's time is up, which becomes a `Remove` or a `Suspend`.
//! 3. The agent stops answering pings, begins again, or reports a wrong time; or a stall begins or ends.
//! 4. A [`Request`] comes from a handle.
//! 5. The guest sends a request that matches `checkpoint_on`, unless the sandbox is held.
//! 6. Nobody has used the guest for the idle time, which becomes a `Pause` that wakes.
//!
//! Every request, the task's own included, first passes the pure [`decide`].
//!
//! ```text
//!                                create, fork
//!                                     v
//!   +--------+  Pause, Suspend   +---------+   no answer to a ping   +------+
//!   | Paused | <---------------- | Running | ----------------------> | Hung |
//!   |        | ----------------> |         | <---------------------- |      |
//!   +--------+  Resume, or Wake  +---------+  an answer, cold Resume +------+
//!               if the pause       |     ^                              |
//!               wakes      the VMM |     | cold                         |
//!                            exits v     | Resume                       |
//!                                +---------+       the VMM exits        |
//!                                |  Lost   | <--------------------------+
//!                                +---------+
//! ```
//!
//! `Rollback` and a cold `Resize` lead from any state to Running, and `Snapshot` changes none. `Remove`, `Evict` and `HandOver` end
//! the task. Hung is not stored, and such a sandbox can be paused like a running one. Nor is Stalled, which every
//! sandbox with a VM is while the host's disk is full.
//!
//! A change happens in three steps. Its files are written and synced under new names; [`SandboxTask::commit`]
//! stores the record that names them, which is the point of no return; and then the old VM and files go. A
//! failure before the commit leaves the sandbox as it was, and after a crash the record decides.
//!
//! Commands and file transfers don't pass through the task. A handle takes the guest from [`GuestAccess`], and
//! queues a `Wake` only if it is not there. So the task hides the guest while it replaces the VM, and publishes
//! it again after each event.
//!
//! The longer steps are in `save` (pause, snapshot), `restore` (resume, rollback), `rewind`, `resize`,
//! `health`, `idle` and `migration`.

use std::fs::File;
use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::error::{Result, error};
use airlock_common::home::{Folder, Home};
use airlock_common::refusal::{HUNG_CAUSE, Refusal, STALLED_CAUSE};
use airlock_common::{crash, files, units};
use airlock_egress::{Egress, Rules};
use airlock_protocol::guest::WakeRequest;
use airlock_vmm::Vm;
use tokio::sync::{SetOnce, mpsc, watch};
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::{Instrument, Span};

use super::decision::{Reason, Status, Verdict, decide};
use super::health::{Health, PING_INTERVAL, Pings};
use super::hooks::Hooks;
use super::idle::hide_guest_when_idle;
use super::request::{Envelope, Reply, Request};
use super::view::{GuestAccess, View, not_running, removed};
use crate::account::{Allocation, Usage, disk_is_full, has_room_to_spare};
use crate::disk_guard::DiskGuard;
use crate::guest::{Follower, Series};
use crate::history::Recorder;
use crate::launcher::{Launcher, RestoreOptions};
use crate::layout::disk_path;
use crate::live_vm::LiveVm;
use crate::monitor::Monitor;
use crate::records::{SandboxRecord, State, with_idempotency_key};
use crate::remote::RemoteStorage;
use crate::snapshot::Snapshots;
use crate::store::Store;
use crate::{image, integrity};

/// This keeps a short idle time from trying a full disk again and again.
const BACKOFF_AFTER_FAILED_PAUSE: Duration = Duration::from_secs(60);

/// What every sandbox's task works with.
pub struct Dependencies {
    pub home: Home,
    pub store: Arc<Store>,
    pub launcher: Arc<Launcher>,
    pub snapshots: Arc<Snapshots>,
    pub monitor: Arc<Monitor>,
    pub storage: Option<Arc<dyn RemoteStorage>>,
    pub disk_guard: Arc<DiskGuard>,
}

/// What one sandbox's task starts from.
pub struct Initial {
    pub record: SandboxRecord,
    pub live: Option<LiveVm>,
    pub egress: Arc<Egress>,
    pub hooks: Hooks,
    pub allocation: Allocation,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Template,
    Fork,
    /// An earlier supervisor or another node left the record. Any VM may be in the middle of a snapshot.
    Record,
}

pub struct SandboxTask {
    pub(super) deps: Arc<Dependencies>,
    pub(super) record: SandboxRecord,
    pub(super) live: Option<LiveVm>,
    /// A rollback has cut this VM off, and it is destroyed once the caller has the reply.
    pub(super) replaced_vm: Option<Vm>,
    pub(super) egress: Arc<Egress>,
    pub(super) recorder: Arc<Recorder>,
    pub(super) samples: Series,
    pub(super) allocation: Allocation,
    pub(super) view: watch::Sender<View>,
    pub(super) access: watch::Sender<GuestAccess>,
    /// This is set once the sandbox is another node's.
    pub(super) evicted: Arc<SetOnce<()>>,
    origin: Origin,
    pings: Pings,
    is_stalled: bool,
    /// Nothing of the sandbox is left on this host.
    is_gone: bool,
}

impl SandboxTask {
    /// Also returns the queue of the guest's matching requests, for `run`.
    pub(super) fn new(deps: Arc<Dependencies>, initial: Initial) -> (Self, mpsc::Receiver<Envelope>) {
        let Initial { record, live, egress, hooks: Hooks { recorder, triggers }, mut allocation, origin } =
            initial;
        allocation.set(Usage::of(record.setup.machine, live.is_some()));
        let view = watch::Sender::new(View::new(&record, live.as_ref(), false));
        // An adopted guest is shown only once it has been woken.
        let guest = live.as_ref().filter(|_| origin != Origin::Record).map(|live| live.guest.clone());
        let access = watch::Sender::new(GuestAccess { guest, users: 0 });
        let mut task = Self {
            deps,
            record,
            live,
            replaced_vm: None,
            egress,
            recorder,
            samples: Series::default(),
            allocation,
            view,
            access,
            evicted: Arc::default(),
            origin,
            pings: Pings::new(),
            is_stalled: false,
            is_gone: false,
        };
        if origin != Origin::Record {
            task.follow_guest(origin == Origin::Fork);
        }
        (task, triggers)
    }

    pub(super) async fn run(
        mut self,
        mut inbox: mpsc::Receiver<Envelope>,
        mut triggers: mpsc::Receiver<Envelope>,
    ) {
        if self.origin == Origin::Record {
            let recorder = self.recorder.clone();
            let _ = tokio::task::spawn_blocking(move || recorder.recall_commands()).await;
            let span = self.span(&Span::none());
            self.adopt().instrument(span).await;
            self.publish();
        }
        let mut backoff = Duration::ZERO;
        let mut backoff_ends_ms = 0;
        loop {
            let idle_ms = self.record.setup.idle_pause_ms.filter(|_| self.live.is_some());
            let idle_time = idle_ms.map(|ms| Duration::from_millis(ms).max(backoff));
            let expiry = self.record.expires_ms.map(|ms| ms.max(backoff_ends_ms));
            let own_span = Span::none();
            let is_disk_full = self.deps.disk_guard.subscribe();
            let (request, reply, caller) = tokio::select! {
                biased;
                Some(cause) = async { Some(self.live.as_ref()?.vm.exited().await) } => {
                    let span = self.span(&own_span);
                    self.mark_lost(cause).instrument(span).await;
                    continue;
                }
                () = sleep_until(expiry) => (self.request_at_expiry(), None, own_span),
                health = self.pings.next_change(&self.deps.home, self.live.as_ref(), is_disk_full, self.is_stalled) => {
                    let span = self.span(&own_span);
                    Box::pin(self.handle_health(health)).instrument(span).await;
                    continue;
                }
                envelope = inbox.recv() => match envelope {
                    Some(Envelope { request, reply, span }) => (request, Some(reply), span),
                    None => return,
                },
                Some(Envelope { request, reply, span }) = triggers.recv(), if !self.record.is_held => {
                    if reply.is_closed() {
                        continue;
                    }
                    (request, Some(reply), span)
                }
                () = hide_guest_when_idle(&self.access, idle_time, self.record.setup.idle_cpu_percent) => {
                    (Request::Pause { wakes: true }, None, own_span)
                }
            };
            let span = self.span(&caller);
            let is_triggered = matches!(request, Request::CheckpointFor { .. });
            // The box keeps the long steps' state out of an idle task's memory.
            let outcome = Box::pin(self.handle(request)).instrument(span.clone()).await;
            self.publish();
            if self.is_gone {
                inbox.close();
                self.allocation.set(Usage::default());
            }
            if let Err(error) = &outcome {
                tracing::info!(parent: &span, sandbox = self.record.id, "{error}");
            }
            let has_new_turn = is_triggered && outcome.is_ok();
            let has_own_request_failed = outcome.is_err() && reply.is_none();
            backoff = if has_own_request_failed { BACKOFF_AFTER_FAILED_PAUSE } else { Duration::ZERO };
            if has_own_request_failed && self.record.timeout_policy.is_some() {
                backoff_ends_ms = units::now_ms() + units::millis(backoff);
            }
            if let Some(reply) = reply {
                let _ = reply.send(outcome);
            }
            if self.is_gone {
                return;
            }
            if has_new_turn {
                // The checkpoint is also from before those that came meanwhile, so they go out with the first.
                (0..triggers.len()).for_each(|_| drop(triggers.try_recv()));
                Box::pin(self.prune_checkpoints()).await;
            }
            Box::pin(self.clean_up_after_rollback()).await;
        }
    }

    fn span(&self, caller: &Span) -> Span {
        tracing::info_span!(parent: caller, "sandbox", id = self.record.id)
    }

    fn request_at_expiry(&self) -> Request {
        match self.record.timeout_policy {
            Some(policy) if policy.pauses && !policy.is_suspended => {
                Request::Suspend { keep_memory: policy.keeps_memory }
            }
            _ => Request::Remove,
        }
    }

    async fn handle(&mut self, request: Request) -> Reply {
        let is_hung = self.live.as_ref().is_some_and(|live| live.guest.is_hung());
        match decide(Status::new(&self.record, is_hung), &request) {
            Verdict::Do => {}
            Verdict::KillThenDo => {
                self.check_disk_not_full()?;
                integrity::check_image(&self.deps.home, &self.record.setup.image, &image::FILES)?;
                if let Request::Resize(options) = request {
                    self.claim_size(options, &Config::load(&self.deps.home)?)?;
                }
                self.mark_lost("it hung, and was ended for a cold boot".into()).await
            }
            Verdict::Needless => return Ok(None),
            Verdict::Refuse(Reason::NotRunning) => return Err(not_running(&self.record)),
            Verdict::Refuse(Reason::NotPaused) => {
                return Err(error!(Refused, "sandbox {} is not paused", self.record.id));
            }
        }
        if !request.changes_only_record() {
            self.pings.cancel().await;
        }
        if matches!(
            request,
            Request::Wake
                | Request::Resume(_)
                | Request::Resize(_)
                | Request::Snapshot(_)
                | Request::Rollback { .. }
        ) {
            self.check_disk_not_full()?;
            self.download_files().await?;
        }
        if let Some(follower) = self.live.as_ref().and_then(|live| live.follower.as_ref()) {
            follower.catch_up().await;
        }
        match request {
            Request::Wake => self.resume(RestoreOptions::default()).await?,
            Request::Pause { wakes } => self.pause(wakes).await?,
            Request::Suspend { keep_memory } => self.suspend(keep_memory).await?,
            Request::Resume(options) => {
                if self.live.is_none() {
                    self.resume(options).await?;
                }
                self.release().await?
            }
            Request::Release => self.release().await?,
            Request::Resize(options) => self.resize(options).await?,
            Request::Snapshot(keep_as) => return self.snapshot(keep_as, None).await.map(Some),
            Request::CheckpointFor { trigger } => self.checkpoint_for(trigger).await?,
            Request::Rollback { checkpoint, options, hold } => {
                self.roll_back(&checkpoint, options, hold).await?
            }
            Request::Remove => self.remove().await?,
            Request::SetEgress(update) => {
                let rules = self.egress.updated_rules(&self.record.setup.egress, update)?;
                self.commit_with_rules(self.record.clone(), rules).await?
            }
            Request::SetEgressWithinQuota(update) => {
                let mut next = self.record.clone();
                let rules = self.egress.updated_rules(&next.setup.egress, update)?;
                next.setup.egress = rules.clone();
                let _room = self.deps.store.reserve(&next)?;
                self.commit_with_rules(next, rules).await?
            }
            Request::ReplaceNetwork { rules, notes } => {
                let notes = with_idempotency_key(notes, self.record.idempotency_key());
                let mut next = SandboxRecord { notes, ..self.record.clone() };
                next.setup.egress = rules.clone();
                let _room = self.deps.store.reserve(&next)?;
                self.commit_with_rules(next, rules).await?
            }
            Request::SetExpiry { unix_ms, may_shorten } => {
                self.deps.store.check_write_rate(&self.record.owner)?;
                let expires_ms = self.record.expires_ms.filter(|_| !may_shorten).max(Some(unix_ms));
                self.commit(SandboxRecord { expires_ms, ..self.record.clone() }).await?
            }
            Request::SetRetention { ms } => self.set_retention(ms).await?,
            Request::MakeEphemeral => {
                self.commit(SandboxRecord { ephemeral: true, ..self.record.clone() }).await?
            }
            Request::RewriteRecord => self.commit(self.record.clone()).await?,
            Request::Barrier => {}
            Request::HandOver { to, .. } => self.hand_over(&to).await?,
            Request::Evict => self.destroy("evicted", "another node has taken it").await?,
        }
        Ok(None)
    }

    /// A snapshot or a restore would let a stalled guest run.
    pub(super) fn check_disk_not_full(&self) -> Result<()> {
        if self.deps.disk_guard.is_full() { Err(disk_is_full()) } else { Ok(()) }
    }

    /// A hung VM is left running: it may only be starved, and its memory can't be had back.
    async fn handle_health(&mut self, health: Health) {
        let Some(LiveVm { guest, .. }) = &self.live else { return };
        match health {
            Health::Answering => {
                guest.release();
                self.emit_event("answering", "");
            }
            Health::WrongClock => {
                // A wake also thaws, so only this task may send one. The next ping shows whether it worked.
                let _ = guest.wake(Default::default(), PING_INTERVAL).await;
                return;
            }
            Health::Hung => {
                guest.mark_hung(Refusal::Hung { id: self.record.id.clone() }.into_error());
                self.emit_event("hung", HUNG_CAUSE);
            }
            Health::Halted(cause) => self.mark_lost(cause).await,
            Health::Stalled(is_stalled) => {
                self.is_stalled = is_stalled;
                match is_stalled {
                    true => self.emit_event("stalled", STALLED_CAUSE),
                    false => self.emit_event("continued", ""),
                }
            }
        }
        self.publish();
    }

    /// Shows the state to the handles, and lets them use the guest.
    pub(super) fn publish(&mut self) {
        self.follow_guest(true);
        self.is_stalled &= self.live.is_some();
        self.allocation.set(Usage::of(self.record.setup.machine, self.live.is_some()));
        self.view.send_replace(View::new(&self.record, self.live.as_ref(), self.is_stalled));
        self.access.send_modify(|access| access.guest = self.live.as_ref().map(|live| live.guest.clone()));
    }

    /// From now on, what the VM does goes into the history.
    fn follow_guest(&mut self, is_restored: bool) {
        if let Some(LiveVm { guest, follower: follower @ None, .. }) = &mut self.live {
            guest.keep_samples(self.record.setup.machine.cpus, self.samples.clone());
            *follower =
                Some(Follower::start(guest, &self.recorder, is_restored, self.record.setup.trace_commands));
        }
    }

    /// New requests for the guest queue behind what is being done, until the next `publish`.
    pub(super) fn hide_guest(&self) {
        self.access.send_modify(|access| access.guest = None);
    }

    pub(super) fn emit_event(&self, kind: &'static str, detail: &str) {
        self.deps.monitor.emit_event(kind, &self.record, detail);
        self.recorder.event(kind, detail);
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.deps.home.entry(Folder::Sandboxes, &self.record.id)
    }

    /// The point of no return of a change: once this succeeds, the next supervisor would see it too.
    pub(super) async fn commit(&mut self, mut record: SandboxRecord) -> Result<()> {
        self.keep_newer_upload(&mut record);
        let store = &self.deps.store;
        store.put_always(&[&record]).await?;
        if let Err(error) = store.sync() {
            let _ = store.put_always(&[&self.record]).await;
            return Err(error);
        }
        self.record = record;
        Ok(())
    }

    async fn commit_with_rules(&mut self, mut next: SandboxRecord, rules: Rules) -> Result<()> {
        let has_new_rules = rules != self.record.setup.egress;
        let has_new_variables = rules.placeholders().ne(self.record.setup.egress.placeholders());
        next.setup.egress = rules;
        self.commit(next).await?;
        if has_new_rules {
            self.recorder.rules(&self.record.setup.egress);
            self.egress.set_rules(self.record.setup.egress.clone());
        }
        // A guest that misses the new placeholders gets them with its next identity.
        if let Some(live) = self.live.as_ref().filter(|_| has_new_variables) {
            let environment = Some(self.record.setup.environment());
            let _ =
                live.guest.wake(WakeRequest { environment, ..WakeRequest::default() }, PING_INTERVAL).await;
        }
        Ok(())
    }

    async fn set_retention(&mut self, retention_ms: Option<u64>) -> Result<()> {
        self.deps.store.check_write_rate(&self.record.owner)?;
        let mut next = self.record.clone();
        next.timeout_policy.get_or_insert_default().retention_ms = retention_ms;
        if next.is_suspended() {
            next.expires_ms = retention_ms.map(|ms| units::now_ms() + ms);
        }
        self.commit(next).await
    }

    pub(super) async fn mark_lost(&mut self, cause: String) {
        self.emit_event("lost", &cause);
        self.hide_guest();
        self.record.state = State::Lost { cause };
        let guest = match self.live.take() {
            Some(live) => Some(live.destroy().await),
            None => None,
        };
        self.publish();
        // The guest is closed only now, so that a caller who gets the error finds the sandbox lost.
        if let Some(guest) = guest {
            guest.close(not_running(&self.record));
        }
        if self.commit(self.record.clone()).await.is_err()
            && let Err(error) = self.deps.store.put_local(&self.record).await
        {
            tracing::warn!(sandbox = self.record.id, "{error}");
        }
    }

    async fn remove(&mut self) -> Result<()> {
        if self.record.placement.is_some() {
            // Otherwise the cluster might bring it back from the bucket.
            self.deps.store.delete(&self.record).await?;
        }
        let outcome = self.destroy("removed", "").await;
        self.remove_checkpoints(self.deps.snapshots.automatic(&self.record.id)).await;
        outcome
    }

    /// The disk goes first: that needs no free space, and tells the next supervisor to finish the job.
    pub(super) async fn destroy(&mut self, event: &'static str, detail: &str) -> Result<()> {
        self.is_gone = true;
        self.hide_guest();
        let folder = self.folder();
        let mut open_files = Vec::new();
        block_in_place(|| {
            // While a file is open, removing it takes no time.
            files::walk(&folder, &mut |path, _| open_files.extend(File::open(path)));
            let _ = std::fs::remove_file(disk_path(&self.deps.home, &self.record));
        });
        crash::point("remove.begun");
        let vm = match self.live.take() {
            Some(live) => Some(live.kill(removed(&self.record.id)).await),
            None => None,
        };
        crash::point("remove.killed");
        self.egress.audit.close();
        block_in_place(|| files::discard(&folder));
        let Dependencies { home, launcher, .. } = &*self.deps;
        let freed = launcher.reaper.add(vm, open_files).await;
        // On a full host, the caller's next request needs the room.
        if !has_room_to_spare(home, &Config::load(home).unwrap_or_default().limits) {
            freed.wait().await;
        }
        self.emit_event(event, detail);
        self.deps.store.delete_local(&self.record).await
    }
}

/// Waits by the wall clock, which unlike a timer goes on while the host sleeps.
async fn sleep_until(unix_ms: Option<u64>) {
    let Some(unix_ms) = unix_ms else { return pending().await };
    while let left @ 1.. = unix_ms.saturating_sub(units::now_ms()) {
        sleep(Duration::from_millis(left.min(60_000))).await;
    }
}
