//! Handles one inspected request: checks it, adds its secrets, forwards it, and logs it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use airlock_common::error::error;
use airlock_common::locks::lock;
use airlock_common::refusal::Refusal;
use airlock_common::text;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};

use super::inject::{InScope, Injected, inject};
use super::reply::{self, Reply};
use super::request_guard::RequestGuard;
use super::scrub::{PatternCache, Patterns};
use super::websocket::{Tunnel, Upgrade};
use super::{headers, sigv4, stray_placeholder};
use crate::audit::{Entry, Outcome};
use crate::effective_policy::EffectivePolicy;
use crate::flow::Flow;
use crate::http_client::{self, MAX_HEAD_BYTES, Protocol, STREAM_WINDOW, Sender};
use crate::policy::rule::Rule;
use crate::policy::{Request, RequestApproval};
use crate::secrets::Revealed;
use crate::session::MAX_REQUESTS;
use crate::share::OverQuota;
use crate::tcp::Socket;

const MAX_LOGGED_BYTES: usize = 256;
/// The values of one host's secrets may come to this, since the search for them takes hundreds of times more.
const MAX_REVEALED_BYTES: usize = MAX_HEAD_BYTES;
/// A request holds two heads, its secrets, and a part of each body that waits to be sent.
const REQUEST_BYTES: usize = 2 * MAX_HEAD_BYTES + MAX_REVEALED_BYTES + 2 * STREAM_WINDOW as usize;

/// The requests of one flow share this.
pub struct Exchange {
    pub flow: Arc<Flow>,
    pub sender: Result<Sender, String>,
    /// The host's own downloads have none.
    pub guest_socket: Option<Arc<Socket>>,
    pub protocol: Protocol,
    pub upgrade: Mutex<Option<Upgrade>>,
    pub pattern_cache: Mutex<PatternCache>,
}

/// Says how to answer a request that the gateway did not, or could not, forward.
enum ForwardError {
    /// The request's audit entry holds the reason.
    Status(StatusCode),
    /// The guest gets what the server did: a broken connection, which its client knows how to retry.
    Broken(hyper::Error),
}

fn deny(guard: &mut RequestGuard, status: StatusCode, reason: impl ToString) -> ForwardError {
    guard.update_entry(|entry| entry.denied(reason));
    ForwardError::Status(status)
}

fn over_quota(guard: &mut RequestGuard, reason: OverQuota) -> ForwardError {
    deny(guard, StatusCode::TOO_MANY_REQUESTS, reason)
}

fn fail(guard: &mut RequestGuard, reason: impl ToString) -> ForwardError {
    guard.update_entry(|entry| entry.failed(reason));
    ForwardError::Status(StatusCode::BAD_GATEWAY)
}

/// No front end adds advice to the audit log, which the operator reads with the CLI.
fn advice_for_log(refusal: &Refusal) -> String {
    match refusal {
        Refusal::NoSecret(_) => "; `airlock secret ls` lists them, and `airlock secret set` adds one",
        Refusal::SecretVariableUnset(_) => {
            ", then `airlock shutdown` so that the next command starts a new supervisor"
        }
        _ => "",
    }
    .into()
}

impl Exchange {
    pub async fn handle(
        self: Arc<Self>,
        mut request: hyper::Request<Incoming>,
    ) -> hyper::Result<Response<Reply>> {
        let for_log = |text: &str| text::line(&text.as_bytes()[..text.len().min(MAX_LOGGED_BYTES)]);
        let method = for_log(request.method().as_str());
        let path = for_log(request.uri().path());
        let mut guard =
            RequestGuard::new(self.flow.clone(), Entry { method, path, ..self.flow.entry("request") });
        let guest_upgrade = headers::asks_for_websocket(&request).then(|| hyper::upgrade::on(&mut request));
        *lock(&self.upgrade) = guest_upgrade.as_ref().map(|_| Upgrade::Requested);
        let outcome = self.forward(request, guest_upgrade.is_some(), &mut guard).await;
        let (mut response, patterns, decoder) = match outcome {
            Ok(answered) => answered,
            Err(ForwardError::Broken(error)) => return Err(error),
            Err(ForwardError::Status(status)) => {
                *lock(&self.upgrade) = None;
                guard.entry.status = status.as_u16().into();
                return Ok(reply::gateway_error(status, &guard.entry.reason));
            }
        };
        let guest_upgrade = guest_upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        let Some(guest) = guest_upgrade else {
            *lock(&self.upgrade) = None;
            return Ok(response.map(|body| Reply::relay(body, patterns, decoder, guard)));
        };
        let tunnel = Tunnel { guest, server: hyper::upgrade::on(&mut response), patterns, guard };
        *lock(&self.upgrade) = Some(Upgrade::Accepted(Box::new(tunnel)));
        Ok(response.map(|_| Reply::Local(None)))
    }

