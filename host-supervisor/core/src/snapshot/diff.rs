//! Which files differ between two states of a sandbox. Each guest reports its own against the template.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::error::{Result, error};
use airlock_common::job::Records;
use airlock_protocol::guest::difference::Kind;
use airlock_protocol::guest::{Difference, Empty, work};

use crate::guest::{self, Guest};

const DEADLINE: Duration = Duration::from_secs(600);
const MAX_PATHS: usize = 2_000_000;
const MAX_REPORT: u64 = 256 << 20;

/// For each path, how it differs from the template, and its version.
pub type Report = BTreeMap<Vec<u8>, (Kind, Vec<i64>)>;

pub async fn report(guest: &Arc<Guest>) -> Result<Report> {
    guest::within(DEADLINE, receive(guest)).await
}

async fn receive(guest: &Arc<Guest>) -> Result<Report> {
    let mut records = Records::new(guest.start(work::Kind::Differences(Empty {})).await?);
    let mut report = Report::new();
    while let Some(mut difference) = records.next::<Difference>().await? {
        if report.len() == MAX_PATHS || records.bytes_read() > MAX_REPORT {
            return Err(error!(Exhausted, "too many files differ to list them"));
        }
        let version = difference.version.drain(..).take(8).collect();
        report.insert(std::mem::take(&mut difference.path), (difference.kind(), version));
    }
    Ok(report)
}

/// An empty `before` is the template. What was inside a deleted folder is left out.
pub fn between(before: &Report, after: &Report) -> Vec<Difference> {
    let mut changes = BTreeMap::new();
    for path in before.keys().chain(after.keys()) {
        let old = before.get(path);
        let new = after.get(path);
        // A path that a report leaves out is as the template has it.
        let in_template = old.or(new).is_some_and(|(kind, _)| *kind != Kind::Added);
        let exists =
            |entry: Option<&(Kind, _)>| entry.map_or(in_template, |(kind, _)| *kind != Kind::Deleted);
        match (exists(old), exists(new)) {
            (false, true) => changes.insert(&path[..], Kind::Added),
            (true, false) => changes.insert(path, Kind::Deleted),
            (true, true) if old != new => changes.insert(path, Kind::Changed),
            _ => None,
        };
    }
    let parent_is_deleted = |path: &[u8]| {
        path.iter().rposition(|&byte| byte == b'/').and_then(|slash| changes.get(&path[..slash]))
            == Some(&Kind::Deleted)
    };
    let shown = changes.iter().filter(|(path, _)| !parent_is_deleted(path));
    shown
        .map(|(path, &kind)| Difference { kind: kind.into(), path: path.to_vec(), version: Vec::new() })
        .collect()
}

#[test]
fn two_reports_give_what_happened_between_them() {
    use Kind::{Added, Changed, Deleted};
    let report = |rows: &[(&str, Kind, i64)]| {
        rows.iter().map(|&(path, kind, version)| (path.into(), (kind, vec![version]))).collect()
    };
    let before = report(&[
        ("/same", Added, 1),
        ("/edited", Added, 1),
        ("/gone", Added, 1),
        ("/back", Deleted, 0),
        ("/old", Deleted, 0),
    ]);
    let after = report(&[
        ("/same", Added, 1),
        ("/edited", Added, 2),
        ("/back", Changed, 1),
        ("/old", Deleted, 0),
        ("/tree", Deleted, 0),
        ("/tree/leaf", Deleted, 0),
    ]);
    let found: Vec<_> = between(&before, &after)
        .into_iter()
        .map(|row| (row.kind(), String::from_utf8(row.path).unwrap()))
        .collect();
    assert_eq!(
        found,
        [(Added, "/back"), (Changed, "/edited"), (Deleted, "/gone"), (Deleted, "/tree")]
            .map(|(kind, path)| (kind, path.into()))
    );
}
