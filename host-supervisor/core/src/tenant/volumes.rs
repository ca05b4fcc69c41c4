//! An owner's volumes.

use std::sync::Arc;

use airlock_common::error::Result;
use airlock_common::task::spawn_uncancellable;
use airlock_volume::Source;

use super::scope::{Tenant, Tenants};
use crate::mounts::VolumeRecord;

impl Tenants {
    /// Finds a volume for a caller who has checked its token. The operator's are never found.
    pub fn volume_by_token(self: &Arc<Self>, id: &str) -> Option<(Tenant, VolumeRecord)> {
        let volume = self.supervisor.volumes().list(|volume| volume.id == id).pop()?;
        Some((self.by_token(&volume.owner)?, volume))
    }
}

impl Tenant {
    /// The oldest comes first.
    pub fn volumes(&self) -> Vec<VolumeRecord> {
        self.supervisor().volumes().list(|volume| volume.owner == self.owner)
    }

    pub fn volume(&self, id: &str) -> Option<VolumeRecord> {
        self.supervisor().volumes().list(|volume| volume.owner == self.owner && volume.id == id).pop()
    }

    pub fn volume_named(&self, name: &str) -> Result<VolumeRecord> {
        self.supervisor().volumes().named(&self.owner, name)
    }

    pub async fn create_volume(&self, name: String) -> Result<VolumeRecord> {
        self.check_config()?;
        let tenant = self.clone();
        spawn_uncancellable(
            async move { tenant.supervisor().volumes().create(&tenant.owner, &name, None).await },
        )
        .await
    }

    pub async fn remove_volume(&self, volume: VolumeRecord) -> Result<()> {
        self.check_owns(&volume.owner)?;
        self.check_config()?;
        let volumes = self.supervisor().volumes().clone();
        spawn_uncancellable(async move { volumes.remove(&volume).await }).await
    }

    /// Says where a volume's files are.
    pub fn volume_source(&self, volume: &VolumeRecord) -> Result<Source> {
        self.check_owns(&volume.owner)?;
        Ok(volume.source(self.supervisor().home(), &self.config()?))
    }
}
