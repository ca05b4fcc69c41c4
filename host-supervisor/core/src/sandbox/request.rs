//! All that a sandbox's task can be asked to do.

use std::sync::Arc;

use airlock_common::error::Result;
use airlock_egress::{Rules, RulesUpdate};
use tokio::sync::oneshot;

use crate::launcher::RestoreOptions;
use crate::snapshot::Snapshot;

pub enum Request {
    /// Someone needs the guest, so a sandbox that is only idle resumes.
    Wake,
    /// A pause that `wakes` is the supervisor's idea, for idleness or a shutdown.
    Pause {
        wakes: bool,
    },
    /// Pauses the sandbox, and stops the time that it has left.
    Suspend {
        keep_memory: bool,
    },
    Resume(RestoreOptions),
    /// Grows the disk. If the options are cold, the sandbox first boots again, from any state.
    Resize(RestoreOptions),
    /// With a name, which may be empty, the snapshot is kept as a checkpoint.
    Snapshot(Option<String>),
    /// Takes an automatic checkpoint, for the guest's request that the gateway is about to send.
    CheckpointFor {
        trigger: String,
    },
    Rollback {
        checkpoint: Arc<Snapshot>,
        options: RestoreOptions,
        hold: bool,
    },
    /// Lets a held sandbox go on, as a `Resume` also does.
    Release,
    Remove,

    SetEgress(RulesUpdate),
    /// Does the same for a key's owner, who must have room for the larger record.
    SetEgressWithinQuota(RulesUpdate),
    /// Replaces all of the rules, which the caller has checked, and the front end's notes on them.
    ReplaceNetwork {
        rules: Rules,
        notes: serde_json::Value,
    },
    /// Sets when the sandbox's time is up.
    SetExpiry {
        unix_ms: u64,
        may_shorten: bool,
    },
    /// Sets how long a suspension may last. For one that has begun, it counts from now.
    SetRetention {
        ms: Option<u64>,
    },
    /// The next supervisor removes such a sandbox.
    MakeEphemeral,
    /// Stores the record as it is, for a cluster whose copy has fallen behind.
    RewriteRecord,
    /// Does nothing, but is answered only after all that was asked before it.
    Barrier,

    /// Gives the sandbox to another node of the cluster.
    HandOver {
        to: String,
        may_pause: bool,
    },
    /// Destroys this node's copy, since another node has taken the sandbox.
    Evict,
}

impl Request {
    /// Such a request neither stops nor replaces the VM.
    pub(super) fn changes_only_record(&self) -> bool {
        use Request::*;
        matches!(
            self,
            SetEgress(_)
                | SetEgressWithinQuota(_)
                | ReplaceNetwork { .. }
                | SetExpiry { .. }
                | SetRetention { .. }
                | MakeEphemeral
                | RewriteRecord
        )
    }
}

/// Only a snapshot's reply holds anything.
pub(super) type Reply = Result<Option<Arc<Snapshot>>>;

pub(super) struct Envelope {
    pub request: Request,
    pub reply: oneshot::Sender<Reply>,
    /// The caller's span, so that the log ties the task's work to the request behind it.
    pub span: tracing::Span,
}
