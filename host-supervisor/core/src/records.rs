//! What is stored. A field added later needs a default, so that older records still open.

use std::collections::BTreeMap;

use airlock_common::error::{Result, error};
use airlock_common::{text, units};
use airlock_egress::{Rules, names};
use airlock_image::Config as ImageConfig;
use airlock_protocol::guest::{Command, Environment};
use airlock_vmm::{Backend, Machine, Size, VmmVersion};
use serde::{Deserialize, Serialize};

use crate::mounts::Mount;

/// Where [`SandboxRecord::notes`] holds the key of the request that made the sandbox.
const IDEMPOTENCY_KEY: &str = "idempotency_key";
/// Every wake carries the variables, and must not fail for their size.
const MAX_ENVIRONMENT_BYTES: usize = 256 << 10;
/// This is Linux's MAX_ARG_STRLEN.
const MAX_VARIABLE_BYTES: u64 = 128 << 10;
/// Linux allows 2 MiB with the usual stack limit. The rest is for arguments, and the variables that the agent adds.
const MAX_VARIABLES_BYTES: u64 = (2 << 20) - (64 << 10);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TemplateRecord {
    pub id: String,
    pub owner: String,
    pub name: String,
    pub image: String,
    /// The image's size, for the nodes that don't have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_bytes: Option<u64>,
    pub created_ms: u64,
    /// The image's reference, or the Dockerfile's name.
    pub source: String,
    pub config: ImageConfig,
    /// Its `ONBUILD` instructions.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub triggers: Vec<String>,
    /// The default size of its sandboxes.
    pub size: Size,
    pub warm: Option<WarmStart>,
    pub startup: Startup,
    /// What `gc` keeps of the owner's build cache.
    pub cache_files: Vec<String>,
    /// The id of the build that made it, if that came through the HTTP API.
    pub build: String,
    /// The variables that a build from it starts with, if an SDK built it. Its sandboxes may have none of them.
    pub build_env: Option<BTreeMap<String, String>>,
    /// Other keys may start sandboxes from it, as `OWNER/NAME`.
    pub is_public: bool,
}

impl TemplateRecord {
    /// A tag is a template of its own, named `NAME:TAG`.
    pub fn name_without_tag(&self) -> &str {
        self.name.split_once(':').map_or(&self.name, |(name, _)| name)
    }
}

/// What runs before a template's snapshot. It runs again for each size, back end and agent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WarmStart {
    pub start: String,
    pub ready: String,
    pub timeout_ms: u64,
    pub egress: Rules,
    /// The start command is a service, and so runs again after an exit or a cold boot.
    #[serde(default)]
    pub restarts: bool,
    /// The commands run in a login bash, and not in `/bin/sh`.
    #[serde(default)]
    pub login_shell: bool,
    /// The commands' user, folder and variables, if those aren't simply the template's.
    #[serde(default)]
    pub context: Option<ImageConfig>,
    /// An inherited service, which gets ready first.
    #[serde(default)]
    pub service: Option<Box<WarmStart>>,
}

/// What follows each boot of an image.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Startup {
    /// The image's own init runs under the agent.
    pub init: bool,
    /// A script that succeeds once the services are up. It may be empty.
    pub ready: String,
}

/// What a sandbox runs on and with. Its snapshots and forks have the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub template: String,
    pub image: String,
    pub backend: Backend,
    pub machine: Machine,
    /// The version of the agent in the guest's memory.
    pub agent: String,
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    pub idle_pause_ms: Option<u64>,
    /// The sandbox is not idle while it uses at least this share of one CPU.
    #[serde(default)]
    pub idle_cpu_percent: Option<u32>,
    #[serde(default)]
    pub egress: Rules,
    #[serde(default)]
    pub config: ImageConfig,
    #[serde(default)]
    pub startup: Startup,
    /// How many automatic checkpoints stay, if not the default number.
    #[serde(default)]
    pub keep_checkpoints: Option<u32>,
    #[serde(default)]
    pub trace_commands: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
}

impl Setup {
    pub fn environment(&self) -> Environment {
        environment(&self.config, &self.egress, &self.env)
    }

    /// Gives a command the sandbox's defaults. Among variables, a later entry wins.
    pub fn apply(&self, command: &mut Command) {
        command
            .env
            .splice(..0, self.egress.placeholders().chain(assignments(&self.env)).map(String::into_bytes));
        apply_config(&self.config, command);
    }
}

