//! Serves one TCP connection: checks it, dials the server, and relays it while the policy allows it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use airlock_protocol::net::GATEWAY;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};

use crate::audit::{Entry, Outcome, PENDING};
use crate::flow::{Flow, FlowError};
use crate::policy::{Destination, Policy, Refusal, ResolvedAddress, Target};
use crate::prefixed_io::PrefixedIo;
use crate::questions::ASK_TIMEOUT;
use crate::session::Session;
use crate::sniff::sniff;
use crate::tcp::{
    IncomingConnection, LARGE_SEND_BUFFER_BYTES, SEND_BUFFER_BYTES, SOCKET_BYTES, Stream, Traffic,
};
use crate::upstream::Upstream;
use crate::{dial, dns, inspect};

const COPY_BUFFER_BYTES: usize = 64 << 10;
/// The last part is for the SYN and a TLS hello, which are kept.
pub const CONNECTION_BYTES: usize = SOCKET_BYTES + 2 * COPY_BUFFER_BYTES + (128 << 10);

/// Logs a flow's end when dropped, which also covers the end of its VM.
struct CloseLogger {
    flow: Arc<Flow>,
    traffic: Arc<Traffic>,
    error: Option<FlowError>,
}

impl Drop for CloseLogger {
    fn drop(&mut self) {
        let sent = self.traffic.sent.load(Relaxed);
        let received = self.traffic.received.load(Relaxed);
        let entry =
            Entry { sent_bytes: Some(sent), received_bytes: Some(received), ..self.flow.entry("close") };
        self.flow.session.record(match self.error.take() {
            None => entry,
            Some(FlowError::Refused(refusal)) => entry.refused(&refusal),
            Some(FlowError::Denied(reason)) => entry.denied(reason),
            Some(FlowError::Failed(reason)) => entry.failed(reason),
        });
    }
}

pub async fn serve(session: Arc<Session>, incoming: IncomingConnection) {
    let mut memory = session.egress.reservation();
    if let Err(over_quota) = memory.grow(CONNECTION_BYTES) {
        return session
            .record(Entry::about("connect", &session.destination(incoming.to())).denied(over_quota));
    }
    if (*incoming.to().ip(), incoming.to().port()) == (GATEWAY, dns::PORT) {
        return incoming
            .accept(SEND_BUFFER_BYTES, Arc::default(), |stream| dns::serve(session, stream))
            .await;
    }
    // The guest is answered only after the server has been, so a refusal of either kind fails its connect.
    let (flow, upstream) = match open(&session, session.destination(incoming.to())).await {
        Ok(opened) => opened,
        Err(entry) => return session.record(*entry),
    };
    // For an inspected flow, each request's own entry says which rule it needs.
    let needs = if flow.approval.inspect { String::new() } else { flow.to.to_string() };
    session.record(Entry { needs, ..flow.entry("connect") });
    let flow = Arc::new(flow);
    let traffic = Arc::<Traffic>::default();
    let mut logger = CloseLogger { flow: flow.clone(), traffic: traffic.clone(), error: None };
    let relay = move |guest| async move {
        let relaying = async {
            match flow.approval.inspect {
                // The future is boxed, so that other flows don't pay for its size.
                true => Box::pin(inspect::serve(&flow, guest, upstream)).await,
                false => pass_through(&flow, guest, upstream).await,
            }
        };
        let error = tokio::select! {
            biased;
            error = flow.revoked() => Some(error),
            relayed = relaying => relayed.err(),
        };
        logger.error = error;
        drop(logger);
    };
    let large = session.large_buffers.try_acquire().ok();
    let large = large.filter(|_| memory.grow_if_ample(LARGE_SEND_BUFFER_BYTES - SEND_BUFFER_BYTES));
    let send_bytes = if large.is_some() { LARGE_SEND_BUFFER_BYTES } else { SEND_BUFFER_BYTES };
    incoming.accept(send_bytes, traffic, relay).await;
}

