//! The commands that make, show and remove sandboxes.

use airlock_client::SandboxOptions;
use airlock_client::internal::reply_of;
use airlock_common::config::BackendChoice;
use airlock_common::error::Result;
use airlock_common::units;
use airlock_protocol::host::{self, CreateRequest};
use airlock_workspace::NewSandbox;
use serde_json::{Value, json};

use crate::client::connect;
use crate::flags::{Format, KeyValue, SandboxFlags, backend_name};
use crate::workspace::workspaces;
use crate::{mount_flag, print};

pub fn options(flags: SandboxFlags, backend: Option<BackendChoice>) -> Result<NewSandbox> {
    let request = CreateRequest {
        template: flags.template.unwrap_or_default(),
        name: flags.name.unwrap_or_default(),
        backend: backend_name(backend),
        idle_pause_ms: flags.idle_pause.map_or(0, units::millis),
        idle_cpu_percent: flags.idle_cpu.unwrap_or(0),
        cpus: flags.size.cpus.unwrap_or(0),
        memory_bytes: flags.size.memory.unwrap_or(0),
        disk_bytes: flags.size.disk.unwrap_or(0),
        labels: flags.label.into_iter().collect(),
        ttl_ms: flags.ttl.map_or(0, units::millis),
        egress: Some(host::Egress {
            ask: flags.ask,
            checkpoint_on: flags.checkpoint_on,
            ..flags.egress.into_message()
        }),
        keep_checkpoints: flags.keep_checkpoints.unwrap_or(0),
        trace_commands: flags.trace_commands,
        mounts: flags.volume,
        ..CreateRequest::default()
    };
    let workspace = flags.workspace.into_request()?;
    Ok(NewSandbox {
        options: SandboxOptions { request },
        workspace,
        workspaces: workspaces()?,
        note: |line| print::note(line),
    })
}

pub async fn create(mut new: NewSandbox, env: Vec<KeyValue>) -> Result<()> {
    new.options.request.env.extend(env);
    print::line(new.create(&connect().await?).await?.id());
    Ok(())
}

pub async fn resize(request: host::ResizeRequest) -> Result<()> {
    let name = request.sandbox.clone();
    reply_of(connect().await?.api().resize(request).await)?;
    print::line(name);
    Ok(())
}

fn to_json(sandbox: &host::Sandbox) -> Value {
    let egress = sandbox.egress.clone().unwrap_or_default();
    json!({
        "id": sandbox.id,
        "name": print::non_empty(&sandbox.name),
        "owner": sandbox.owner,
        "state": sandbox.state,
        "cause": print::non_empty(&sandbox.cause),
        "template": sandbox.template,
        "backend": sandbox.backend,
        "nested_virtualization": sandbox.nested_virtualization,
        "cpus": sandbox.cpus,
        "memory_bytes": sandbox.memory_bytes,
        "disk_bytes": sandbox.disk_bytes,
        "env": sandbox.env,
        "mounts": Value::from_iter(sandbox.mounts.iter().map(mount_flag::to_json)),
        "allow": egress.allow,
        "deny": egress.deny,
        "secrets": egress.secrets,
        "ask": egress.ask,
        "checkpoint_on": egress.checkpoint_on,
        "trace_commands": sandbox.trace_commands,
        "held": sandbox.held,
        "created": print::timestamp(sandbox.created_unix_ms),
        "expires": sandbox.expires_unix_ms.map(print::timestamp),
        "labels": sandbox.labels,
        "idle_pause_ms": sandbox.idle_pause_ms,
        "idle_cpu_percent": sandbox.idle_cpu_percent,
        "parent": print::non_empty(&sandbox.parent),
        "disk_path": sandbox.disk_path,
        "vmm_pid": (sandbox.vmm_pid != 0).then_some(sandbox.vmm_pid),
    })
}

pub async fn list(format: Format, quiet: bool, labels: Vec<String>) -> Result<()> {
    let mut sandboxes = reply_of(connect().await?.api().list(host::ListRequest {}).await)?.sandboxes;
    sandboxes.retain(|sandbox| {
        labels.iter().all(|label| match label.split_once('=') {
            Some((key, value)) => sandbox.labels.get(key).is_some_and(|has| has == value),
            None => sandbox.labels.contains_key(label),
        })
    });
    if format.json {
        print::json(sandboxes.iter().map(to_json).collect::<Value>());
    } else if quiet {
        sandboxes.iter().for_each(|sandbox| print::line(&sandbox.id));
    } else {
        let rows = sandboxes.into_iter().map(|s| {
            [
                s.id,
                s.name,
                if s.held && s.state == "running" { "held".into() } else { s.state },
                s.template,
                s.cpus.to_string(),
                units::size(s.memory_bytes),
                print::age(s.created_unix_ms),
            ]
        });
        print::table(["ID", "NAME", "STATE", "TEMPLATE", "CPUS", "MEMORY", "CREATED"], rows);
    }
    Ok(())
}

pub async fn inspect(sandbox: String, format: Format) -> Result<()> {
    print::details(
        to_json(&reply_of(connect().await?.api().inspect(host::SandboxRef { sandbox }).await)?),
        format,
    );
    Ok(())
}