/// Returns the variables that every command gets, for the guest's other programs.
pub(crate) fn environment(
    config: &ImageConfig,
    egress: &Rules,
    own: &BTreeMap<String, String>,
) -> Environment {
    let mut room = MAX_ENVIRONMENT_BYTES;
    let fitting = assignments(&config.env)
        .chain(egress.placeholders())
        .chain(assignments(own))
        .filter(|entry| room.checked_sub(entry.len()).inspect(|&left| room = left).is_some());
    let split = |entry: String| entry.split_once('=').map(|(name, value)| (name.into(), value.into()));
    Environment { variables: fitting.filter_map(split).collect() }
}

/// Refuses variables that no process could be given.
pub fn check_env(env: &BTreeMap<String, String>) -> Result<()> {
    const MEND: &str = "put large data in a file";
    let mut total = 0;
    for (name, value) in env {
        let shown = || text::line(name.as_bytes());
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(error!(
                Invalid,
                "\"{}\" can't be set in an environment; give NAME=VALUE, without NUL bytes",
                shown()
            ));
        }
        // The kernel also counts the `=` and a NUL, and in the total a pointer.
        let bytes = (name.len() + value.len() + 2) as u64;
        if bytes > MAX_VARIABLE_BYTES {
            let [size, max] = [bytes, MAX_VARIABLE_BYTES].map(units::size);
            return Err(error!(
                Invalid,
                "the variable {} takes {size}, and Linux starts no process with one over {max}; {MEND}",
                shown()
            ));
        }
        total += bytes + size_of::<u64>() as u64;
    }
    if total > MAX_VARIABLES_BYTES {
        let [size, max] = [total, MAX_VARIABLES_BYTES].map(units::size);
        return Err(error!(
            Invalid,
            "the variables take {size} in all, and commands have room for {max}; {MEND}"
        ));
    }
    Ok(())
}

/// As [`check_env`], for variables that come on top of others.
pub(crate) fn check_env_over(
    under: &[&BTreeMap<String, String>],
    env: &BTreeMap<String, String>,
) -> Result<()> {
    let all = under.iter().copied().chain([env]).flatten();
    check_env(&all.map(|(name, value)| (name.clone(), value.clone())).collect())
}

fn assignments(env: &BTreeMap<String, String>) -> impl Iterator<Item = String> {
    env.iter().map(|(name, value)| format!("{name}={value}"))
}

/// Gives a command the image's ENV, USER and WORKDIR, where it has none of its own.
pub fn apply_config(config: &ImageConfig, command: &mut Command) {
    command.env.splice(..0, assignments(&config.env).map(String::into_bytes));
    if command.user.is_empty() {
        command.user.clone_from(&config.user);
    }
    if !config.workdir.is_empty() && !command.cwd.starts_with(b"/") {
        let slash: &[u8] = if command.cwd.is_empty() { b"" } else { b"/" };
        command.cwd = [config.workdir.as_bytes(), slash, &command.cwd].concat();
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub id: String,
    pub owner: String,
    pub name: String,
    pub created_ms: u64,
    pub expires_ms: Option<u64>,
    pub setup: Setup,
    pub machine_id: String,
    /// The sandbox is removed with one client's connection, or with another sandbox.
    pub ephemeral: bool,
    /// Its disk's name in its folder. A rollback makes a new one, and switches to it by this field.
    pub disk: String,
    /// The checkpoint that it last made, or came from.
    pub parent: Option<String>,
    /// The checkpoint of its last rollback.
    #[serde(default)]
    pub rolled_back_to: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forked_from: Option<ForkedFrom>,
    pub state: State,
    /// It was restored with a hold, which nobody has released.
    #[serde(default)]
    pub is_held: bool,
    #[serde(default, rename = "lease")]
    pub timeout_policy: Option<TimeoutPolicy>,
    /// What the front end that made the sandbox wants remembered. The core reads only the idempotency key.
    #[serde(default)]
    pub notes: serde_json::Value,
    /// Only a cluster's sandbox has this.
    #[serde(default, rename = "holding", skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,
}

/// What a fork is a copy of. Either may be gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ForkedFrom {
    pub sandbox: String,
    /// This is unset if the sandbox was copied as it stood.
    pub checkpoint: Option<String>,
}