    async fn forward(
        &self,
        request: hyper::Request<Incoming>,
        is_websocket: bool,
        guard: &mut RequestGuard,
    ) -> Result<(Response<Incoming>, Option<Arc<Patterns>>, Option<reply::Decoder>), ForwardError> {
        let (mut head, body) = request.into_parts();
        let egress = &self.flow.session.egress;
        let effective = egress.effective_policy();
        let approval = self.check(&effective, &head, guard)?;
        guard.memory.grow(REQUEST_BYTES).map_err(|reason| over_quota(guard, reason))?;
        let sender = self.sender.as_ref().map_err(|reason| fail(guard, reason))?;
        let (later, reopened);
        let (effective, approval, sender) = if approval.checkpoint {
            reopened = self.wait_for_checkpoint(sender, guard).await?;
            // The wait may have been long, and the rules or secrets may have changed.
            later = egress.effective_policy();
            (&later, self.check(&later, &head, guard)?, reopened.as_ref().unwrap_or(sender))
        } else {
            (&effective, approval, sender)
        };
        let revealed_secrets = self.reveal(effective, &approval).await.map_err(|error| {
            // The cause may name the host's files, which are not the guest's business.
            self.flow.session.record(guard.entry.clone().failed(error.advise(advice_for_log)));
            fail(guard, "a secret's value could not be had; `airlock egress log` says why")
        })?;
        let patterns = lock(&self.pattern_cache)
            .patterns_of(revealed_secrets.iter().map(|(_, secret)| secret), || egress.reservation())
            .map_err(|reason| over_quota(guard, reason))?;
        headers::normalize(&mut head, &self.flow.to, is_websocket, patterns.is_some());
        let is_head = head.method == Method::HEAD;
        let traffic = guard.traffic.clone();
        let body = body.map_frame(move |frame| {
            traffic.sent.fetch_add(frame.data_ref().map_or(0, Bytes::len) as u64, Relaxed);
            frame
        });
        let in_scope: Vec<_> = revealed_secrets
            .iter()
            .filter(|(index, _)| approval.secrets.contains(index))
            .map(|(index, revealed)| InScope { index: *index, secret: &effective.secrets[*index], revealed })
            .collect();
        let injected = inject(&mut head, body.boxed(), &in_scope, &self.flow.session).await;
        let Injected { body, sent } = injected.map_err(|(status, reason)| deny(guard, status, reason))?;
        guard.entry.secrets =
            sent.iter().map(|&index| effective.secrets[index].record.name.clone()).collect();
        self.note_stray_placeholder(effective, &approval, &head, guard);

        let version = head.version;
        let mut response = sender.send(hyper::Request::from_parts(head, body)).await.map_err(|error| {
            let bad_gateway = fail(guard, format_args!("the server gave no answer: {error}"));
            if error.is_parse() { bad_gateway } else { ForwardError::Broken(error) }
        })?;
        guard.entry.status = response.status().as_u16().into();
        if response.status() == StatusCode::UNAUTHORIZED {
            sent.iter().for_each(|&index| effective.secrets[index].invalidate());
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS && !is_websocket {
            return Err(fail(guard, "the server switched protocols unasked"));
        }
        // A signing key is never sent, and stored objects must keep their length, encoding and checksum.
        let is_signed_only = revealed_secrets.iter().all(|(_, secret)| secret.aws.is_some());
        let is_stored = response.status().is_success() && !sigv4::may_echo(&self.flow.to.target.to_string());
        let patterns = patterns.filter(|_| !(is_signed_only && is_stored));
        let Some(scrubbing) = &patterns else { return Ok((response, None, None)) };
        // A scrubbed body has no length, so it needs chunks even if the server has none.
        *response.version_mut() = version;
        let decoder =
            reply::scrub_head(&mut response, scrubbing, is_head).map_err(|reason| fail(guard, reason))?;
        Ok((response, patterns, decoder))
    }

    /// Returns a new connection to the server, if that closed the idle one meanwhile.
    async fn wait_for_checkpoint(
        &self,
        sender: &Sender,
        guard: &mut RequestGuard,
    ) -> Result<Option<Sender>, ForwardError> {
        let Flow { session, to, resolved, .. } = &*self.flow;
        let (Some(hook), Some(guest)) = (session.egress.request_hook(), &self.guest_socket) else {
            return Ok(None);
        };
        let Entry { method, host, path, .. } = &guard.entry;
        let checkpoint = hook(format!("{method} {host}{path}"));
        tokio::select! {
            () = checkpoint => {}
            () = guest.hung_up() => {
                return Err(fail(guard, "the guest hung up while the request waited for a checkpoint"));
            }
        }
        if !sender.is_closed().await {
            return Ok(None);
        }
        let effective = session.egress.effective_policy();
        let share = &session.egress.share;
        let reopening =
            Box::pin(http_client::open(&effective.settings, to, vec![*resolved], self.protocol, share));
        reopening.await.map(Some).map_err(|error| fail(guard, error))
    }

    fn check<'a>(
        &self,
        effective: &'a EffectivePolicy,
        head: &Parts,
        guard: &mut RequestGuard,
    ) -> Result<RequestApproval<'a>, ForwardError> {
        let Flow { to, resolved, .. } = &*self.flow;
        if guard.slot.is_none() {
            let reason = format_args!("{MAX_REQUESTS} requests are under way already");
            return Err(deny(guard, StatusCode::TOO_MANY_REQUESTS, reason));
        }
        if head.method == Method::CONNECT {
            return Err(deny(
                guard,
                StatusCode::FORBIDDEN,
                "CONNECT would open a tunnel that can't be inspected",
            ));
        }
        if let Some(other) = headers::mismatched_host(head, &to.target) {
            let reason = format_args!("its Host is {other}, not {}", to.target);
            return Err(deny(guard, StatusCode::MISDIRECTED_REQUEST, reason));
        }
        let request = Request {
            method: head.method.to_string(),
            path: head.uri.path().into(),
            over_tls: self.protocol.over_tls,
        };
        // The request is listed before the verdict, so that no change of policy can miss it.
        lock(&self.flow.requests).insert(guard.id, request.clone());
        let approval = effective.policy.check_request(to, *resolved, &request).map_err(|refusal| {
            lock(&self.flow.requests).remove(&guard.id);
            let needs = Some(format!("{} {to}{}", guard.entry.method, guard.entry.path));
            // The suggested rule may be pasted into a shell.
            let is_shell_safe =
                |rule: &String| rule.bytes().all(|c| c.is_ascii_alphanumeric() || b" :/-._%@+=".contains(&c));
            let needs = needs
                .filter(|rule| is_shell_safe(rule) && Rule::parse(rule, &[]).is_ok())
                .unwrap_or_default();
            guard.update_entry(|entry| Entry { needs, ..entry }.refused(&refusal));
            ForwardError::Status(StatusCode::FORBIDDEN)
        })?;
        guard.entry.rule = approval.rule.text.clone();
        guard.entry.needs = match (approval.secrets.is_empty(), approval.rule.is_http()) {
            (false, _) => String::new(),
            (true, true) => approval.rule.text.clone(),
            (true, false) => to.to_string(),
        };
        Ok(approval)
    }

    fn note_stray_placeholder(
        &self,
        effective: &EffectivePolicy,
        approval: &RequestApproval,
        head: &Parts,
        guard: &mut RequestGuard,
    ) {
        if !stray_placeholder::may_have_any(head) {
            return;
        }
        let advice = effective.secrets.iter().enumerate().find_map(|(index, secret)| {
            stray_placeholder::advice(head, &self.flow.to.target, secret, approval.secrets.contains(&index))
        });
        if let Some(advice) = advice {
            self.flow.session.egress.audit.advise(&advice);
            guard.entry.reason = advice;
        }
    }

    /// Reveals every secret of this host, by index, since a reply may echo one from an earlier request.
    async fn reveal(
        &self,
        effective: &EffectivePolicy,
        approval: &RequestApproval<'_>,
    ) -> airlock_common::error::Result<Vec<(usize, Revealed)>> {
        let mut revealed_secrets = Vec::new();
        let mut total_bytes = 0;
        for (index, secret) in effective.secrets.iter().enumerate() {
            if secret.grant.hosts.iter().any(|rule| rule.matches_host(&self.flow.to.target)) {
                match secret.reveal().await {
                    Ok(revealed) => {
                        total_bytes += revealed.size();
                        revealed_secrets.push((index, revealed));
                    }
                    Err(error) if approval.secrets.contains(&index) => return Err(error),
                    Err(_) => {}
                }
            }
            if total_bytes > MAX_REVEALED_BYTES {
                let limit = MAX_REVEALED_BYTES >> 10;
                return Err(error!(
                    Invalid,
                    "this host's secrets and header rules hold over {limit} KiB; give it fewer"
                ));
            }
        }
        Ok(revealed_secrets)
    }
}
