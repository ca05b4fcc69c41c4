//! Charges a key for the memory that the supervisor itself takes to list the files of a build's images.

use std::cell::Cell;
use std::rc::Rc;

use airlock_common::OPERATOR;
use airlock_common::error::Result;
use airlock_common::units::{MIB, size};

use super::build::ImageBuild;
use crate::account::{Resource, Usage};

/// This part of a build's memory comes free, so that a build whose VM fills the quota can still run.
const ALLOWANCE_DIVISOR: u64 = 4;
/// The key chooses a build's size, and this memory is the supervisor's own.
const MAX_ALLOWANCE: u64 = 256 * MIB;

/// Runs `work` on this thread. It fails rather than waits for room, since the build holds some already.
pub fn charged<T>(build: &ImageBuild, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let ImageBuild { vms, config, request, .. } = build;
    if request.owner == OPERATOR {
        return work();
    }
    let allowance =
        request.reserved.map_or(0, |machine| machine.memory_bytes / ALLOWANCE_DIVISOR).min(MAX_ALLOWANCE);
    let home = vms.home.clone();
    let config = config.clone();
    let mut allocation = vms.ledger.node_allocation(&request.owner);
    let refusal = Rc::new(Cell::new(None));
    let refused = refusal.clone();
    let may_hold = move |bytes: u64| {
        let wanted = Usage::default().with(Resource::Memory, bytes.saturating_sub(allowance));
        bytes <= allowance
            || allocation
                .claim_usage(&home, &config, wanted)
                .map_err(|error| refused.set(Some(error)))
                .is_ok()
    };
    airlock_image::with_memory_budget(may_hold, work).map_err(|error| match refusal.take() {
        Some(refusal) => refusal.with_prefix(format_args!(
            "the build has so many files that their list takes over {} of memory, and the rest is charged",
            size(allowance)
        )),
        None => error,
    })
}
