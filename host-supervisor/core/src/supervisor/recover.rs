//! What a supervisor does with what the last one left. The records decide; all else is removed.

use std::collections::HashMap;
use std::sync::Arc;

use airlock_common::error::Result;
use airlock_common::files;
use airlock_common::home::Folder;
use airlock_vmm::Vm;

use super::registry::Supervisor;
use crate::history::Recorder;
use crate::layout::{disk_path, remove_stale_files, set_disk_size};
use crate::live_vm::LiveVm;
use crate::records::{SandboxRecord, SnapshotRecord, State};

impl Supervisor {
    pub(super) async fn recover(self: &Arc<Self>) -> Result<()> {
        let home = &self.home;
        let store = &self.store;
        for id in home.ids(Folder::Scratch) {
            files::discard(&home.entry(Folder::Scratch, &id));
        }
        let mut vms: HashMap<String, Vm> = HashMap::new();
        for id in home.ids(Folder::Vms) {
            match Vm::adopt(home, &id).await {
                Some(vm) => drop(vms.insert(id, vm)),
                None => files::discard(&home.entry(Folder::Vms, &id)),
            }
        }
        let mut kept = Vec::new();
        for mut record in store.all::<SandboxRecord>()? {
            if record.ephemeral
                || (!record.needs_download() && matches!(disk_path(home, &record).try_exists(), Ok(false)))
            {
                Recorder::new(self.history.clone(), &record).event("removed", "when the supervisor ended");
                // On a full disk this can wait for the next start.
                let _ = store.delete_local(&record).await;
                continue;
            }
            let mut live = None;
            if let State::Running { vm } = &record.state {
                // A resize lengthens the file before it is recorded, and tells the guest only after.
                let disk = disk_path(home, &record);
                if disk.metadata().is_ok_and(|file| file.len() > record.setup.machine.disk_bytes) {
                    let _ = set_disk_size(&disk, record.setup.machine.disk_bytes);
                }
                live = vms.remove(vm).map(LiveVm::new);
                if live.is_none() {
                    record.state = State::Lost {
                        cause: "its VM ended while no supervisor ran, as when the host restarts".into(),
                    };
                }
            }
            remove_stale_files(home, &record);
            kept.push((record, live));
        }
        for vm in vms.into_values() {
            vm.destroy().await;
        }
        for (record, live) in kept {
            self.register(self.existing(record, live));
        }
        // A cluster's checkpoint may be of a sandbox on another node.
        for checkpoint in self.snapshots.list() {
            let SnapshotRecord { trigger, manifest, sandbox, .. } = &checkpoint.record;
            if trigger.is_some() && manifest.is_none() && self.get(sandbox).is_none() {
                let _ = self.snapshots.remove(checkpoint).await;
            }
        }
        for id in home.ids(Folder::Spares) {
            files::discard(&home.entry(Folder::Spares, &id));
        }
        for id in home.ids(Folder::Sandboxes).iter().filter(|id| !self.registry().sandboxes.contains_key(*id))
        {
            files::discard(&home.entry(Folder::Sandboxes, id));
        }
        Ok(())
    }
}
