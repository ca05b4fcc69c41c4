//! Finds the sandbox of a signed URL that names none.
//!
//! An SDK makes the signature itself, as a hash of the path and the sandbox's token, so only trying each token finds
//! the sandbox. That work is bounded instead: one search runs at a time, off the async threads, and an address whose
//! searches keep failing is refused without one.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use airlock_common::error::error;
use airlock_common::locks::lock;
use airlock_common::task::blocking;
use airlock_common::token_bucket::{Rate, TokenBucket};
use airlock_http::Connection;
use axum::extract::Request;
use tokio::sync::Semaphore;

use super::signature::{Signature, Signer, invalid_signature};
use crate::failure::{Failure, Outcome};
use crate::server::Shared;

const FAILURES: Rate = Rate { per_second: 2, burst: 100 };
/// Addresses share this many buckets, so that the table can't grow.
const BUCKETS: usize = 1024;
const MAX_WAITING: usize = 4096;

pub struct SignerSearch {
    hasher: RandomState,
    failures: Mutex<Vec<TokenBucket>>,
    places: Semaphore,
    turn: Arc<tokio::sync::Mutex<()>>,
}

fn refusal(cause: &str) -> Failure {
    error!(Exhausted, "{cause}; a URL whose host names its sandbox has no such limit")
        .with_retry_after(Duration::from_secs(1))
        .into()
}

impl SignerSearch {
    pub fn new() -> Self {
        Self {
            hasher: RandomState::new(),
            failures: Mutex::new(vec![TokenBucket::default(); BUCKETS]),
            places: Semaphore::new(MAX_WAITING),
            turn: Arc::default(),
        }
    }

    /// Returns the sandbox's id, and notes it in the request for [`super::signer`].
    pub async fn find(
        self: &Arc<Self>,
        server: &Shared,
        request: &mut Request,
        is_forwarded: bool,
    ) -> Outcome<String> {
        let signature = Signature::of(request)?;
        // The node that passed a request on has found its signer, and is not the client.
        let connection = request.extensions().get::<Arc<Connection>>().filter(|_| !is_forwarded);
        let bucket = connection.map(|connection| self.bucket_of(connection.peer.ip()));
        self.check_failures(bucket)?;
        let _place =
            self.places.try_acquire().map_err(|_| refusal("too many signed URLs are being checked"))?;
        let turn = self.turn.clone().lock_owned().await;
        self.check_failures(bucket)?;
        let search = self.clone();
        let server = server.clone();
        // The thread holds the turn and counts the failure, so a client gains nothing by hanging up.
        let found = blocking(move || {
            let _turn = turn;
            let found = server.tenants.records(|record| signature.is_by(&server, &record.id)).pop();
            if let (None, Some(bucket)) = (&found, bucket) {
                lock(&search.failures)[bucket].reserve(FAILURES, 1, Instant::now());
            }
            Ok(found.map(|record| record.id))
        });
        let id = found.await?.ok_or_else(invalid_signature)?;
        request.extensions_mut().insert(Signer(id.clone()));
        Ok(id)
    }

    /// One client usually has a whole /64 of IPv6.
    fn bucket_of(&self, address: IpAddr) -> usize {
        let client = match address.to_canonical() {
            IpAddr::V4(address) => u128::from(address.to_bits()),
            IpAddr::V6(address) => address.to_bits() >> 64 << 64,
        };
        self.hasher.hash_one(client) as usize % BUCKETS
    }

    fn check_failures(&self, bucket: Option<usize>) -> Outcome<()> {
        let Some(bucket) = bucket else { return Ok(()) };
        let mut copy = lock(&self.failures)[bucket];
        copy.try_take(FAILURES, Instant::now())
            .map_err(|_| refusal("this address has sent too many wrong signatures"))
    }
}
