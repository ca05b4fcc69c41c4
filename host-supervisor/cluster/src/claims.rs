//! Lets one request make its sandboxes once, however many nodes try it.
//!
//! Such a request has an idempotency key: the client's, or one that a node adds before it passes the request on.
//! The transaction that records the sandboxes also creates the key's *claim*, and holds only if there is none. So
//! of two tries one wins, and the other ends its VMs.
//!
//! A node that gets no reply tries to create the claim itself. Either it succeeds, and the try that may still be
//! under way can never commit, or that try has committed, and the records say what it made.
//!
//! A claim outlives its sandboxes, so that a slow try can't follow a kill, and expires after some minutes.

use std::sync::Mutex;
use std::time::Duration;

use airlock_common::error::Result;
use airlock_common::locks::lock;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::etcd::{Action, Etcd};

const CLAIM_TTL: Duration = Duration::from_secs(600);
/// The claims of this long share one lease.
const LEASE_REUSE: Duration = Duration::from_secs(60);

pub fn claim_key(owner: &str, idempotency_key: &str) -> String {
    format!("claims/{}", hex::encode(&Sha256::digest(format!("{owner}\0{idempotency_key}"))[..16]))
}

/// The lease that claims expire with, and when it was asked for.
#[derive(Default)]
pub struct ClaimLease(Mutex<Option<(i64, Instant)>>);

impl ClaimLease {
    pub async fn put(&self, etcd: &Etcd, claim: &str) -> Result<Action> {
        let recent = lock(&self.0).filter(|(_, asked)| asked.elapsed() < LEASE_REUSE);
        let lease = match recent {
            Some((lease, _)) => lease,
            None => {
                let asked = Instant::now();
                let lease = etcd.grant(CLAIM_TTL).await?;
                *lock(&self.0) = Some((lease, asked));
                lease
            }
        };
        Ok(Action::Put(claim.into(), String::new(), lease))
    }
}
