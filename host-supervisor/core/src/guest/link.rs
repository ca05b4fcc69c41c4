//! Keeps one gRPC connection to the agent, and repeats calls on a new one when it breaks.

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use airlock_common::error::{Error, Result, error, from_failure};
use airlock_common::link::{Dialer, Io};
use airlock_common::locks::lock;
use airlock_common::refusal::OLD_AGENT;
use airlock_common::{ids, text, units};
use airlock_protocol::CHUNK;
use airlock_protocol::channel::Channel;
use airlock_protocol::guest::guest_client::GuestClient;
use airlock_protocol::guest::{
    Empty, Identity, QuiesceRequest, Reply, Request, Stats, WakeRequest, reply, request,
};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout};
use tonic::{Response, Status};

use super::clock::ClockSetting;
use super::rest::Rest;
use super::samples::{Meter, Series};
use crate::history::Recorder;

/// How long the host goes on trying to reach an agent that does not answer.
pub(super) const RETRY_DEADLINE: Duration = Duration::from_secs(60);
const DIAL_DEADLINE: Duration = Duration::from_secs(10);
/// Removing a large tree is the slowest call.
pub(super) const CALL_DEADLINE: Duration = Duration::from_secs(600);
pub(super) const MAX_MESSAGE: usize = 2 * CHUNK;
/// More than the guest's kernel allows for a command's arguments and environment.
const MAX_REQUEST: usize = 3 << 20;

pub(super) type Client = GuestClient<Channel>;

pub struct Guest {
    dialer: Dialer,
    dialing: Mutex<()>,
    link: watch::Sender<Option<Link>>,
    gate: watch::Sender<Gate>,
    clock: std::sync::Mutex<ClockSetting>,
    pub(super) rest: std::sync::Mutex<Rest>,
    /// This is set once the guest is a sandbox's, and its jobs are no longer the supervisor's own.
    pub(super) recorder: OnceLock<Arc<Recorder>>,
    /// This is set if the answers to pings are to be kept.
    sampling: OnceLock<(std::sync::Mutex<Meter>, Series)>,
}

struct Link {
    channel: Channel,
    socket: OwnedFd,
}

impl Drop for Link {
    /// Streams hold the connection too, so only this is sure to end it.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }
}

/// Whether users' requests may reach the guest.
enum Gate {
    Open,
    /// A snapshot is being taken. Requests wait, and that wait is not held against the agent.
    Held,
    /// It is still held, and the guest has quiesced.
    Disconnected,
    /// The agent does not answer. Requests fail until it does.
    Hung(Error),
    /// The guest is gone for good, for this reason.
    Closed(Error),
}

/// The supervisor's own requests pass a held gate.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Caller {
    Supervisor,
    /// The guest needs its volumes to quiesce.
    Volumes,
    User,
}

impl Gate {
    fn stops(&self, caller: Caller) -> bool {
        matches!(
            (self, caller),
            (Self::Held, Caller::User) | (Self::Disconnected, Caller::User | Caller::Volumes)
        )
    }
}

/// Spaces out retries, and ends them.
pub(super) struct Retries {
    pub(super) first_failure: Option<Instant>,
    deadline: Duration,
}

impl Retries {
    pub(super) fn new(deadline: Duration) -> Self {
        Self { first_failure: None, deadline }
    }

    pub(super) async fn after(&mut self, cause: &Status) -> Result<()> {
        let waited = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        if waited > self.deadline {
            let seconds = self.deadline.as_secs();
            let cause = text::line(cause.message().as_bytes());
            return Err(error!(
                Unavailable,
                "the sandbox's agent has not answered for {seconds} s ({cause})"
            ));
        }
        tokio::time::sleep((waited / 10).min(Duration::from_millis(100))).await;
        Ok(())
    }
}