/// Which node of a cluster owns a sandbox, and what the bucket has of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Placement {
    pub node: String,
    /// How often the sandbox has changed nodes. A node's copy from before the last change is stale.
    pub moves: u64,
    /// The node has yet to fetch the sandbox's files.
    #[serde(rename = "is_away")]
    pub needs_download: bool,
    /// The sandbox's last pause or checkpoint.
    #[serde(rename = "stored")]
    pub last_upload: Option<Upload>,
}

impl SandboxRecord {
    pub fn node(&self) -> Option<&str> {
        self.placement.as_ref().map(|placement| placement.node.as_str())
    }

    pub fn needs_download(&self) -> bool {
        self.placement.as_ref().is_some_and(|placement| placement.needs_download)
    }

    pub fn last_upload(&self) -> Option<&Upload> {
        self.placement.as_ref()?.last_upload.as_ref()
    }

    pub fn set_last_upload(&mut self, upload: Upload) {
        self.placement.get_or_insert_default().last_upload = Some(upload);
    }

    /// Returns the record as it is once `node` owns the sandbox.
    pub fn moved_to(mut self, node: &str) -> Self {
        let placement = self.placement.get_or_insert_default();
        placement.node = node.into();
        placement.moves += 1;
        placement.needs_download = true;
        self
    }

    pub fn is_suspended(&self) -> bool {
        self.timeout_policy.is_some_and(|policy| policy.is_suspended)
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    pub fn idempotency_key(&self) -> Option<&str> {
        self.notes[IDEMPOTENCY_KEY].as_str()
    }
}

/// Returns `notes` with the idempotency key set, or cleared.
pub(crate) fn with_idempotency_key(mut notes: serde_json::Value, key: Option<&str>) -> serde_json::Value {
    if let Some(fields) = notes.as_object_mut() {
        fields.insert(IDEMPOTENCY_KEY.into(), key.into());
    }
    notes
}

/// What happens when a sandbox's time is up. A suspension is a pause that also stops that time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TimeoutPolicy {
    /// The sandbox is suspended rather than removed.
    pub pauses: bool,
    pub keeps_memory: bool,
    /// A request for the guest ends a suspension.
    pub wakes: bool,
    /// The time that the sandbox gets when a suspension ends.
    pub renewal_ms: u64,
    /// How long a suspension may last before the sandbox is removed.
    pub retention_ms: Option<u64>,
    pub is_suspended: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running {
        vm: String,
    },
    Paused {
        /// The subfolder that holds its memory. There is none if only the disk was kept.
        folder: Option<String>,
        saved: SaveInfo,
        /// The next request for the guest resumes it.
        wakes: bool,
    },
    Lost {
        cause: String,
    },
}

/// How a guest's memory was saved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SaveInfo {
    pub build: VmmVersion,
    /// If the guest did not freeze in time, its disk alone is as after a power cut.
    pub quiesced: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotRecord {
    pub id: String,
    pub owner: String,
    pub name: String,
    pub created_ms: u64,
    /// The sandbox that it was taken of, and that sandbox's checkpoint before it. Either may be gone.
    pub sandbox: String,
    pub parent: Option<String>,
    pub setup: Setup,
    /// This is unset if the sandbox was lost when the snapshot was taken.
    pub saved: Option<SaveInfo>,
    /// A snapshot without memory has only a disk.
    pub has_memory: bool,
    /// How long the sandbox's workload stood still for it.
    pub stopped_ms: u64,
    /// The synthetic IPs that the guest may remember.
    #[serde(default)]
    pub names: names::Table,
    /// The guest's request that an automatic checkpoint was taken for. Such a checkpoint goes with its sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trigger: Option<String>,
    /// The object that lists its files in a cluster's bucket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manifest: Option<String>,
    /// What its files take, for the nodes that don't have them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// What the front end had noted of the sandbox.
    #[serde(default, skip_serializing_if = "serde_json::Value::is_null")]
    pub notes: serde_json::Value,
}

impl SnapshotRecord {
    pub fn memory(&self) -> Option<&SaveInfo> {
        self.saved.as_ref().filter(|_| self.has_memory)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyRecord {
    pub id: String,
    pub owner: String,
    pub created_ms: u64,
    /// The key's SHA-256.
    pub hash: String,
}

/// A sandbox's files as they once were, in a cluster's bucket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upload {
    pub manifest: String,
    /// A later upload of the same sandbox has a higher number.
    pub serial: u64,
    pub image: String,
    pub machine: Machine,
    pub saved: Option<SaveInfo>,
    pub has_memory: bool,
}
