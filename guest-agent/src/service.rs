//! Implements the gRPC service, by dispatching each request to its module.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use airlock_protocol::Describe;
use airlock_protocol::guest::failure::Kind;
use airlock_protocol::guest::guest_server::Guest;
use airlock_protocol::guest::{
    self, Failure, FileOp, FileWork, FromJob, Open, QuiesceRequest, Reply, ToJob, WakeRequest, reply,
    request, to_job, work,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::identity::IdentityFiles;
use crate::init::System;
use crate::job::attach::{self, Session};
use crate::job::{Job, Jobs, Pipe};
use crate::process::{self, Runner};
use crate::quiesce::Quiescer;
use crate::reply_cache::ReplyCache;
use crate::trust::TrustFiles;
use crate::{files, stats, tunnel};

#[derive(Clone)]
pub struct Agent(Arc<Inner>);

struct Inner {
    jobs: Jobs,
    replies: ReplyCache,
    runner: Arc<Runner>,
    quiescer: Arc<Quiescer>,
    layers: files::changes::Layers,
    identity: IdentityFiles,
    trust: TrustFiles,
    disk: OwnedFd,
}

fn unsupported() -> Failure {
    Failure::new(Kind::Unsupported, "this sandbox's agent is too old for that request; create a new sandbox")
}

impl Agent {
    pub fn new(system: System) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(Inner {
            jobs: Jobs::default(),
            replies: ReplyCache::default(),
            runner: Runner::new()?,
            quiescer: Quiescer::new(system.disk.try_clone()?)?,
            layers: system.layers,
            disk: system.disk,
            identity: system.identity,
            trust: system.trust,
        })))
    }

    fn open(&self, mut open: Open) -> Result<Session, Failure> {
        let job = match (self.0.jobs.get(&open.job), open.work.take()) {
            (Err(_), Some(work)) => {
                let job = self.0.jobs.insert(&open.job, &work)?;
                // This thread attaches before that task can run, so no early output is dropped.
                tokio::spawn(self.clone().run_job(job.clone(), work.kind));
                job
            }
            (known, _) => known?,
        };
        Session::open(job, open)
    }

    async fn run_job(self, job: Arc<Job>, work: Option<work::Kind>) {
        job.finish(match work {
            Some(work::Kind::Command(command)) => self.0.runner.run(&job, command).await.map(Some),
            Some(work::Kind::File(FileWork { path, kind: Some(kind) })) => {
                let pipe = Pipe::new(job.clone());
                files::as_user(path, |path| files::transfer::run(path, kind, pipe)).await.map(|()| None)
            }
            Some(work::Kind::Connect(port)) => tunnel::run(&job, port).await.map(|()| None),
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
                process::signal(&*jobs.get(&signal.job)?, signal.signal).map(|()| None)
            }
            request::Kind::Resize(resize) => {
                process::resize(&*jobs.get(&resize.job)?, resize.size.unwrap_or_default()).map(|()| None)
            }
            request::Kind::Processes(_) => Ok(Some(reply::Kind::Processes(jobs.processes()))),
            request::Kind::Process(job) => Ok(Some(reply::Kind::Processes(jobs.process(&job)?))),
            request::Kind::Stats(_) => {
                Ok(Some(reply::Kind::Stats(stats::read(&self.0.disk).describe("reading the stats")?)))
            }
            request::Kind::File(FileOp { path, kind }) => {
                let kind = kind.ok_or_else(unsupported)?;
                files::as_user(path, |path| files::ops::apply(path, kind)).await
            }
        }
    }

    /// `waited` is how long ago the host read its clock.
    fn apply_wake(&self, wake: &WakeRequest, elapsed: Duration) -> Result<(), Failure> {
        self.0
            .identity
            .set_clock(wake.unix_nanos + elapsed.as_nanos() as u64)
            .describe("setting the clock")?;
        if wake.forget_ended {
            self.0.jobs.forget_ended();
        }
        if let Some(identity) = &wake.identity {
            self.0.jobs.detach_all(wake.adopted);
            self.0.identity.apply(identity).describe("binding the identity")?;
            self.0.trust.install_ca(&identity.ca_certificate).describe("installing the gateway's CA")?;
        }
        Ok(())
    }
}

fn respond(result: Result<(), Failure>) -> Result<Response<Reply>, Status> {
    Ok(Response::new(result.map(|()| None).into()))
}

#[tonic::async_trait]
impl Guest for Agent {
    type AttachStream = ReceiverStream<Result<FromJob, Status>>;

    async fn wake(&self, request: Request<WakeRequest>) -> Result<Response<Reply>, Status> {
        let agent = self.clone();
        let arrived = Instant::now();
        // The wake runs in its own task, so that a dropped link can't leave the guest half thawed.
        let waking = async move {
            agent.0.quiescer.wake(|| agent.apply_wake(request.get_ref(), arrived.elapsed())).await
        };
        respond(tokio::spawn(waking).await.describe("waking").flatten())
    }

    async fn quiesce(&self, request: Request<QuiesceRequest>) -> Result<Response<Reply>, Status> {
        if request.get_ref().template {
            self.0.jobs.forget_ended();
            return respond(self.0.quiescer.flush_journal().await);
        }
        respond(self.0.quiescer.quiesce().await)
    }

    async fn attach(
        &self,
        request: Request<Streaming<ToJob>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let mut requests = request.into_inner();
        let Some(ToJob { message: Some(to_job::Message::Open(open)) }) = requests.message().await? else {
            return Err(Status::invalid_argument("the first message must be an Open"));
        };
        let (events, stream) = mpsc::channel(4);
        let agent = self.clone();
        let session = self.open(open);
        tokio::spawn(async move {
            match session {
                Ok(session) => session.serve(&agent.0.jobs, requests, events).await,
                Err(failure) => attach::reject(&events, failure).await,
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn call(&self, request: Request<guest::Request>) -> Result<Response<Reply>, Status> {
        let guest::Request { id, kind } = request.into_inner();
        // These calls are safe to repeat, and their replies are too large to cache.
        let read_only = matches!(
            kind,
            Some(request::Kind::Processes(_) | request::Kind::Process(_) | request::Kind::Stats(_))
        );
        let answer = self.clone().handle_call(kind);
        let answer = async { answer.await.into() };
        let reply = if read_only { Some(answer.await) } else { self.0.replies.run_once(id, answer).await };
        reply.map(Response::new).ok_or_else(|| Status::internal("the call failed"))
    }
}