impl Guest {
    pub fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            dialing: Mutex::new(()),
            link: watch::Sender::new(None),
            gate: watch::Sender::new(Gate::Open),
            clock: ClockSetting::now().into(),
            rest: Default::default(),
            recorder: OnceLock::new(),
            sampling: OnceLock::new(),
        }
    }

    /// From now on, the answers to pings become samples in `series`.
    pub(crate) fn keep_samples(&self, cpus: u32, series: Series) {
        let _ = self.sampling.set((Meter::new(cpus).into(), series));
    }

    /// Fails every request, now and later, with `reason`.
    pub fn close(&self, reason: Error) {
        self.gate.send_replace(Gate::Closed(reason));
        self.drop_link();
    }

    pub fn hold(&self) {
        self.gate.send_replace(Gate::Held);
    }

    /// Drops the link. While the gate is held, no user's request opens another.
    pub async fn disconnect(&self) {
        let _no_dialer = self.dialing.lock().await;
        self.gate.send_modify(|gate| {
            if matches!(gate, Gate::Held) {
                *gate = Gate::Disconnected;
            }
        });
        self.drop_link();
    }

    pub fn release(&self) {
        self.gate.send_replace(Gate::Open);
    }

    pub fn mark_hung(&self, reason: Error) {
        self.gate.send_replace(Gate::Hung(reason));
    }

    pub fn is_hung(&self) -> bool {
        matches!(*self.gate.borrow(), Gate::Hung(_))
    }

    pub(super) fn drop_link(&self) {
        self.link.send_replace(None);
    }

    pub(super) async fn closed(&self) -> Error {
        let mut gate = self.gate.subscribe();
        loop {
            if let Gate::Closed(reason) | Gate::Hung(reason) = &*gate.borrow_and_update() {
                return reason.clone();
            }
            let _ = gate.changed().await;
        }
    }

    /// The link that is up, or a new one.
    pub(super) async fn client(&self, caller: Caller, retries: &mut Retries) -> Result<Client, Status> {
        let _only_dialer = loop {
            let dialing = self.dialing.lock().await;
            if !self.gate.borrow().stops(caller) {
                break dialing;
            }
            drop(dialing);
            let _ = self.gate.subscribe().wait_for(|gate| !gate.stops(caller)).await;
            retries.first_failure = None;
        };
        let up = self
            .link
            .borrow()
            .as_ref()
            .map(|link| link.channel.clone())
            .filter(|channel| !channel.is_closed());
        let channel = match up {
            Some(channel) => channel,
            None => {
                self.drop_link();
                let dialed =
                    timeout(DIAL_DEADLINE, self.dialer.dial()).await.map_err(std::io::Error::from)?;
                let (io, socket): (Box<dyn Io>, _) = dialed?;
                let channel = Channel::over(io).await?;
                self.link.send_replace(Some(Link { channel: channel.clone(), socket }));
                channel
            }
        };
        Ok(GuestClient::with_origin(channel, Channel::origin()).max_decoding_message_size(MAX_MESSAGE))
    }

    /// Sends a request that is safe to repeat, on one link after another until it is answered.
    async fn call_with_retries<F>(
        &self,
        caller: Caller,
        deadline: Duration,
        send: impl Fn(Client) -> F,
    ) -> Result<Reply>
    where
        F: Future<Output = Result<Response<Reply>, Status>>,
    {
        let mut retries = Retries::new(deadline);
        loop {
            match async { send(self.client(caller, &mut retries).await?).await }.await {
                Ok(reply) => return Ok(reply.into_inner()),
                Err(cause) => retries.after(&cause).await?,
            }
        }
    }

    /// Adds the time to the request. It also waits out a boot.
    pub async fn wake(&self, request: WakeRequest, deadline: Duration) -> Result<()> {
        let woken = self.call_with_retries(Caller::Supervisor, deadline, |mut client| {
            let request =
                WakeRequest { unix_nanos: units::since_epoch().as_nanos() as u64, ..request.clone() };
            async move { client.wake(request).await }
        });
        let reply = within(deadline, woken).await?;
        let is_held = matches!(reply.kind, Some(reply::Kind::Held(_)));
        succeeded(reply)?;
        *lock(&self.clock) = ClockSetting::now();
        if request.hold() && !is_held {
            return Err(error!(Refused, "it can't be held: {OLD_AGENT}"));
        }
        Ok(())
    }

    /// Succeeds if the agent answers at all, and says whether its clock needs setting. Also returns its CPU time.
    pub async fn ping(&self, deadline: Duration) -> Result<(bool, Duration)> {
        let asked = units::since_epoch();
        let stats = self.stats(deadline).await?;
        if let Some((meter, series)) = self.sampling.get().filter(|_| stats != Stats::default())
            && let Some(sample) = lock(meter).read(&stats)
        {
            series.push(sample);
        }
        let has_wrong_clock = lock(&self.clock).is_stale(stats.unix_nanos, asked..=units::since_epoch());
        Ok((has_wrong_clock, Duration::from_micros(stats.cpu_micros)))
    }

    /// Asks the guest for its caches, if it has rested for long enough. An old agent refuses, and keeps them.
    pub(crate) async fn reclaim_if_rested(&self, cpu_time: Duration, held_bytes: u64, after: Duration) {
        if lock(&self.rest).is_reclaim_due(std::time::Instant::now(), cpu_time, held_bytes, after) {
            let request = Request { id: ids::new(), kind: Some(request::Kind::Reclaim(Empty {})) };
            let _ = timeout(DIAL_DEADLINE, self.call(request)).await;
        }
    }

    /// Any other answer gives zeros.
    pub async fn stats(&self, deadline: Duration) -> Result<Stats> {
        let answered = self.call_with_retries(Caller::Supervisor, deadline, |mut client| async move {
            client.call(Request { id: String::new(), kind: Some(request::Kind::Stats(Empty {})) }).await
        });
        match within(deadline, answered).await?.kind {
            Some(reply::Kind::Stats(stats)) => Ok(stats),
            _ => Ok(Stats::default()),
        }
    }

    pub async fn quiesce(&self, request: QuiesceRequest, deadline: Duration) -> Result<()> {
        let quiet = self.call_with_retries(Caller::Supervisor, deadline, |mut client| async move {
            client.quiesce(request).await
        });
        succeeded(within(deadline, quiet).await?)
    }

    pub async fn call(&self, mut request: Request) -> Result<Reply> {
        if request.id.is_empty() {
            request.id = ids::new();
        }
        let answered = self.call_with_retries(Caller::User, RETRY_DEADLINE, |mut client| {
            let request = request.clone();
            async move { client.call(request).await }
        });
        tokio::select! {
            biased;
            reason = self.closed() => Err(reason),
            reply = within(CALL_DEADLINE, answered) => reply,
        }
    }
}

/// The agent would refuse a larger message in a way that looks like a broken link.
pub fn check_size(message: &impl prost::Message) -> Result<()> {
    if message.encoded_len() > MAX_REQUEST {
        return Err(error!(
            Invalid,
            "the request is over {}; pass large data as a file or on stdin",
            units::size(MAX_REQUEST as u64)
        ));
    }
    Ok(())
}

pub fn identity(hostname: &str, machine_id: &str, ca_certificate: &str) -> Identity {
    Identity {
        hostname: hostname.into(),
        machine_id: machine_id.into(),
        entropy: ids::random::<64>().into(),
        ca_certificate: ca_certificate.into(),
    }
}

pub async fn within<T>(deadline: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| error!(Unavailable, "the sandbox's agent did not answer within {} s", deadline.as_secs());
    timeout(deadline, work).await.map_err(late)?
}

pub fn succeeded(reply: Reply) -> Result<()> {
    match reply.kind {
        Some(reply::Kind::Failure(failure)) => Err(from_failure(failure)),
        _ => Ok(()),
    }
}
