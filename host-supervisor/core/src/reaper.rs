//! Finishes removals after their callers have the reply. Ending a VMM and freeing large files take a while.

use std::fs::File;
use std::sync::{Arc, Mutex};

use airlock_common::locks::lock;
use airlock_common::procfs;
use airlock_vmm::Vm;
use tokio::sync::{Semaphore, SetOnce};

/// No quota counts what waits here, so beyond this a removal waits its turn.
const MAX_PENDING_PER_CPU: usize = 4;

pub struct Reaper {
    slots: Arc<Semaphore>,
    /// Each is set when its removal has ended.
    pending: Mutex<Vec<Arc<SetOnce<()>>>>,
}

impl Default for Reaper {
    fn default() -> Self {
        Self {
            slots: Arc::new(Semaphore::new(MAX_PENDING_PER_CPU * procfs::cpus())),
            pending: Mutex::default(),
        }
    }
}

impl Reaper {
    /// The `files` have no names left, so closing them frees their blocks. The result is set once all is done.
    pub async fn add(&self, vm: Option<Vm>, files: Vec<File>) -> Arc<SetOnce<()>> {
        let slot = self.slots.clone().acquire_owned().await;
        let ended = Arc::new(SetOnce::new());
        let mut pending = lock(&self.pending);
        pending.retain(|ended| !ended.initialized());
        pending.push(ended.clone());
        let for_task = ended.clone();
        tokio::spawn(async move {
            if let Some(vm) = vm {
                vm.destroy().await;
            }
            let _ = tokio::task::spawn_blocking(|| drop((files, slot))).await;
            let _ = for_task.set(());
        });
        ended
    }

    /// Waits for every removal so far.
    pub async fn finish(&self) {
        let pending = lock(&self.pending).clone();
        for ended in pending {
            ended.wait().await;
        }
    }
}
