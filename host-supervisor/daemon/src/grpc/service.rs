//! The methods of `airlock.host.v1.Supervisor`.

use std::sync::Arc;

use airlock_cluster::LocalNode;
use airlock_common::config::Config;
use airlock_common::error::{Context, Result};
use airlock_common::job::EVENT_QUEUE;
use airlock_common::task::blocking;
use airlock_common::{OPERATOR, block_store, ids, units};
use airlock_core::cluster::Cluster;
use airlock_core::history::Reading;
use airlock_core::snapshot::Snapshot;
use airlock_core::supervisor::Supervisor;
use airlock_core::tenant::Tenants;
use airlock_core::{guest, sandbox};
use airlock_protocol::guest::{Difference, Empty, FromJob, Reply, to_job, work};
use airlock_protocol::host::{self, supervisor_server};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use super::exposure::Exposure;
use super::reply::{Answer, Replies, Steps, in_steps, status, uncancellable};
use super::{console, convert, egress, follow, nodes, serve, templates, transfer, volumes};

pub struct Api {
    supervisor: Arc<Supervisor>,
    node: Option<Arc<LocalNode>>,
    tenants: Arc<Tenants>,
    exposure: Exposure,
    stop: Arc<Notify>,
}

impl Api {
    /// `stop` is notified once a shutdown has paused every sandbox.
    pub fn new(supervisor: Arc<Supervisor>, node: Option<Arc<LocalNode>>, stop: Arc<Notify>) -> Self {
        let tenants = Tenants::new(supervisor.clone(), node.clone().map(|node| node as Arc<dyn Cluster>));
        Self { supervisor, node, tenants, exposure: Exposure::default(), stop }
    }

    fn find(&self, wanted: &str) -> Result<sandbox::Sandbox, Status> {
        self.supervisor.find(wanted).map_err(status)
    }

    /// An empty name means none.
    fn find_optional(&self, wanted: &str) -> Result<Option<sandbox::Sandbox>, Status> {
        (!wanted.is_empty()).then(|| self.find(wanted)).transpose()
    }

    fn find_snapshot(&self, wanted: &str) -> Result<Arc<Snapshot>, Status> {
        self.supervisor.snapshots().find(wanted).map_err(status)
    }

    fn describe(&self, sandbox: &sandbox::Sandbox) -> host::Sandbox {
        convert::sandbox(&self.supervisor, sandbox)
    }

    async fn send(&self, wanted: &str, request: sandbox::Request) -> Answer<host::Sandbox> {
        let sandbox = self.find(wanted)?;
        sandbox.request(request).await.map_err(status)?;
        Ok(Response::new(self.describe(&sandbox)))
    }

    /// Gives a supervisor that has just started the time to join its cluster, if it has one.
    async fn joined(&self) -> Result<(), Status> {
        let Some(node) = &self.node else { return Ok(()) };
        node.joined().await.map_err(status)
    }
}

#[tonic::async_trait]
impl supervisor_server::Supervisor for Api {
    type CreateStream = Steps;
    type BuildTemplateStream = Steps;
    type ServeStream = Steps;
    type ConsoleStream = console::Messages;
    type AttachStream = Replies<FromJob>;
    type DiffStream = Replies<Difference>;
    type ExportStream = transfer::Chunks;
    type EgressLogStream = egress::Entries;
    type HistoryStream = follow::Following<host::HistoryEntry>;
    type EventsStream = follow::Following<host::Event>;

    async fn create(&self, request: Request<host::CreateRequest>) -> Answer<Steps> {
        let supervisor = self.supervisor.clone();
        let create = convert::create(request.into_inner()).map_err(status)?;
        in_steps(async move |reporter| {
            let ephemeral = create.ephemeral;
            let created = supervisor.create(create, &reporter.progress()).await;
            let was_sent = reporter.send(
                created
                    .clone()
                    .map(|sandbox| host::step::Kind::Sandbox(convert::sandbox(&supervisor, &sandbox))),
            );
            // A sandbox whose id nobody learnt would only leak.
            if let (Ok(sandbox), true) = (created, ephemeral || !was_sent) {
                reporter.closed().await;
                let _ = sandbox.request(sandbox::Request::Remove).await;
            }
        })
    }

    async fn list(&self, _: Request<host::ListRequest>) -> Answer<host::SandboxList> {
        let mut sandboxes: Vec<host::Sandbox> =
            self.supervisor.list().iter().map(|sandbox| self.describe(sandbox)).collect();
        sandboxes.sort_by_key(|sandbox| sandbox.created_unix_ms);
        Ok(Response::new(host::SandboxList { sandboxes }))
    }

