//! The gRPC service of a build's VM. It begins and ends steps, and passes all else to the step's agent.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use airlock_protocol::guest::failure::Kind;
use airlock_protocol::guest::guest_server::Guest;
use airlock_protocol::guest::{self, Failure, QuiesceRequest, Reply, ToJob, WakeRequest, reply, request};
use tonic::{Request, Response, Status, Streaming};

use super::session::{Machine, Session, StepAgent};
use crate::job::stream::{Events, Requests};
use crate::reply_cache::ReplyCache;
use crate::service::Agent;
use crate::{blocking, init, server};

pub struct StepService {
    machine: Arc<Machine>,
    /// A session is taken out while it is worked on, so the lock is never held for long.
    session: Arc<Mutex<Option<Session>>>,
    replies: ReplyCache,
}

fn lock(session: &Mutex<Option<Session>>) -> MutexGuard<'_, Option<Session>> {
    session.lock().unwrap_or_else(PoisonError::into_inner)
}

impl StepService {
    pub fn new(guest: init::Guest) -> anyhow::Result<Self> {
        Ok(Self {
            machine: Machine::new(guest)?.into(),
            session: Arc::default(),
            replies: ReplyCache::default(),
        })
    }

    async fn forward<T: Send + 'static, F>(&self, send: impl FnOnce(Agent) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>> + Send + 'static,
    {
        let agent = lock(&self.session).as_ref().map(Session::agent);
        let StepAgent { agent, runtime } = agent.ok_or_else(|| Status::unavailable("no step has begun"))?;
        runtime.spawn(send(agent)).await.map_err(|_| Status::unavailable("the step has ended"))?
    }
}

fn apply(
    machine: Arc<Machine>,
    slot: &Mutex<Option<Session>>,
    request: request::Kind,
) -> Result<Option<reply::Kind>, Failure> {
    let session = lock(slot).take();
    let session = match (request, session) {
        (request::Kind::BeginStep(step), None) => Session::begin(machine, step)?,
        (request::Kind::StopStep(_), Some(mut session)) => session.stop().map(|()| session)?,
        (request::Kind::EndStep(_), Some(session)) => {
            return Ok(Some(reply::Kind::StepEnded(session.end()?)));
        }
        _ => return Err(Failure::new(Kind::Invalid, "a step must begin, and end before the next begins")),
    };
    *lock(slot) = Some(session);
    Ok(None)
}

impl server::Service for StepService {
    async fn open_stream(&self, requests: Requests) -> Result<Events, Status> {
        self.forward(|agent| async move { agent.open_stream(requests).await }).await
    }
}

#[tonic::async_trait]
impl Guest for StepService {
    type AttachStream = <Agent as Guest>::AttachStream;

    /// Before the first step, the reply only shows that the VM has booted.
    async fn wake(&self, request: Request<WakeRequest>) -> Result<Response<Reply>, Status> {
        if lock(&self.session).is_none() {
            return Ok(Response::new(Reply::default()));
        }
        self.forward(|agent| async move { agent.wake(request).await }).await
    }

    async fn quiesce(&self, request: Request<QuiesceRequest>) -> Result<Response<Reply>, Status> {
        self.forward(|agent| async move { agent.quiesce(request).await }).await
    }

    async fn attach(
        &self,
        request: Request<Streaming<ToJob>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        self.forward(|agent| async move { agent.attach(request).await }).await
    }

    async fn call(&self, request: Request<guest::Request>) -> Result<Response<Reply>, Status> {
        use request::Kind::{BeginStep, EndStep, StopStep};
        match request.into_inner() {
            guest::Request { id, kind: Some(kind @ (BeginStep(_) | StopStep(_) | EndStep(_))) } => {
                let machine = self.machine.clone();
                let slot = self.session.clone();
                let answer = async { blocking::run(move || apply(machine, &slot, kind)).await.into() };
                let reply = self.replies.run_once(id, answer).await;
                reply.map(Response::new).ok_or_else(|| Status::internal("the call failed"))
            }
            other => self.forward(|agent| async move { agent.call(Request::new(other)).await }).await,
        }
    }
}
