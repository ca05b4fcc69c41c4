//! Implements the gRPC service, by dispatching each request to its module.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use airlock_protocol::guest::failure::Kind;
use airlock_protocol::guest::guest_server::Guest;
use airlock_protocol::guest::{
    self, Command, Failure, FileOp, FileWork, FromJob, Open, QuiesceRequest, Reply, ToJob, WakeRequest, Work,
    reply, request, to_job, work,
};
use airlock_protocol::{Describe, INIT_JOB};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status, Streaming};

use crate::environment::{EnvironmentFiles, Variables};
use crate::identity::IdentityFiles;
use crate::init::System;
use crate::job::attach::{self, Session};
use crate::job::stream::{Events, Requests};
use crate::job::{Job, Jobs, Pipe};
use crate::process::{self, Runner};
use crate::quiesce::Quiescer;
use crate::reply_cache::ReplyCache;
use crate::restart::Services;
use crate::trace::Tracer;
use crate::trust::TrustFiles;
use crate::volumes::Volumes;
use crate::{disk, files, image_init, reclaim, server, stats, tunnel};

#[derive(Clone)]
pub struct Agent(Arc<Inner>);

struct Inner {
    jobs: Jobs,
    replies: ReplyCache,
    runner: Arc<Runner>,
    quiescer: Arc<Quiescer>,
    layers: files::changes::Layers,
    identity: Arc<IdentityFiles>,
    environment: EnvironmentFiles,
    services: Services,
    tracer: Arc<Tracer>,
    trust: TrustFiles,
    volumes: Volumes,
    disk: OwnedFd,
    /// The first identity after the boot has come, and has started the init and the services.
    has_booted: AtomicBool,
}

fn unsupported() -> Failure {
    Failure::new(Kind::Unsupported, "this sandbox's agent is too old for that request")
}

impl Agent {
    pub fn new(system: System) -> anyhow::Result<Self> {
        let identity = Arc::new(system.identity);
        // A step's disk never boots again, and that thread would keep it mounted.
        if !system.is_build_step {
            identity.save_edits()?;
        }
        Ok(Self(Arc::new(Inner {
            jobs: Jobs::default(),
            replies: ReplyCache::default(),
            runner: Runner::new(system.is_build_step)?,
            quiescer: Quiescer::new(system.disk.try_clone()?)?,
            layers: system.layers,
            services: Services::new(&disk::path(&system.disk)),
            volumes: Volumes::new(disk::path(&system.disk)),
            disk: system.disk,
            identity,
            environment: system.environment,
            has_booted: AtomicBool::new(false),
            tracer: Arc::default(),
            trust: system.trust,
        })))
    }

    fn open(&self, mut open: Open) -> Result<Session, Failure> {
        let job = match (self.0.jobs.get(&open.job), open.work.take()) {
            (Err(_), Some(work)) => {
                let job = self.0.jobs.insert(&open.job, &work, open.window)?;
                // This thread attaches before that task can run, so no early output is dropped.
                tokio::spawn(self.clone().run_job(job.clone(), work.kind));
                job
            }
            (known, _) => known?,
        };
        Session::open(job, open)
    }

    async fn run_job(self, job: Arc<Job>, work: Option<work::Kind>) {
        if let Some(work::Kind::Command(command) | work::Kind::Service(command)) = &work {
            self.0.tracer.remember(&command.env);
        }
        job.finish(match work {
            Some(work::Kind::Command(command)) => self.0.runner.run(&job, command).await.map(Some),
            Some(work::Kind::Service(command)) => self.0.services.run(&self.0.runner, &job, command).await,
            Some(work::Kind::File(FileWork { path, kind: Some(kind) })) => {
                let pipe = Pipe::new(job.clone());
                files::as_user(path, |path| files::transfer::run(path, kind, pipe)).await.map(|()| None)
            }
            Some(work::Kind::Connect(port)) => tunnel::run(&job, port).await.map(|()| None),
            Some(work::Kind::Volumes(_)) => self.0.volumes.serve(&job).await.map(|()| None),
            Some(work::Kind::Differences(_)) => {
                let agent = self.clone();
                let pipe = Pipe::new(job.clone());
                crate::blocking::run(move || {
                    files::changes::report(&agent.0.layers, pipe).describe("looking for changes")
                })
                .await
                .map(|()| None)
            }
            Some(work::Kind::Layer(_)) => {
                let agent = self.clone();
                let pipe = Pipe::new(job.clone());
                let write = move || files::layer::write(&agent.0.layers, &agent.0.trust.installed_ca(), pipe);
                crate::blocking::run(|| write().describe("collecting the changes")).await.map(|()| None)
            }
            Some(work::Kind::File(_)) | None => Err(unsupported()),
        });
        if job.process.is_some() {
            self.0.jobs.record_ended(job);
        }
    }

