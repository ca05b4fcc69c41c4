//! Asks a guest, within bounds of time and size.

use std::time::Duration;

use airlock_common::error::{Context, Result, error, from_failure, unexpected};
use airlock_common::job::Records;
use airlock_core::sandbox::{GuestHandle, Sandbox};
use airlock_protocol::guest::{Empty, ProcessInfo, Request, reply, request, work};
use tokio::sync::SemaphorePermit;
use tokio::time::timeout;

use crate::failure::{Failure, Outcome};
use crate::visitor::Visitor;

const DEADLINE: Duration = Duration::from_secs(60);
const MAX_RECORDS: usize = 2000;
const MAX_RECORDS_BYTES: usize = 1 << 20;

async fn before_deadline<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| error!(Unavailable, "the sandbox took too long to answer; try again, or roll it back");
    timeout(DEADLINE, work).await.map_err(late)?
}

/// The work must be the guest's, since its error is shown to an owner.
pub async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Outcome<T> {
    before_deadline(work).await.map_err(Failure::from_guest)
}

/// Wakes a sandbox that is only idle.
pub async fn reach(sandbox: &Sandbox) -> Outcome<GuestHandle> {
    Ok(before_deadline(sandbox.guest()).await?)
}

/// Returns the guest, and one of the visitor's turns at reading from guests.
pub async fn take_turn<'a>(visitor: &'a Visitor, id: &str) -> Outcome<(GuestHandle, SemaphorePermit<'a>)> {
    let sandbox = visitor.principal.sandbox(id)?;
    let turn = visitor.share.guest_reads.acquire().await.context("waiting for a turn")?;
    Ok((reach(&sandbox).await?, turn))
}

pub async fn call(guest: &GuestHandle, kind: request::Kind) -> Outcome<Option<reply::Kind>> {
    match in_time(guest.call(Request { id: String::new(), kind: Some(kind) })).await?.kind {
        Some(reply::Kind::Failure(failure)) => Err(Failure::from_guest(from_failure(failure))),
        reply => Ok(reply),
    }
}

/// The oldest comes first.
pub async fn processes(guest: &GuestHandle) -> Outcome<Vec<ProcessInfo>> {
    match call(guest, request::Kind::Processes(Empty {})).await? {
        Some(reply::Kind::Processes(list)) => Ok(list.processes),
        _ => Err(Failure::from_guest(unexpected())),
    }
}

/// Returns the first of a job's records, and whether it has more.
pub async fn first_records<M: prost::Message + Default>(
    visitor: &Visitor,
    id: &str,
    work: work::Kind,
) -> Outcome<(Vec<M>, bool)> {
    let (guest, _turn) = take_turn(visitor, id).await?;
    in_time(async {
        let mut records = Records::new(guest.start(work).await?);
        let mut first = Vec::new();
        let mut bytes = 0;
        while let Some(record) = records.next::<M>().await? {
            bytes += record.encoded_len();
            if first.len() == MAX_RECORDS || bytes > MAX_RECORDS_BYTES {
                return Ok((first, true));
            }
            first.push(record);
        }
        Ok((first, false))
    })
    .await
}
