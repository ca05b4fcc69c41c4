//! What a principal can list and read. None of it wakes a sandbox.

use std::collections::BTreeMap;

use airlock_common::config::Config;
use airlock_common::error::{Context, Result, error};
use airlock_common::ids::Named;
use airlock_common::task::blocking;
use airlock_egress::{SecretRecord, audit};
use serde::Serialize;
use tokio::task::block_in_place;

use super::scope::Principal;
use crate::history::{Entry, Page, Severity};
use crate::mounts::VolumeRecord;
use crate::records::{SandboxRecord, TemplateRecord};
use crate::supervisor::Account;
use crate::template::build_log::{self, BUILDING, FAILED, READY};
use crate::tenant::{BuildJob, BuildPhase};

/// A connection that waits for an answer.
#[derive(Serialize)]
pub struct Waiting {
    pub sandbox: String,
    pub name: String,
    /// This is the narrowest rule that would allow it.
    pub rule: String,
    pub since_ms: u64,
    pub expires_ms: u64,
}

#[derive(Serialize)]
pub struct BuildSummary {
    pub id: String,
    pub template: String,
    /// "building", "ready" or "failed".
    pub state: &'static str,
    pub updated_ms: u64,
}

fn summarize(job: &BuildJob) -> Option<BuildSummary> {
    let (phase, updated_ms) = job.with_status(|status| (status.phase.clone(), status.updated_ms));
    let state = match phase {
        BuildPhase::Waiting => return None,
        BuildPhase::Building => BUILDING,
        BuildPhase::Ready => READY,
        BuildPhase::Failed(_) => FAILED,
    };
    Some(BuildSummary { id: job.id.clone(), template: job.name.clone(), state, updated_ms })
}

impl Principal {
    /// Returns an owner's sandboxes on every node, or for the operator all that are on this one.
    pub fn sandboxes(&self) -> Vec<SandboxRecord> {
        match &self.tenant {
            Some(tenant) => tenant.sandboxes(),
            None => self.supervisor.list().iter().map(|sandbox| sandbox.with_record(Clone::clone)).collect(),
        }
    }

    /// Returns the newest entries of a sandbox, which may be gone. The newest comes first.
    pub async fn history(&self, id: &str, limit: usize) -> Result<Vec<Entry>> {
        let Some(tenant) = &self.tenant else {
            let reading = self.supervisor.history(Some(id.into()), false).await?;
            return Ok(reading.earlier.into_iter().rev().take(limit).collect());
        };
        let unix_ms = 0..=i64::MAX as u64;
        let page =
            Page { unix_ms, is_newest_first: true, limit, min_severity: Severity::Info, text: String::new() };
        tenant.history(id, page).await?.ok_or_else(|| error!(NotFound, "no sandbox {id:?} has a history"))
    }

    /// The oldest comes first.
    pub async fn egress_log(&self, id: &str) -> Result<Vec<audit::Entry>> {
        let sandbox = self.sandbox(id)?;
        let own_denials = sandbox.with_record(|record| record.setup.egress.deny.clone());
        let mut entries = blocking(move || Ok(sandbox.egress.audit.read(false).0)).await?;
        // These name the addresses that the host resolves, the operator's rules, and perhaps the host's files.
        for entry in entries.iter_mut().filter(|_| self.tenant.is_some()) {
            entry.address.clear();
            entry.reason.clear();
            if entry.verdict == audit::DENIED && !own_denials.contains(&entry.rule) {
                entry.rule.clear();
            }
        }
        Ok(entries)
    }

    /// Returns what waits on this node.
    pub fn waiting(&self) -> Vec<Waiting> {
        let asks = |record: &SandboxRecord| record.setup.egress.ask && self.may_see(&record.owner);
        let mut waiting = Vec::new();
        for sandbox in self.supervisor.list().iter().filter(|sandbox| sandbox.with_record(asks)) {
            waiting.extend(sandbox.egress.pending().into_iter().map(|question| Waiting {
                sandbox: sandbox.id().into(),
                name: sandbox.name().into(),
                rule: question.rule(),
                since_ms: question.since_ms,
                expires_ms: question.expires_ms,
            }));
        }
        waiting
    }

    pub fn templates(&self) -> Result<Vec<TemplateRecord>> {
        self.supervisor.templates().list(self.owner())
    }

    /// The newest comes first. An owner's are those since its builder's supervisor started.
    pub fn builds(&self) -> Vec<BuildSummary> {
        let Some(tenant) = &self.tenant else {
            let summarize = |log: build_log::StoredLog| BuildSummary {
                id: log.template.clone(),
                template: log.template,
                state: log.state,
                updated_ms: log.updated_ms,
            };
            return block_in_place(|| build_log::list(self.supervisor.home()))
                .into_iter()
                .map(summarize)
                .collect();
        };
        tenant.builds().iter().rev().filter_map(|job| summarize(job)).collect()
    }

    pub fn build_log(&self, id: &str) -> Result<String> {
        let not_found = || error!(NotFound, "that build's log is no longer kept; a new build makes one");
        let Some(tenant) = &self.tenant else {
            return block_in_place(|| {
                let log = build_log::list(self.supervisor.home()).into_iter().find(|log| log.template == id);
                let bytes =
                    std::fs::read(log.ok_or_else(not_found)?.path).context("reading the build's log")?;
                Ok(String::from_utf8_lossy(&bytes).into())
            });
        };
        let job = tenant.builds().into_iter().find(|job| job.id == id).ok_or_else(not_found)?;
        Ok(job.with_status(|status| {
            let mut text: String = status.log.iter().flat_map(|(_, line)| [line, "\n"]).collect();
            if let BuildPhase::Failed(reason) = &status.phase {
                text += reason;
            }
            text
        }))
    }

    fn config(&self) -> Result<Config> {
        self.tenant.as_ref().map_or_else(|| Config::load(self.supervisor.home()), |tenant| tenant.config())
    }

    /// Each comes with the bytes that it holds, if its files are on this node.
    pub fn volumes(&self) -> Result<Vec<(VolumeRecord, Option<u64>)>> {
        let config = self.config()?;
        let volumes = self.supervisor.volumes();
        let with_use = |volume| {
            let used_bytes = volumes.used_bytes(&volume, &config);
            (volume, used_bytes)
        };
        let visible = volumes.list(|volume| self.may_see(&volume.owner));
        Ok(block_in_place(|| visible.into_iter().map(with_use).collect()))
    }

    /// The records lack even the sealed values.
    pub fn secrets(&self) -> Vec<SecretRecord> {
        let all = self.supervisor.secrets().list();
        let visible = all.iter().map(|secret| &secret.record).filter(|record| self.may_see(&record.owner));
        visible.map(|record| SecretRecord { sealed: String::new(), ..record.clone() }).collect()
    }

    /// Returns each visible owner's use, beside its quota.
    pub fn accounts(&self) -> Result<BTreeMap<String, Account>> {
        let Some(tenant) = &self.tenant else { return Ok(self.supervisor.accounts()) };
        let config = tenant.config()?;
        Ok([(tenant.owner().into(), block_in_place(|| self.supervisor.account(&config, tenant.owner())))]
            .into())
    }
}
