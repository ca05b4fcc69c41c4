//! The version of all that is in etcd and the bucket, and the step from the first to the second.
//!
//! A cluster begins in the first format, which every release can join. Once every live node can read encrypted
//! objects, a node that wants to write them raises the format, for good. An older node then can't take a lease.
//! One that is joining at that very moment gets in, and `node ls` warns of it. It destroys nothing: it takes an
//! encrypted manifest for a damaged one, and its collector stops at that before it deletes any object.

use airlock_common::error::{Error, Result, error};
use serde_json::json;

use super::etcd::{Action, Condition};
use super::mirror::Mirror;
use super::placement::Node;
use super::records::{SharedRecords, node_key};

/// Its value is the format, and a hash of the nodes' keys.
pub const FINGERPRINT_KEY: &str = "fingerprint";
pub const FIRST_FORMAT: u32 = 1;
const ENCRYPTED_FORMAT: u32 = 2;
pub const NEWEST_FORMAT: u32 = ENCRYPTED_FORMAT;

pub fn too_new() -> Error {
    error!(Refused, "the cluster is in a newer format; upgrade this Airlock")
}

pub fn has_encryption_started(mirror: &Mirror) -> bool {
    mirror.get::<(u32, String)>(FINGERPRINT_KEY).0.is_some_and(|(format, _)| format >= ENCRYPTED_FORMAT)
}

/// Raises the format if every live node is ready. Returns whether encrypted objects may be written.
pub async fn start_encryption(records: &SharedRecords) -> Result<bool> {
    let mirror = &records.mirror;
    let (fingerprint, modified) = mirror.get::<(u32, String)>(FINGERPRINT_KEY);
    let (format, keys) = fingerprint
        .ok_or_else(|| error!(Unavailable, "the cluster's fingerprint is gone from etcd; restart a node"))?;
    if format >= ENCRYPTED_FORMAT {
        return Ok(true);
    }
    let can_decrypt =
        |json: &String| serde_json::from_str(json).is_ok_and(|node: Node| node.encrypt.is_some());
    if !mirror.under(&node_key("")).iter().all(can_decrypt) {
        return Ok(false);
    }
    let raise = Action::Put(FINGERPRINT_KEY.into(), json!((ENCRYPTED_FORMAT, keys)).to_string(), 0);
    match records.write(vec![Condition::Modified(FINGERPRINT_KEY.into(), modified)], vec![raise]).await {
        Ok(()) => tracing::info!("every node can read encrypted objects, so encryption has started"),
        Err(error) => {
            // Another node may have been quicker.
            mirror.refresh(FINGERPRINT_KEY).await?;
            if !has_encryption_started(mirror) {
                return Err(error);
            }
        }
    }
    Ok(true)
}
