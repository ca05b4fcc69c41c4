//! The refusals whose remedy depends on how the user reached Airlock.
//!
//! Each states only the fact. A front end adds what to type or call, with [`crate::error::Error::advise`].

use crate::units::size;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("no sandbox {0:?}")]
    NoSandbox(String),
    #[error("no checkpoint {0:?}")]
    NoCheckpoint(String),
    #[error("no sandbox or checkpoint {0:?}")]
    NoForkSource(String),
    #[error("no template {0:?}")]
    NoTemplate(String),
    /// The name is no template's, and lacks the punctuation of an image's reference.
    #[error("no template {0:?}")]
    NoTemplateOrImage(String),
    #[error("no secret {0:?}")]
    NoSecret(String),
    #[error("no volume {0:?}")]
    NoVolume(String),
    /// What was typed may be a key itself, so it is not repeated.
    #[error("no key has that id")]
    NoKey,
    #[error("no live node {0:?}")]
    NoNode(String),

    #[error("a sandbox is named {0:?} already; choose another name")]
    SandboxNameTaken(String),
    #[error("a checkpoint is named {0:?} already; choose another name")]
    CheckpointNameTaken(String),

    #[error("volume {name} is mounted in sandbox {sandbox}; remove that first")]
    VolumeInUse { name: String, sandbox: String },
    #[error("sandbox {id} is paused")]
    Paused { id: String },
    /// The pause came while the request was using the guest.
    #[error("sandbox {id} was paused")]
    InterruptedByPause { id: String },
    #[error("sandbox {id} is lost")]
    Lost { id: String, last_checkpoint: Option<String> },
    #[error("sandbox {id} is hung: {HUNG_CAUSE}")]
    Hung { id: String },
    #[error("sandbox {id} is stalled: {STALLED_CAUSE}")]
    Stalled { id: String },
    /// A cold boot from the disk may still work.
    #[error("the saved memory can't be restored")]
    MemoryUnusable,

    /// The text names the quota and what to remove. Waiting does not help.
    #[error("{0}")]
    QuotaFull(String),

    #[error("CPUs and memory change only by a cold boot, which keeps the files and ends the processes")]
    SizeNeedsColdBoot,
    #[error("{given} CPUs are too many")]
    TooManyCpus { given: u32, max: u32 },
    /// `what` is `memory` or `disk`, and the numbers are bytes.
    #[error("{} is out of range", size(*given))]
    SizeOutOfRange { what: &'static str, given: u64, min: u64, max: u64 },
    #[error("Firecracker needs KVM, but {0}; use a host with KVM")]
    NoKvm(String),
    #[error("it is not an Airlock export")]
    NotAnExport,
    #[error("a secret needs the hosts that it is for")]
    SecretNeedsHosts,
    #[error("the supervisor's environment has no {0:?}; export it")]
    SecretVariableUnset(String),

    /// The text names the command.
    #[error("{0} ran out of memory")]
    BuildOutOfMemory(String),
    /// The text says what was late, and the limit.
    #[error("{0}")]
    BuildTimedOut(String),
    #[error("the gateway blocked {}", .0.join(", "))]
    BuildBlocked(Vec<String>),

    #[error("another node is named {0:?}; change `node` under [cluster]")]
    NodeNameTaken(String),
    #[error("this node's keys are not the cluster's; copy keys/ from another node's home")]
    NodeKeysDiffer,
}

pub const HUNG_CAUSE: &str = "its agent has stopped answering";
pub const STALLED_CAUSE: &str = "the host's disk is full, and it goes on when there is room";
pub const OLD_AGENT: &str = "this sandbox's agent is too old for that; a cold boot, as by `airlock resize --cold`, brings the current one";