    async fn inspect(&self, request: Request<host::SandboxRef>) -> Answer<host::Sandbox> {
        Ok(Response::new(self.describe(&self.find(&request.get_ref().sandbox)?)))
    }

    async fn remove(&self, request: Request<host::SandboxRef>) -> Answer<host::Sandbox> {
        self.send(&request.get_ref().sandbox, sandbox::Request::Remove).await
    }

    async fn attach(&self, request: Request<Streaming<host::AttachRequest>>) -> Answer<Self::AttachStream> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.unwrap_or_default();
        let Some(to_job::Message::Open(mut open)) = first.message.and_then(|first| first.message) else {
            return Err(Status::invalid_argument("the first message must be an Open"));
        };
        let sandbox = self.find(&first.sandbox)?;
        for id in [&mut open.job, &mut open.attachment].into_iter().filter(|id| id.is_empty()) {
            *id = ids::new();
        }
        ids::check_name(&open.job).map_err(status)?;
        if let Some(work::Kind::Command(command) | work::Kind::Service(command)) =
            open.work.as_mut().and_then(|work| work.kind.as_mut())
        {
            sandbox.view().record.setup.apply(command);
        }
        guest::check_size(&open).map_err(status)?;
        let guest = sandbox.guest().await.map_err(status)?;
        if open.work.is_none() && !open.observe {
            sandbox.release().await.map_err(status)?;
        }
        let requests = requests.map_while(|request| Some(request.ok()?.message.unwrap_or_default())).fuse();
        let (events, stream) = mpsc::channel(EVENT_QUEUE);
        tokio::spawn(async move { guest::relay(&guest, open, requests, events).await });
        Ok(Response::new(Box::pin(ReceiverStream::new(stream).map(|event| event.map_err(status)))))
    }

    async fn call(&self, request: Request<host::CallRequest>) -> Answer<Reply> {
        let host::CallRequest { sandbox, request } = request.into_inner();
        let request = request
            .filter(|request| request.kind.is_some())
            .ok_or_else(|| Status::invalid_argument("the request is empty"))?;
        guest::check_size(&request).map_err(status)?;
        let sandbox = self.find(&sandbox)?;
        let only_watches = matches!(request.kind, Some(airlock_protocol::guest::request::Kind::Stats(_)));
        let guest = if only_watches { sandbox.guest_if_awake().await } else { sandbox.guest().await }
            .map_err(status)?;
        guest.call(request).await.map(Response::new).map_err(status)
    }

    async fn pause(&self, request: Request<host::SandboxRef>) -> Answer<host::Sandbox> {
        self.send(&request.get_ref().sandbox, sandbox::Request::Pause { wakes: false }).await
    }

    async fn resume(&self, request: Request<host::ResumeRequest>) -> Answer<host::Sandbox> {
        let host::ResumeRequest { sandbox, how } = request.into_inner();
        self.send(&sandbox, sandbox::Request::Resume(convert::restore(how, None).map_err(status)?)).await
    }

    async fn resize(&self, request: Request<host::ResizeRequest>) -> Answer<host::Sandbox> {
        let host::ResizeRequest { sandbox, size, how } = request.into_inner();
        self.send(&sandbox, sandbox::Request::Resize(convert::restore(how, size).map_err(status)?)).await
    }

    async fn checkpoint(&self, request: Request<host::CheckpointRequest>) -> Answer<host::Snapshot> {
        let host::CheckpointRequest { sandbox, name, goes_with } = request.into_inner();
        let supervisor = self.supervisor.clone();
        let sandbox = self.find(&sandbox)?;
        let parent = self.find_optional(&goes_with)?;
        uncancellable(async move {
            let snapshot = sandbox.snapshot(Some(name)).await?;
            if let Some(parent) = parent {
                supervisor.remove_checkpoint_with(&snapshot, parent).await?;
            }
            Ok(convert::snapshot(&snapshot))
        })
        .await
    }

    async fn rollback(&self, request: Request<host::RollbackRequest>) -> Answer<host::Sandbox> {
        let host::RollbackRequest { sandbox, checkpoint, how } = request.into_inner();
        let supervisor = self.supervisor.clone();
        let sandbox = self.find(&sandbox)?;
        let (how, hold) = convert::restore_and_hold(how, None).map_err(status)?;
        let rolled_back = uncancellable(async move {
            supervisor.roll_back(&sandbox, &checkpoint, how, hold).await.map(|()| sandbox)
        })
        .await?;
        Ok(rolled_back.map(|sandbox| self.describe(&sandbox)))
    }

    async fn fork(&self, request: Request<host::ForkRequest>) -> Answer<host::SandboxList> {
        let supervisor = self.supervisor.clone();
        let parent = self.find_optional(&request.get_ref().goes_with)?;
        let fork = convert::fork(request.into_inner()).map_err(status)?;
        let (reply, forked) = oneshot::channel();
        tokio::spawn(
            async move {
                let children = supervisor.fork(fork).await;
                if let (Ok(children), Some(parent)) = (&children, &parent) {
                    supervisor.remove_sandboxes_with(children, parent).await;
                }
                // Children whose ids nobody learnt would only leak.
                if let Err(Ok(children)) = reply.send(children) {
                    for child in children {
                        let _ = child.request(sandbox::Request::Remove).await;
                    }
                }
            }
            .in_current_span(),
        );
        let children = forked.await.map_err(|_| Status::internal("the fork failed"))?.map_err(status)?;
        Ok(Response::new(host::SandboxList {
            sandboxes: children.iter().map(|child| self.describe(child)).collect(),
        }))
    }

    async fn diff(&self, request: Request<host::DiffRequest>) -> Answer<Self::DiffStream> {
        let host::DiffRequest { sandbox, checkpoint } = request.into_inner();
        let since = (!checkpoint.is_empty()).then(|| self.find_snapshot(&checkpoint)).transpose()?;
        let differences = self.supervisor.diff(&self.find(&sandbox)?, since).await.map_err(status)?;
        Ok(Response::new(Box::pin(tokio_stream::iter(differences).map(Ok))))
    }

    async fn list_snapshots(&self, _: Request<Empty>) -> Answer<host::SnapshotList> {
        let snapshots =
            self.supervisor.snapshots().list().iter().map(|snapshot| convert::snapshot(snapshot)).collect();
        Ok(Response::new(host::SnapshotList { snapshots }))
    }

    async fn remove_snapshot(&self, request: Request<host::SnapshotRef>) -> Answer<host::Snapshot> {
        let snapshot = self.find_snapshot(&request.get_ref().snapshot)?;
        let described = convert::snapshot(&snapshot);
        self.supervisor.snapshots().remove(snapshot).await.map_err(status)?;
        Ok(Response::new(described))
    }

    async fn verify_snapshot(&self, request: Request<host::SnapshotRef>) -> Answer<host::Verified> {
        let snapshot = self.find_snapshot(&request.get_ref().snapshot)?;
        let has_checksums = self.supervisor.snapshots().verify(snapshot).await.map_err(status)?;
        Ok(Response::new(host::Verified { has_checksums }))
    }

    async fn export(&self, request: Request<host::SnapshotRef>) -> Answer<transfer::Chunks> {
        let snapshot = self.find_snapshot(&request.get_ref().snapshot)?;
        self.supervisor.snapshots().verify(snapshot.clone()).await.map_err(status)?;
        Ok(Response::new(transfer::export(self.supervisor.home().clone(), snapshot)))
    }

    async fn import(&self, request: Request<Streaming<host::ImportRequest>>) -> Answer<host::Snapshot> {
        let imported = uncancellable(transfer::import(self.supervisor.clone(), request.into_inner())).await?;
        Ok(imported.map(|snapshot| convert::snapshot(&snapshot)))
    }

    async fn build_template(&self, request: Request<host::BuildTemplateRequest>) -> Answer<Steps> {
        let build = blocking(|| templates::build(request.into_inner())).await.map_err(status)?;
        let supervisor = self.supervisor.clone();
        in_steps(async move |reporter| {
            let built = supervisor.templates().build(build, &reporter.progress()).await;
            let described =
                built.map(|(template, tally)| templates::describe(supervisor.home(), template, tally));
            reporter.send(described.map(host::step::Kind::Template));
        })
    }

    async fn list_templates(&self, _: Request<Empty>) -> Answer<host::TemplateList> {
        let supervisor = &self.supervisor;
        let all = supervisor.templates().list(OPERATOR).map_err(status)?.into_iter();
        let templates =
            all.map(|one| templates::describe(supervisor.home(), one, Default::default())).collect();
        Ok(Response::new(host::TemplateList { templates }))
    }

    async fn remove_template(&self, request: Request<host::TemplateRef>) -> Answer<host::Template> {
        let supervisor = &self.supervisor;
        let removed =
            supervisor.templates().remove(OPERATOR, &request.get_ref().name).await.map_err(status)?;
        Ok(Response::new(templates::describe(supervisor.home(), removed, Default::default())))
    }

    async fn collect_garbage(&self, _: Request<Empty>) -> Answer<host::Freed> {
        self.supervisor
            .collect_garbage()
            .await
            .map(|bytes| Response::new(host::Freed { bytes }))
            .map_err(status)
    }

    async fn storage_status(&self, _: Request<Empty>) -> Answer<host::StorageUsage> {
        let home = self.supervisor.home().clone();
        let usage = blocking(move || block_store::usage(&home).context("measuring the home")).await;
        usage.map(Response::new).map_err(status)
    }

    async fn set_egress(&self, request: Request<host::SetEgressRequest>) -> Answer<host::Sandbox> {
        let wanted = request.get_ref().sandbox.clone();
        let update = egress::update(request.into_inner()).map_err(status)?;
        self.send(&wanted, sandbox::Request::SetEgress(update)).await
    }

    async fn pending_egress(&self, request: Request<host::SandboxRef>) -> Answer<host::PendingList> {
        let one = self.find_optional(&request.get_ref().sandbox)?;
        let sandboxes = one.map_or_else(|| self.supervisor.list(), |one| vec![one]);
        Ok(Response::new(egress::pending(&sandboxes)))
    }

    async fn answer_egress(&self, request: Request<host::AnswerRequest>) -> Answer<host::Sandbox> {
        let sandbox = self.find(&request.get_ref().sandbox)?;
        egress::answer(&sandbox, request.into_inner()).await.map_err(status)?;
        Ok(Response::new(self.describe(&sandbox)))
    }

    async fn history(&self, request: Request<host::HistoryRequest>) -> Answer<Self::HistoryStream> {
        let host::HistoryRequest { sandbox, follow } = request.into_inner();
        let wanted = Some(sandbox).filter(|sandbox| !sandbox.is_empty());
        let Reading { earlier, later } = self.supervisor.history(wanted, follow).await.map_err(status)?;
        let earlier = earlier.into_iter().map(convert::history_entry).collect();
        let unwrap = |entry| convert::history_entry(Arc::unwrap_or_clone(entry));
        let gap = |detail| host::HistoryEntry {
            unix_ms: units::now_ms(),
            kind: "gap".into(),
            detail,
            ..Default::default()
        };
        Ok(Response::new(follow::follow(earlier, later, unwrap, gap)))
    }

    async fn egress_log(&self, request: Request<host::EgressLogRequest>) -> Answer<egress::Entries> {
        let host::EgressLogRequest { sandbox, follow } = request.into_inner();
        Ok(Response::new(egress::log(&self.find(&sandbox)?, follow)))
    }

    async fn suggest_egress(&self, request: Request<host::SandboxRef>) -> Answer<host::Egress> {
        let sandbox = self.find(&request.get_ref().sandbox)?;
        let least = blocking(move || Ok(airlock_egress::suggest(&sandbox.egress.audit.read(false).0))).await;
        least.map(|rules| Response::new(egress::describe(rules))).map_err(status)
    }

    async fn set_secret(&self, request: Request<host::SetSecretRequest>) -> Answer<host::Secret> {
        let supervisor = &self.supervisor;
        let new = egress::new_secret(request.into_inner()).map_err(status)?;
        let secret = supervisor.secrets().set(new).await.map_err(status)?;
        Ok(Response::new(egress::secret(&secret)))
    }

    async fn list_secrets(&self, _: Request<Empty>) -> Answer<host::SecretList> {
        let secrets = self.supervisor.secrets().list();
        Ok(Response::new(host::SecretList {
            secrets: secrets.iter().map(|secret| egress::secret(secret)).collect(),
        }))
    }

    async fn remove_secret(&self, request: Request<host::SecretRef>) -> Answer<host::Secret> {
        let supervisor = &self.supervisor;
        let secret = supervisor.secrets().remove(OPERATOR, &request.get_ref().name).await.map_err(status)?;
        Ok(Response::new(egress::secret(&secret)))
    }

    async fn create_volume(&self, request: Request<host::CreateVolumeRequest>) -> Answer<host::Volume> {
        let supervisor = self.supervisor.clone();
        let host::CreateVolumeRequest { name, size_bytes } = request.into_inner();
        let bytes = Some(size_bytes).filter(|&bytes| bytes > 0);
        let made =
            uncancellable(async move { supervisor.volumes().create(OPERATOR, &name, bytes).await }).await?;
        Ok(made.map(|volume| volumes::describe(volume, Some(0))))
    }

    async fn list_volumes(&self, _: Request<Empty>) -> Answer<host::VolumeList> {
        let supervisor = self.supervisor.clone();
        blocking(move || volumes::list(&supervisor)).await.map(Response::new).map_err(status)
    }

    async fn remove_volume(&self, request: Request<host::RemoveVolumeRequest>) -> Answer<host::Volume> {
        let supervisor = self.supervisor.clone();
        let host::RemoveVolumeRequest { volume, force } = request.into_inner();
        let volume = supervisor.volumes().find(&volume).map_err(status)?;
        uncancellable(async move {
            supervisor.remove_volume(&volume, force).await.map(|()| volumes::describe(volume, None))
        })
        .await
    }

    async fn serve(&self, request: Request<host::ServeRequest>) -> Answer<Steps> {
        let supervisor = self.supervisor.clone();
        let options = serve::options(request.into_inner()).map_err(status)?;
        let tenants = self.tenants.clone();
        let node = self.node.clone();
        let exposure = self.exposure.note(options.address);
        in_steps(|reporter| async move {
            serve::serve(supervisor, tenants, node, options, reporter).await;
            drop(exposure);
        })
    }

    async fn console(&self, request: Request<Streaming<host::ToConsole>>) -> Answer<console::Messages> {
        let opening = console::open(self.supervisor.clone(), self.node.clone(), request.into_inner());
        opening.await.map(Response::new).map_err(status)
    }

    async fn create_key(&self, request: Request<host::CreateKeyRequest>) -> Answer<host::Key> {
        let supervisor = self.supervisor.clone();
        self.joined().await?;
        let made =
            uncancellable(async move { supervisor.keys().create(&request.get_ref().owner).await }).await?;
        Ok(made.map(|(record, key)| serve::key(record, key)))
    }

    async fn list_keys(&self, _: Request<Empty>) -> Answer<host::KeyList> {
        self.joined().await?;
        Ok(Response::new(serve::keys(&self.supervisor)))
    }

    async fn remove_key(&self, request: Request<host::KeyRef>) -> Answer<host::Key> {
        let supervisor = self.supervisor.clone();
        self.joined().await?;
        let removed =
            uncancellable(async move { supervisor.keys().remove(&request.get_ref().id).await }).await?;
        Ok(removed.map(|record| serve::key(record, String::new())))
    }

    async fn events(&self, _: Request<Empty>) -> Answer<Self::EventsStream> {
        let gap = |detail| host::Event {
            unix_ms: units::now_ms(),
            kind: "gap".into(),
            detail,
            ..Default::default()
        };
        Ok(Response::new(follow::follow(
            Vec::new(),
            Some(self.supervisor.monitor().subscribe()),
            |event| event,
            gap,
        )))
    }

    async fn metrics(&self, _: Request<Empty>) -> Answer<host::MetricsText> {
        Ok(Response::new(host::MetricsText { text: self.supervisor.metrics() }))
    }

    async fn list_nodes(&self, _: Request<Empty>) -> Answer<host::NodeList> {
        nodes::list(self.node.as_deref()).await.map(Response::new).map_err(status)
    }

    async fn drain_node(&self, request: Request<host::DrainRequest>) -> Answer<host::Drained> {
        nodes::drain(self.node.as_deref(), request.into_inner()).await.map(Response::new).map_err(status)
    }

    async fn examine(&self, request: Request<host::ExamineRequest>) -> Answer<host::Findings> {
        let supervisor = self.supervisor.clone();
        let choice = convert::backend(&request.get_ref().backend).map_err(status)?;
        let found = uncancellable(async move { supervisor.examine(choice).await }).await?;
        let of_keys = self.exposure.findings(&Config::load(self.supervisor.home()).unwrap_or_default());
        Ok(found.map(|found| host::Findings {
            findings: found.into_iter().chain(of_keys).map(airlock_vmm::to_message).collect(),
        }))
    }

    async fn shutdown(&self, _: Request<Empty>) -> Answer<Empty> {
        let supervisor = self.supervisor.clone();
        let stop = self.stop.clone();
        uncancellable(
            async move { supervisor.shut_down().await.map(|()| stop.notify_one()).map(|()| Empty {}) },
        )
        .await
    }
}