/// Checks a connection and dials its server. An error is the entry to log.
pub async fn open(session: &Arc<Session>, to: Destination) -> Result<(Flow, Upstream), Box<Entry>> {
    let entry = Entry { needs: to.to_string(), ..Entry::about("connect", &to) };
    let mut effective = session.egress.effective_policy();
    if effective.policy.ask {
        Box::pin(wait_for_answer(session, &to, &entry)).await?;
        effective = session.egress.effective_policy();
    }
    let refused = |refusal: Refusal| entry.clone().refused(&refusal);
    if let Target::Name(_) = to.target {
        effective.policy.check_connection(&to, known_address(&effective.policy, &to)).map_err(refused)?;
    }
    let failed = |error| entry.clone().failed(error);
    let addresses = dial::resolve(&effective.settings, &to.target).await.map_err(failed)?;
    let check = |resolved| effective.policy.check_connection(&to, Some(resolved));
    let (allowed, blocked): (Vec<_>, Vec<_>) =
        addresses.into_iter().map(dial::classify).partition(|&resolved| check(resolved).is_ok());
    if let ([], [first, ..]) = (&allowed[..], &blocked[..]) {
        check(*first).map_err(refused)?;
    }
    if session.egress.gateway.is_served(to.port) && allowed.iter().any(ResolvedAddress::is_local) {
        return Err(entry.denied("it leads to the supervisor itself").into());
    }
    let bandwidth = &session.egress.share.bandwidth;
    let (upstream, resolved) =
        dial::connect(&effective.settings, allowed, to.port, bandwidth).await.map_err(failed)?;
    let approval = check(resolved).map_err(refused)?;
    Ok((Flow::new(session.clone(), to, resolved, approval), upstream))
}

/// Returns the address, if that needs no lookup.
fn known_address(policy: &Policy, to: &Destination) -> Option<ResolvedAddress> {
    match to.target {
        Target::Address(address) => Some(dial::classify(address)),
        Target::Name(_) => policy.limits.pin_of(to).map(|pin| dial::classify(pin.address)),
    }
}

/// Returns once the rules decide the connection, one way or the other.
async fn wait_for_answer(session: &Session, to: &Destination, entry: &Entry) -> Result<(), Box<Entry>> {
    let egress = &session.egress;
    let mut revisions = egress.revisions();
    let is_open = || {
        let policy = &egress.loaded_policy().policy;
        policy.asks_about(to, known_address(policy, to))
    };
    if !is_open() {
        return Ok(());
    }
    let rejected = || Box::new(entry.clone().denied("it was rejected"));
    let unanswered = |why: &str| {
        let entry = entry.clone().refused(&Refusal::NoRule);
        Box::new(Entry { reason: format!("{}, and {why}", entry.reason), ..entry })
    };
    if egress.questions.is_rejected(to) {
        return Err(rejected());
    }
    let ticket =
        egress.questions.enter(to).ok_or_else(|| unanswered("too many wait for an answer already"))?;
    if ticket.is_first {
        let reason = "it waits for `airlock egress approve` or `reject`".into();
        session.record(Entry { verdict: PENDING.into(), reason, ..Entry::about("connect", to) });
    }
    let decided = async { while revisions.changed().await.is_ok() && is_open() {} };
    tokio::select! {
        () = decided => Ok(()),
        () = ticket.rejected() => Err(rejected()),
        () = tokio::time::sleep(ASK_TIMEOUT) => Err(unanswered("nobody answered in time")),
    }
}

async fn pass_through(flow: &Flow, guest: Stream, upstream: Upstream) -> Result<(), FlowError> {
    let mut upstream = ResetOnDrop(Some(upstream));
    let Some(server) = &mut upstream.0 else { return Ok(()) };
    let (mut from_guest, to_guest) = tokio::io::split(guest);
    let (from_server, to_server) = tokio::io::split(server);
    let upload = async {
        let (preamble, prefix) = sniff(&mut from_guest).await?;
        flow.check_preamble(&preamble)?;
        copy(PrefixedIo::new(prefix, from_guest), to_server).await
    };
    tokio::try_join!(upload, copy(from_server, to_guest))?;
    upstream.0 = None;
    Ok(())
}

/// Resets the connection when dropped, so that the server can't mistake a partial upload for a whole one.
struct ResetOnDrop(Option<Upstream>);

impl Drop for ResetOnDrop {
    fn drop(&mut self) {
        let _ = self.0.as_ref().map(|upstream| upstream.inner.stream.set_zero_linger());
    }
}

/// Copies one direction, and then half-closes it.
async fn copy(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Result<(), FlowError> {
    tokio::io::copy_buf(&mut BufReader::with_capacity(COPY_BUFFER_BYTES, from), &mut to).await?;
    // This fails only if that side is gone, and what it sent before going may still be on its way.
    let _ = to.shutdown().await;
    Ok(())
}