    async fn handle_call(self, request: Option<request::Kind>) -> Result<Option<reply::Kind>, Failure> {
        let jobs = &self.0.jobs;
        match request.ok_or_else(unsupported)? {
            request::Kind::Signal(signal) => {
                self.0.services.signal(&*jobs.get(&signal.job)?, signal.signal).await.map(|()| None)
            }
            request::Kind::Resize(resize) => {
                process::resize(&*jobs.get(&resize.job)?, resize.size.unwrap_or_default()).map(|()| None)
            }
            request::Kind::Processes(_) => Ok(Some(reply::Kind::Processes(jobs.processes()))),
            request::Kind::Process(job) => Ok(Some(reply::Kind::Processes(jobs.process(&job)?))),
            request::Kind::Wait(wait) => {
                Ok(Some(reply::Kind::Processes(jobs.wait_for_any(&wait.jobs).await)))
            }
            request::Kind::Trace(request) => Ok(Some(reply::Kind::Trace(self.0.tracer.read(request).await))),
            request::Kind::Stats(_) => {
                Ok(Some(reply::Kind::Stats(stats::read(&self.0.disk).describe("reading the stats")?)))
            }
            request::Kind::GrowDisk(bytes) => {
                let agent = self.clone();
                crate::blocking::run(move || disk::grow(&agent.0.disk, bytes)).await.map(|()| None)
            }
            request::Kind::Reclaim(_) => {
                reclaim::start(self.0.disk.try_clone().describe("reclaiming memory")?);
                Ok(None)
            }
            request::Kind::CheckMounts(_) => self.0.volumes.check().await.map(|()| None),
            request::Kind::BeginStep(_) | request::Kind::StopStep(_) | request::Kind::EndStep(_) => {
                Err(Failure::new(Kind::Invalid, "this VM is not a build's"))
            }
            request::Kind::File(FileOp { path, kind }) => {
                let kind = kind.ok_or_else(unsupported)?;
                files::as_user(path, |path| files::ops::apply(path, kind)).await
            }
        }
    }

    /// `elapsed` is how long ago the host read its clock.
    fn apply_wake(&self, wake: &WakeRequest, elapsed: Duration) -> Result<(), Failure> {
        self.0
            .identity
            .set_clock(wake.unix_nanos + elapsed.as_nanos() as u64)
            .describe("setting the clock")?;
        if let Some(is_held) = wake.hold {
            self.0.runner.set_held(is_held).describe("holding the commands")?;
        }
        if wake.forget_ended {
            self.0.jobs.forget_ended();
        }
        if let Some(identity) = &wake.identity {
            if !wake.adopted {
                self.0.volumes.note_restore();
            }
            self.0.jobs.detach_all(wake.adopted);
            self.0.identity.apply(identity).describe("binding the identity")?;
            self.0.trust.install_ca(&identity.ca_certificate).describe("installing the gateway's CA")?;
            self.0
                .tracer
                .set(wake.trace)
                .describe("tracing, which needs a kernel with CONFIG_PROC_EVENTS")?;
        }
        Ok(())
    }

