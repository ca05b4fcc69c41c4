//! Who asks, and the checks of owner.

use std::sync::Arc;

use airlock_common::OPERATOR;
use airlock_common::config::BackendChoice;
use airlock_common::error::Result;
use airlock_common::refusal::Refusal;

use crate::sandbox::Sandbox;
use crate::snapshot::Snapshot;
use crate::supervisor::Supervisor;
use crate::tenant::Tenant;

#[derive(Clone)]
pub struct Principal {
    pub(super) supervisor: Arc<Supervisor>,
    /// This is unset for the operator.
    pub(super) tenant: Option<Tenant>,
    /// This is for the VMs that it starts. Without it, the config decides.
    pub(super) backend: Option<BackendChoice>,
}

impl Principal {
    pub fn operator(supervisor: Arc<Supervisor>, backend: Option<BackendChoice>) -> Self {
        Self { supervisor, tenant: None, backend }
    }

    pub fn of_tenant(tenant: Tenant, backend: BackendChoice) -> Self {
        Self { supervisor: tenant.supervisor().clone(), tenant: Some(tenant), backend: Some(backend) }
    }

    pub fn tenant(&self) -> Option<&Tenant> {
        self.tenant.as_ref()
    }

    /// Returns the host's own state, to the operator alone.
    pub fn host(&self) -> Option<&Arc<Supervisor>> {
        self.tenant.is_none().then_some(&self.supervisor)
    }

    pub fn owner(&self) -> &str {
        self.tenant.as_ref().map_or(OPERATOR, Tenant::owner)
    }

    pub(super) fn may_see(&self, owner: &str) -> bool {
        self.tenant.is_none() || self.owner() == owner
    }

    /// Finds a sandbox on this node, by its whole id.
    pub fn sandbox(&self, id: &str) -> Result<Sandbox> {
        let found = self.supervisor.get(id).filter(|sandbox| self.may_see(&sandbox.owner()));
        found.ok_or_else(|| Refusal::NoSandbox(id.into()).into_error())
    }

    pub fn checkpoints(&self) -> Vec<Arc<Snapshot>> {
        let mut checkpoints = self.supervisor.snapshots().list();
        checkpoints.retain(|checkpoint| self.may_see(&checkpoint.record.owner));
        checkpoints
    }

    /// Finds a checkpoint by its whole id.
    pub fn checkpoint(&self, id: &str) -> Result<Arc<Snapshot>> {
        let found = self.checkpoints().into_iter().find(|checkpoint| checkpoint.record.id == id);
        found.ok_or_else(|| Refusal::NoCheckpoint(id.into()).into_error())
    }
}
