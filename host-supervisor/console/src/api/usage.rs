//! What sandboxes use, from the samples that the health checks keep. Asking wakes nothing.

use airlock_core::guest::Sample;
use axum::Extension;
use axum::extract::{Path, Query};
use serde::Deserialize;
use serde_json::{Value, json};

use super::reply::{Caller, Id, Reply, rows};

const MAX_IDS: usize = 100;

#[derive(Deserialize)]
pub struct Ids {
    ids: String,
}

impl Ids {
    pub fn list(&self) -> Vec<&str> {
        self.ids.split(',').take(MAX_IDS).collect()
    }
}

fn describe(sample: Sample) -> Value {
    json!({
        "unix_ms": sample.unix_ms,
        "cpu_percent": sample.cpu_percent,
        "memory_used_bytes": sample.memory_used_bytes,
        "memory_total_bytes": sample.memory_total_bytes,
        "disk_used_bytes": sample.disk_used_bytes,
        "disk_total_bytes": sample.disk_total_bytes,
    })
}

pub async fn samples(Extension(visitor): Caller, Path(id): Id) -> Reply {
    rows(visitor.principal.sandbox(&id)?.past_samples().into_iter().map(describe))
}

/// Gives what only each sandbox's own node knows.
pub async fn activity(Extension(visitor): Caller, Query(ids): Query<Ids>) -> Reply {
    let here = ids.list().into_iter().filter_map(|id| {
        let sandbox = visitor.principal.sandbox(id).ok()?;
        let view = sandbox.view();
        let sample = sandbox.past_samples().pop().filter(|_| view.record.is_running());
        Some(json!({"id": id, "state": view.state().0, "sample": sample.map(describe)}))
    });
    rows(here.chain(visitor.gathered.iter().cloned()))
}
