//! Tracks the sandboxes and checkpoints that one server has made. A tool can name nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use airlock_client::internal::reply_of;
use airlock_client::{Client, Sandbox};
use airlock_common::error::{Error, ErrorKind, Result, error};
use airlock_common::text;
use airlock_protocol::guest::Empty;
use airlock_protocol::host::{CheckpointRequest, ForkRequest, SandboxRef};
use airlock_workspace::{NewSandbox, Workspaces};
use tokio::sync::Mutex;

use crate::limits::Limits;

pub struct Session {
    pub limits: Limits,
    /// File tools take the image's user and the working folder, as commands do.
    pub user: String,
    pub workdir: String,
    pub workspaces: Workspaces,
    /// This is held across a write, or an edit's read and write, since a client may send several at once.
    pub write_lock: Mutex<()>,
    client: Client,
    /// The main sandbox is ephemeral, and its forks and checkpoints are removed with it.
    main: Arc<TrackedSandbox>,
    /// These two locks are held during a create, so that concurrent calls can't exceed the limits.
    forks: Mutex<BTreeMap<String, Arc<TrackedSandbox>>>,
    checkpoints: Mutex<BTreeSet<String>>,
}

pub struct TrackedSandbox {
    pub sandbox: Sandbox,
    /// The time of the last refusal in its egress log that a result has covered.
    pub reported_ms: AtomicU64,
}

fn tracked(sandbox: Sandbox) -> Arc<TrackedSandbox> {
    Arc::new(TrackedSandbox { sandbox, reported_ms: AtomicU64::new(0) })
}

pub fn comma_list<'a>(all: impl Iterator<Item = &'a String>) -> String {
    let all: Vec<&str> = all.map(String::as_str).collect();
    if all.is_empty() { "none".into() } else { all.join(", ") }
}

fn unknown(kind: &str, id: &str, known: String) -> Error {
    error!(NotFound, "this server made no {kind} \"{}\"; it has {known}", text::line(id.as_bytes()))
}

/// The operator may have removed it first.
fn ignore_not_found(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

impl Session {
    pub async fn open(client: Client, mut new: NewSandbox, limits: Limits) -> Result<Self> {
        let workspaces = new.workspaces.clone();
        new.options = new.options.ephemeral();
        let main = new.create(&client).await?;
        let about = reply_of(client.api().inspect(SandboxRef { sandbox: main.id().into() }).await)?;
        // A supervisor from before `workdir` gives these only for the template.
        let templates = reply_of(client.api().list_templates(Empty {}).await)?.templates;
        let template =
            templates.into_iter().find(|template| template.name == about.template).unwrap_or_default();
        Ok(Self {
            limits,
            user: template.user,
            workdir: if about.workdir.is_empty() { template.workdir } else { about.workdir },
            workspaces,
            write_lock: Mutex::default(),
            client,
            main: tracked(main),
            forks: Mutex::default(),
            checkpoints: Mutex::default(),
        })
    }

    /// Keeps the main sandbox's changes, for the user to apply after the server has ended.
    pub async fn keep_workspace(&self, note: fn(&str)) -> Result<()> {
        self.workspaces.keep_last(&self.main.sandbox, note).await.map(drop)
    }

    /// The main sandbox can go by its `--ttl`, by an `airlock rm`, or with the supervisor.
    pub async fn is_gone(&self) -> bool {
        self.client.sandbox(self.main.sandbox.id()).await.is_err()
    }

    pub async fn find(&self, id: &Option<String>) -> Result<Arc<TrackedSandbox>> {
        let Some(id) = id.as_deref().filter(|id| !id.is_empty()) else { return Ok(self.main.clone()) };
        let forks = self.forks.lock().await;
        forks.get(id).cloned().ok_or_else(|| unknown("fork", id, comma_list(forks.keys())))
    }

    pub async fn checkpoint(&self, sandbox: &Option<String>) -> Result<String> {
        let sandbox = self.find(sandbox).await?.sandbox.id().to_owned();
        let mut checkpoints = self.checkpoints.lock().await;
        let max = self.limits.max_checkpoints;
        if checkpoints.len() >= max {
            let made = comma_list(checkpoints.iter());
            return Err(error!(Exhausted, "the limit is {max} checkpoints; remove one first (made: {made})"));
        }
        let goes_with = self.main.sandbox.id().into();
        let request = CheckpointRequest { sandbox, goes_with, ..Default::default() };
        let id = reply_of(self.client.api().checkpoint(request).await)?.id;
        checkpoints.insert(id.clone());
        Ok(id)
    }

    pub async fn rollback(&self, sandbox: &Option<String>, checkpoint: &str) -> Result<String> {
        let tracked = self.find(sandbox).await?;
        let checkpoints = self.checkpoints.lock().await;
        if !checkpoints.contains(checkpoint) {
            return Err(unknown("checkpoint", checkpoint, comma_list(checkpoints.iter())));
        }
        tracked.sandbox.rollback(checkpoint).await?;
        Ok(format!("rolled back to {checkpoint}"))
    }

    pub async fn fork(&self, sandbox: &Option<String>, count: u32) -> Result<String> {
        let source = self.find(sandbox).await?.sandbox.id().to_owned();
        let mut forks = self.forks.lock().await;
        let max = self.limits.max_forks;
        if forks.len() + count as usize > max {
            let made = comma_list(forks.keys());
            return Err(error!(
                Exhausted,
                "the limit is {max} forks; ask for fewer, or remove some first (made: {made})"
            ));
        }
        let goes_with = self.main.sandbox.id().into();
        let request = ForkRequest { source, count, goes_with, ..Default::default() };
        let children = reply_of(self.client.api().fork(request).await)?.sandboxes;
        let made: Vec<String> = children.into_iter().map(|child| child.id).collect();
        forks.extend(made.iter().map(|id| (id.clone(), tracked(self.client.sandbox_unchecked(id)))));
        Ok(made.join("\n"))
    }

    pub async fn remove(&self, id: &str) -> Result<String> {
        let mut forks = self.forks.lock().await;
        let mut checkpoints = self.checkpoints.lock().await;
        if let Some(fork) = forks.get(id) {
            ignore_not_found(fork.sandbox.remove().await)?;
            forks.remove(id);
        } else if checkpoints.contains(id) {
            ignore_not_found(self.client.remove_checkpoint(id).await)?;
            checkpoints.remove(id);
        } else {
            let known = format!(
                "forks: {}; checkpoints: {}",
                comma_list(forks.keys()),
                comma_list(checkpoints.iter())
            );
            return Err(unknown("fork or checkpoint", id, known));
        }
        Ok(format!("removed {id}"))
    }
}