    /// Does the part of a wake that needs the disk or the workload, once those are thawed.
    async fn finish_wake(&self, wake: WakeRequest) -> Result<(), Failure> {
        let given = wake.environment.map(|environment| Variables::from_iter(environment.variables));
        let mut variables = Variables::new();
        if let Some(given) = given.filter(|given| !self.0.environment.is_current(given)) {
            let agent = self.clone();
            let write = move || agent.0.environment.write(given).describe("writing the environment");
            variables = crate::blocking::run(write).await?;
            if self.0.runner.has_init() {
                image_init::set_variables(&self.0.runner, &variables).await;
            }
        }
        if wake.identity.is_none() {
            return Ok(());
        }
        let is_boot = !self.0.has_booted.swap(true, Relaxed);
        let services = if is_boot { self.0.services.stored().await } else { Default::default() };
        // The host serves the mounts only after the wake, so they come after all that it reads.
        self.0.volumes.set(wake.mounts).await;
        if is_boot && wake.init {
            self.start_init(variables).await?;
        }
        for (id, command) in services {
            let work = Work { kind: Some(work::Kind::Service(command)) };
            if let Ok(job) = self.0.jobs.insert(&id, &work, 0) {
                job.mark_started(0);
                tokio::spawn(self.clone().run_job(job, work.kind));
            }
        }
        Ok(())
    }

    /// If the init fails, commands run without it, so that the sandbox's files can still be reached.
    async fn start_init(&self, variables: Variables) -> Result<(), Failure> {
        let shown = Command { argv: vec![b"(the image's init)".into()], ..Command::default() };
        let job = self.0.jobs.insert(INIT_JOB, &Work { kind: Some(work::Kind::Command(shown)) }, 0)?;
        let agent = self.clone();
        let running = job.clone();
        tokio::spawn(async move {
            running.finish(image_init::run(&agent.0.runner, &running, variables).await.map(Some));
            agent.0.jobs.record_ended(running);
        });
        job.started_or_failed().await;
        Ok(())
    }
}

fn respond(result: Result<(), Failure>) -> Result<Response<Reply>, Status> {
    Ok(Response::new(result.map(|()| None).into()))
}

impl server::Service for Agent {
    async fn open_stream(&self, mut requests: Requests) -> Result<Events, Status> {
        let Some(ToJob { message: Some(to_job::Message::Open(open)) }) = requests.next().await else {
            return Err(Status::invalid_argument("the first message must be an Open"));
        };
        let (events, queue) = mpsc::channel(4);
        let agent = self.clone();
        let session = self.open(open);
        tokio::spawn(async move {
            match session {
                Ok(session) => session.serve(&agent.0.jobs, requests, events).await,
                Err(failure) => attach::reject(&events, failure).await,
            }
        });
        Ok(Events::new(queue))
    }
}

#[tonic::async_trait]
impl Guest for Agent {
    type AttachStream = tokio_stream::Empty<Result<FromJob, Status>>;

    async fn wake(&self, request: Request<WakeRequest>) -> Result<Response<Reply>, Status> {
        let agent = self.clone();
        let arrived = Instant::now();
        let held = (request.get_ref().hold == Some(true)).then_some(reply::Kind::Held(guest::Empty {}));
        // The wake runs in its own task, so that a dropped link can't leave the guest half thawed.
        let waking = async move {
            agent.0.quiescer.wake(|| agent.apply_wake(request.get_ref(), arrived.elapsed())).await?;
            agent.finish_wake(request.into_inner()).await
        };
        Ok(Response::new(tokio::spawn(waking).await.describe("waking").flatten().map(|()| held).into()))
    }

    async fn quiesce(&self, request: Request<QuiesceRequest>) -> Result<Response<Reply>, Status> {
        if request.get_ref().template {
            self.0.jobs.forget_ended();
            return respond(self.0.quiescer.flush_journal().await);
        }
        respond(self.0.quiescer.quiesce(self.0.volumes.drain()).await)
    }

    async fn attach(&self, _: Request<Streaming<ToJob>>) -> Result<Response<Self::AttachStream>, Status> {
        Err(Status::internal("`open_stream` serves this route"))
    }

    async fn call(&self, request: Request<guest::Request>) -> Result<Response<Reply>, Status> {
        let guest::Request { id, kind } = request.into_inner();
        // These calls are safe to repeat, and their replies are too large to cache.
        let read_only = matches!(
            kind,
            Some(
                request::Kind::Processes(_)
                    | request::Kind::Process(_)
                    | request::Kind::Stats(_)
                    | request::Kind::Wait(_)
                    | request::Kind::Trace(_)
            )
        );
        let answer = self.clone().handle_call(kind);
        let answer = async { answer.await.into() };
        let reply = if read_only { Some(answer.await) } else { self.0.replies.run_once(id, answer).await };
        reply.map(Response::new).ok_or_else(|| Status::internal("the call failed"))
    }
}
