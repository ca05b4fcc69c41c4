//! Converts between the API's messages and the core's types.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use airlock_common::OPERATOR;
use airlock_common::config::BackendChoice;
use airlock_common::error::{Result, error};
use airlock_core::history::Entry;
use airlock_core::launcher::RestoreOptions;
use airlock_core::layout::disk_path;
use airlock_core::sandbox::Sandbox;
use airlock_core::snapshot::Snapshot;
use airlock_core::supervisor::{CreateRequest, ForkRequest, Supervisor};
use airlock_core::template::BASE;
use airlock_protocol::host;
use airlock_vmm::{Backend, Size};
use clap::ValueEnum;

/// An empty path means none.
pub fn path(bytes: &[u8]) -> Result<Option<PathBuf>> {
    match Path::new(OsStr::from_bytes(bytes)) {
        _ if bytes.is_empty() => Ok(None),
        path if path.is_absolute() => Ok(Some(path.into())),
        path => Err(error!(Invalid, "{path:?} is relative; give the supervisor an absolute path")),
    }
}

pub fn backend(name: &str) -> Result<Option<BackendChoice>> {
    let parse = || {
        BackendChoice::from_str(name, true)
            .map_err(|_| error!(Invalid, "no back end {name:?}; give auto, firecracker or qemu"))
    };
    (!name.is_empty()).then(parse).transpose()
}

/// Reads the options of a request that can't hold.
pub fn restore(how: Option<host::Restore>, size: Option<host::Size>) -> Result<RestoreOptions> {
    match restore_and_hold(how, size)? {
        (options, false) => Ok(options),
        (_, true) => Err(error!(Invalid, "only a rollback or a fork can hold")),
    }
}

pub fn restore_and_hold(
    how: Option<host::Restore>,
    size: Option<host::Size>,
) -> Result<(RestoreOptions, bool)> {
    let how = how.unwrap_or_default();
    let host::Size { cpus, memory_bytes, disk_bytes } = size.unwrap_or_default();
    let options = RestoreOptions {
        cold: how.cold,
        backend: backend(&how.backend)?,
        size: Size { cpus, memory_bytes, disk_bytes },
    };
    Ok((options, how.hold))
}

pub fn fork(request: host::ForkRequest) -> Result<ForkRequest> {
    let host::ForkRequest { source, count, name_prefix, how, size, no_secrets, .. } = request;
    let (options, hold) = restore_and_hold(how, size)?;
    Ok(ForkRequest { source, count, name_prefix, options, with_secrets: !no_secrets, hold })
}

pub fn create(request: host::CreateRequest) -> Result<CreateRequest> {
    let workdir = path(request.workdir.as_bytes())?.map(|_| request.workdir);
    Ok(CreateRequest {
        workdir,
        owner: OPERATOR.into(),
        name: request.name,
        template: if request.template.is_empty() { BASE.into() } else { request.template },
        backend: backend(&request.backend)?,
        idle_pause_ms: Some(request.idle_pause_ms).filter(|&idle| idle > 0),
        idle_cpu_percent: Some(request.idle_cpu_percent).filter(|&percent| percent > 0),
        docker_config: path(&request.docker_config)?,
        size: Size { cpus: request.cpus, memory_bytes: request.memory_bytes, disk_bytes: request.disk_bytes },
        env: request.env,
        ephemeral: request.ephemeral,
        labels: request.labels,
        egress: super::egress::rules(request.egress),
        keep_checkpoints: Some(request.keep_checkpoints).filter(|&count| count > 0),
        trace_commands: request.trace_commands,
        mounts: request.mounts.into_iter().map(super::volumes::wanted).collect::<Result<_>>()?,
        timeout_policy: None,
        notes: serde_json::Value::Null,
        ttl_ms: Some(request.ttl_ms).filter(|&ttl| ttl > 0),
    })
}

pub fn sandbox(supervisor: &Supervisor, sandbox: &Sandbox) -> host::Sandbox {
    let view = sandbox.view();
    let record = &view.record;
    let setup = &view.record.setup;
    let (state, cause) = view.state();
    let fallback =
        supervisor.launcher().backends().fallback_warning().filter(|_| setup.backend == Backend::Qemu);
    host::Sandbox {
        id: record.id.clone(),
        name: record.name.clone(),
        owner: record.owner.clone(),
        state: state.into(),
        cause: cause.into(),
        template: setup.template.clone(),
        backend: setup.backend.to_string(),
        cpus: setup.machine.cpus,
        memory_bytes: setup.machine.memory_bytes,
        disk_bytes: setup.machine.disk_bytes,
        env: setup.env.clone(),
        created_unix_ms: record.created_ms,
        vmm_pid: view.vmm.as_ref().map_or(0, |(pid, _)| *pid),
        idle_pause_ms: setup.idle_pause_ms,
        idle_cpu_percent: setup.idle_cpu_percent,
        parent: record.parent.clone().unwrap_or_default(),
        disk_path: disk_path(supervisor.home(), record).to_string_lossy().into(),
        labels: setup.labels.clone(),
        expires_unix_ms: record.expires_ms,
        egress: Some(super::egress::describe(setup.egress.clone())),
        command: [&setup.config.entrypoint[..], &setup.config.cmd].concat(),
        blocked: sandbox.egress.audit.blocked(),
        forbidden: sandbox.egress.audit.forbidden(),
        nested_virtualization: view.has_nested_virtualization(),
        fallback_warning: fallback.unwrap_or_default(),
        user: setup.config.user.clone(),
        workdir: setup.config.workdir.clone(),
        trace_commands: setup.trace_commands,
        mounts: setup.mounts.iter().cloned().map(super::volumes::mount).collect(),
        held: record.is_held,
        egress_advice: super::egress::advice(sandbox),
    }
}

pub fn snapshot(snapshot: &Snapshot) -> host::Snapshot {
    let record = snapshot.record.clone();
    let (vmm, cpu, quiesced) =
        record.saved.map(|saved| (saved.build.version, saved.build.cpu, saved.quiesced)).unwrap_or_default();
    host::Snapshot {
        id: record.id,
        name: record.name,
        owner: record.owner,
        sandbox: record.sandbox,
        parent: record.parent.unwrap_or_default(),
        template: record.setup.template,
        backend: record.setup.backend.to_string(),
        vmm,
        cpu,
        agent: record.setup.agent,
        has_memory: record.has_memory,
        quiesced,
        size_bytes: airlock_common::files::size_on_disk(&snapshot.folder),
        stopped_ms: record.stopped_ms,
        cpus: record.setup.machine.cpus,
        memory_bytes: record.setup.machine.memory_bytes,
        disk_bytes: record.setup.machine.disk_bytes,
        created_unix_ms: record.created_ms,
        labels: record.setup.labels,
        trigger: record.trigger.unwrap_or_default(),
    }
}

pub fn history_entry(Entry { unix_ms, sandbox, kind, detail, from_guest }: Entry) -> host::HistoryEntry {
    host::HistoryEntry { unix_ms, sandbox: sandbox.id, name: sandbox.name, kind, detail, from_guest }
}
