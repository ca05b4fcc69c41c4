//! What sandboxes use, and have used.

use airlock_common::units;
use airlock_core::guest::Sample;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::task::JoinSet;

use super::extract::{Caller, OwnSandbox};
use super::page::{self, Query};
use super::times::timestamp;
use crate::failure::{Failure, Outcome};

const MAX_SANDBOXES: usize = 100;
/// A client that asks for "until now" has read its clock a moment before ours.
const CLOCK_SLACK_S: u64 = 2;

fn to_json(sample: &Sample) -> Value {
    json!({
        "timestamp": timestamp(sample.unix_ms),
        "timestampUnix": sample.unix_ms / 1000,
        "cpuCount": sample.cpus,
        "cpuUsedPct": (f64::from(sample.cpu_percent) * 100.0).round() / 100.0,
        "memUsed": sample.memory_used_bytes,
        "memTotal": sample.memory_total_bytes,
        "memCache": sample.memory_cached_bytes,
        "diskUsed": sample.disk_used_bytes,
        "diskTotal": sample.disk_total_bytes,
    })
}

/// If the interval includes the present, the last sample is taken now.
pub async fn over_time(OwnSandbox(sandbox): OwnSandbox, query: Query) -> Outcome<Json<Vec<Value>>> {
    let start = page::number(&query, "start")?.unwrap_or(0);
    let end = page::number(&query, "end")?.unwrap_or(u64::MAX);
    let mut samples = sandbox.past_samples();
    samples.retain(|sample| (start..=end).contains(&(sample.unix_ms / 1000)));
    if (start..=end.saturating_add(CLOCK_SLACK_S)).contains(&units::since_epoch().as_secs()) {
        samples.extend(sandbox.current_sample().await);
    }
    Ok(Json(samples.iter().map(to_json).collect()))
}

/// The reply for many sandboxes. In a cluster, a request also carries one, with what the other nodes gave.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LatestSamples {
    pub sandboxes: Map<String, Value>,
}

pub fn sampled_ids(query: &Query) -> Outcome<Vec<&str>> {
    let mut ids = page::list(query, "sandbox_ids");
    ids.sort_unstable();
    ids.dedup();
    if !(1..=MAX_SANDBOXES).contains(&ids.len()) {
        return Err(Failure::invalid(format_args!("give sandbox_ids, with up to {MAX_SANDBOXES} ids")));
    }
    Ok(ids)
}

/// Only running sandboxes are in the reply. A guest is asked only if it has no recent sample.
pub async fn latest(
    Extension(tenant): Caller,
    gathered: Option<Extension<LatestSamples>>,
    query: Query,
) -> Outcome<Json<LatestSamples>> {
    let mut sampling = JoinSet::new();
    for sandbox in sampled_ids(&query)?.into_iter().filter_map(|id| tenant.sandbox(id)) {
        sampling.spawn(async move {
            let id = sandbox.with_record(|record| record.is_running().then(|| record.id.clone()))?;
            Some((id, to_json(&sandbox.recent_sample().await?)))
        });
    }
    let mut reply = gathered.map(|gathered| gathered.0).unwrap_or_default();
    reply.sandboxes.extend(sampling.join_all().await.into_iter().flatten());
    Ok(Json(reply))
}
