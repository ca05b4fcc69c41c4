//! An allowed connection, which is checked again whenever the policy changes.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, OnceLock};

use airlock_common::locks::lock;

use crate::audit::{Entry, Outcome};
use crate::policy::{ConnectionApproval, Destination, Refusal, Request, ResolvedAddress, Target};
use crate::session::Session;
use crate::sniff::Preamble;

pub struct Flow {
    pub session: Arc<Session>,
    pub to: Destination,
    pub resolved: ResolvedAddress,
    pub approval: ConnectionApproval,
    /// This is set only for a connection that was made by address.
    sni: OnceLock<String>,
    /// These inspected requests are in flight, each under a unique id.
    pub requests: Mutex<HashMap<u64, Request>>,
}

/// Says why a flow ended early.
pub enum FlowError {
    /// The policy refuses it.
    Refused(Refusal),
    /// The gateway denies it, whatever the rules say.
    Denied(String),
    Failed(String),
}

impl From<io::Error> for FlowError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Flow {
    pub fn new(
        session: Arc<Session>,
        to: Destination,
        resolved: ResolvedAddress,
        approval: ConnectionApproval,
    ) -> Self {
        Self { session, to, resolved, approval, sni: OnceLock::new(), requests: Mutex::default() }
    }

    pub fn entry(&self, kind: &str) -> Entry {
        Entry { address: self.resolved.address.to_string(), ..Entry::about(kind, &self.to) }
            .allowed(&self.approval.rule)
    }

    /// Waits until the policy no longer allows the flow as it is.
    pub async fn revoked(&self) -> FlowError {
        let mut revisions = self.session.egress.revisions();
        loop {
            if let Err(error) = self.recheck() {
                return error;
            }
            let _ = revisions.changed().await;
        }
    }

    fn recheck(&self) -> Result<(), FlowError> {
        let policy = &self.session.egress.loaded_policy().policy;
        if policy.check_connection(&self.to, Some(self.resolved)).map_err(FlowError::Refused)?.inspect
            && !self.approval.inspect
        {
            return Err(FlowError::Denied(
                "a secret or a rule on requests now applies, so it must be opened again".into(),
            ));
        }
        self.sni
            .get()
            .map_or(Ok(()), |name| policy.check_sni(name, self.to.port))
            .map_err(FlowError::Refused)?;
        let mut requests = lock(&self.requests).clone().into_values();
        requests
            .try_for_each(|request| policy.check_request(&self.to, self.resolved, &request).map(drop))
            .map_err(FlowError::Refused)
    }

    /// Many hosts share one address, so TLS must ask for the name that was allowed.
    pub fn check_preamble(&self, preamble: &Preamble) -> Result<(), FlowError> {
        match (preamble, &self.to.target) {
            (Preamble::Unreadable(why), _) => Err(FlowError::Denied(format!("its TLS hello {why}"))),
            (Preamble::Tls { name: Some(name), .. }, Target::Address(_)) if !self.approval.inspect => {
                self.sni.get_or_init(|| name.clone());
                self.recheck()
            }
            (Preamble::Tls { name: Some(name), .. }, target) if *name != target.to_string() => {
                Err(FlowError::Denied(format!("its SNI is {name}, not {target}")))
            }
            _ => Ok(()),
        }
    }
}
