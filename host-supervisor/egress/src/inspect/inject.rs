//! Puts secrets into a request that is in their scope.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::http::request::Parts;
use sha2::{Digest, Sha256};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::sigv4::{Claim, Payload};
use crate::http_client::Body;
use crate::secrets::{Revealed, Secret, placeholder};
use crate::session::{MAX_BUFFERED_BYTES, Session};
use crate::share::Reservation;

const BODY_TIMEOUT: Duration = Duration::from_secs(600);

/// The guest gets this status and reason.
pub type Rejection = (StatusCode, String);

pub struct InScope<'a> {
    /// This indexes the policy's secrets.
    pub index: usize,
    pub secret: &'a Secret,
    pub revealed: &'a Revealed,
}

pub struct Injected {
    pub body: Body,
    /// These index the secrets that were used.
    pub sent: Vec<usize>,
}

pub async fn inject(
    head: &mut Parts,
    mut body: Body,
    secrets: &[InScope<'_>],
    session: &Session,
) -> Result<Injected, Rejection> {
    // A request that is signed with other keys, or with none, goes as it is.
    let signer = Claim::of(head).and_then(|claim| {
        let signer = secrets.iter().find(|one| placeholder(&one.revealed.name) == claim.key_id)?;
        Some((claim, signer.index, signer.revealed.aws.as_ref()?))
    });
    let mut sent = fill_places(head, secrets)?;
    let Some((claim, index, keys)) = signer else { return Ok(Injected { body, sent }) };
    let payload = match Payload::of(head) {
        Payload::Declared(payload) => payload,
        Payload::SignedChunks => {
            let reason = "a body whose chunks are signed can't be signed again; turn off the SDK's payload signing or chunked encoding";
            return Err((StatusCode::BAD_REQUEST, reason.into()));
        }
        Payload::Undeclared => {
            let too_slow =
                |_| (StatusCode::REQUEST_TIMEOUT, "the body to be signed came too slowly".to_owned());
            let reading = read_whole(body, &session.buffered, session.egress.reservation());
            let data = timeout(BODY_TIMEOUT, reading).await.map_err(too_slow)??;
            let hash = hex::encode(Sha256::digest(&data));
            body = Full::new(data).map_err(|never| match never {}).boxed();
            hash
        }
    };
    claim.sign(head, keys, payload, SystemTime::now()).ok_or_else(|| {
        (
            StatusCode::BAD_REQUEST,
            "it can't be signed, since its target or a signed header is malformed".to_owned(),
        )
    })?;
    sent.push(index);
    Ok(Injected { body, sent })
}

/// Of two secrets for one place, the first wins, unless the guest put the other's placeholder there.
fn fill_places(head: &mut Parts, secrets: &[InScope]) -> Result<Vec<usize>, Rejection> {
    let mut chosen: Vec<_> = secrets
        .iter()
        .filter(|one| !one.secret.signs())
        .map(|one| (one.secret.place_in(head), one))
        .collect();
    chosen.sort_by_cached_key(|&(place, one)| {
        (place.key(), !place.holds(head, &placeholder(&one.revealed.name)))
    });
    chosen.dedup_by_key(|&mut (place, _)| place.key());
    for (place, InScope { revealed, .. }) in &chosen {
        let no_room =
            || (StatusCode::BAD_REQUEST, format!("its target has no room for the secret {}", revealed.name));
        place.fill(head, &revealed.value).ok_or_else(no_room)?;
    }
    Ok(chosen.iter().map(|(_, one)| one.index).collect())
}

/// It never waits for the budget, since two half-read bodies could wait for each other.
async fn read_whole(
    mut body: Body,
    budget: &Arc<Semaphore>,
    memory: Reservation,
) -> Result<Bytes, Rejection> {
    let mut whole = Buffered { data: Vec::new(), permit: None, memory };
    while let Some(frame) = body.frame().await {
        let frame =
            frame.map_err(|error| (StatusCode::BAD_REQUEST, format!("its body broke off: {error}")))?;
        let Some(data) = frame.data_ref() else { continue };
        let len = data.len().try_into().unwrap_or(u32::MAX);
        let permit = budget.clone().try_acquire_many_owned(len).map_err(|_| {
            let limit = MAX_BUFFERED_BYTES >> 20;
            let reason = format!("bodies that must be hashed to be signed take up to {limit} MiB at a time; send less, or state the hash in x-amz-content-sha256");
            (StatusCode::PAYLOAD_TOO_LARGE, reason)
        })?;
        match &mut whole.permit {
            Some(held) => held.merge(permit),
            None => whole.permit = Some(permit),
        }
        whole
            .memory
            .grow(data.len())
            .map_err(|reason| (StatusCode::TOO_MANY_REQUESTS, reason.to_string()))?;
        whole.data.extend_from_slice(data);
    }
    Ok(Bytes::from_owner(whole))
}

/// A body counts against the budget for as long as anything holds its bytes.
struct Buffered {
    data: Vec<u8>,
    permit: Option<OwnedSemaphorePermit>,
    memory: Reservation,
}

impl AsRef<[u8]> for Buffered {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

#[tokio::test]
async fn bodies_share_one_budget() {
    let budget = Arc::new(Semaphore::new(10));
    let body = || Full::new(Bytes::from("123456")).map_err(|never| match never {}).boxed();
    let read = |quota| read_whole(body(), &budget, Reservation::new(Arc::default(), quota));
    let first = read(None).await.unwrap();
    assert_eq!(first, "123456");
    assert_eq!(read(None).await.unwrap_err().0, StatusCode::PAYLOAD_TOO_LARGE);
    drop(first);
    assert_eq!(read(Some(5)).await.unwrap_err().0, StatusCode::TOO_MANY_REQUESTS);
    assert!(read(Some(6)).await.is_ok());
}
