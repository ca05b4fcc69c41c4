//! Boots an image once and snapshots it, so that every create is a restore.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use airlock_common::config::Config;
use airlock_common::error::{Context, Error, Result};
use airlock_common::home::Folder;
use airlock_common::locks::KeyedLocks;
use airlock_common::progress::Progress;
use airlock_common::{checksums, files, units};
use airlock_egress::names;
use airlock_protocol::guest::{Command, QuiesceRequest, work};
use airlock_vmm::{MEMORY_FILE, Machine, Size, Vmm};
use sha2::{Digest, Sha256};
use tokio::task::block_in_place;

use super::boot_cache::{BootCache, BootSnapshot, Note};
use super::build_vm::{BuildVms, Payer};
use super::warm;
use crate::account::Usage;
use crate::layout::{DISK_FILE, NAMES_FILE};
use crate::live_vm::{BOOT_DEADLINE, LiveVm};
use crate::records::{TemplateRecord, apply_config};
use crate::{image, integrity};

/// What these load is in the snapshot, where every sandbox shares it. An image may lack any of them.
const WARM_UP: [&[&str]; 3] =
    [&["python3", "-c", "pass"], &["bash", "-c", "cat /dev/null"], &["sh", "-c", "/bin/true"]];
const WARM_UP_DEADLINE: Duration = Duration::from_secs(30);
/// Java reads neither the system's bundle nor a variable.
const TRUST_IN_JAVA: &str = include_str!("trust_in_java.sh");
const KEYTOOL_DEADLINE: Duration = Duration::from_secs(300);
const SAVING: &str = "saving the template's snapshot";

/// This file tells `gc` what a boot snapshot is good for.
const PURPOSE_FILE: &str = "purpose";

fn hash(value: serde_json::Value) -> String {
    hex::encode(&Sha256::digest(value.to_string())[..12])
}

/// Templates of one image share their snapshots, unless they start something.
fn subject(template: &TemplateRecord) -> String {
    let TemplateRecord { image, config, owner, startup, .. } = template;
    match &template.warm {
        Some(warm) if warm.context.is_some() => {
            hash(serde_json::json!([image, config, owner, warm, startup]))
        }
        Some(warm) => {
            hash(serde_json::json!([image, config, owner, warm.start, warm.ready, warm.egress, startup]))
        }
        None => image.clone(),
    }
}

pub struct BootSnapshots {
    vms: BuildVms,
    cache: Arc<BootCache>,
    /// Two creates at once boot a template once.
    booting: KeyedLocks,
}

impl BootSnapshots {
    pub fn new(vms: BuildVms) -> Self {
        let cache = Arc::new(BootCache::load(vms.home.clone()));
        vms.ledger.add_meter(&cache);
        Self { vms, cache, booting: KeyedLocks::default() }
    }

    fn purpose(&self, subject: &str) -> String {
        format!("{subject} {}", self.vms.launcher.agent_version())
    }

    /// Returns the folders of those that `gc` removes, which no longer count. It keeps this agent's snapshots of
    /// each template's own size, and of the sizes that sandboxes of its image have.
    pub fn take_stale(
        &self,
        images: &HashSet<String>,
        templates: &[TemplateRecord],
        sizes_in_use: &[(String, Machine)],
    ) -> Vec<PathBuf> {
        let named: HashSet<&String> = templates.iter().map(|template| &template.image).collect();
        // A built-in template's image may have no record yet.
        let unnamed = images.iter().filter(|image| !named.contains(image));
        let unnamed = unnamed.map(|image| (image.clone(), image, Size::default()));
        let all = templates.iter().map(|template| (subject(template), &template.image, template.size));
        let mut wanted: HashMap<String, Vec<Machine>> = HashMap::new();
        for (subject, image, size) in all.chain(unnamed) {
            let in_use = sizes_in_use.iter().filter(|(used, _)| used == image).map(|&(_, machine)| machine);
            let machines = wanted.entry(self.purpose(&subject)).or_insert_with(|| in_use.collect());
            machines.extend(size.machine());
        }
        let is_wanted = |folder: &PathBuf| {
            let purpose = std::fs::read_to_string(folder.join(PURPOSE_FILE)).unwrap_or_default();
            let has_size =
                |machines: &Vec<_>| Note::read(folder).is_none_or(|note| machines.contains(&note.machine));
            wanted.get(&purpose).is_some_and(has_size)
        };
        let home = &self.vms.home;
        let folders = home.ids(Folder::Boots).into_iter().map(|id| home.entry(Folder::Boots, &id));
        let (kept, stale): (Vec<_>, Vec<_>) = folders.partition(is_wanted);
        self.cache.retain(&kept.into_iter().collect());
        stale
    }

    /// Returns the snapshot that sandboxes of this template and size start from. If it has to be made, `payer` is
    /// charged for the VM and for the files.
    pub async fn get_or_boot(
        &self,
        vmm: &Vmm,
        template: &TemplateRecord,
        machine: Machine,
        payer: Payer<'_>,
        progress: &Progress,
    ) -> Result<Arc<BootSnapshot>> {
        // The key covers all that the snapshot bakes in.
        let agent = self.vms.launcher.agent_version();
        let ca_certificate = self.vms.gateway.ca_certificate();
        let key = hash(serde_json::json!([subject(template), machine, vmm.build, agent, ca_certificate]));
        let folder = self.vms.home.entry(Folder::Boots, &key);
        if let Some(snapshot) = self.cache.get(&folder).filter(|_| check(&folder, machine).is_ok()) {
            return Ok(snapshot);
        }
        let _booting = self.booting.lock(&key, || {}).await;
        // It is held first, so that it can't be evicted between the check and its use.
        let held = self.cache.get(&folder);
        match check(&folder, machine) {
            Ok(()) => return Ok(held.unwrap_or_else(|| self.cache.add(&folder))),
            Err(damage) => self.discard(&folder, &damage),
        }
        progress.report("booting the template once at this size; later sandboxes start from its snapshot");
        self.boot(vmm, template, machine, payer, progress, &folder).await
    }

    /// Reads all of a snapshot that a create has failed on. If it is damaged, it is removed, and this returns true.
    pub fn discard_if_damaged(&self, folder: &Path) -> bool {
        block_in_place(|| integrity::verify_folder(folder))
            .inspect_err(|damage| self.discard(folder, damage))
            .is_err()
    }

    fn discard(&self, folder: &Path, damage: &Error) {
        if self.cache.remove(folder) {
            tracing::warn!("a template's snapshot will be made again: {damage}");
        }
    }

    async fn boot(
        &self,
        vmm: &Vmm,
        template: &TemplateRecord,
        machine: Machine,
        payer: Payer<'_>,
        progress: &Progress,
        destination: &Path,
    ) -> Result<Arc<BootSnapshot>> {
        let home = &self.vms.home;
        let failing = "the template did not boot";
        let _announced =
            payer.is_create.then(|| self.vms.ledger.announce(payer.owner, Usage::of_vm(machine)));
        let out = home.scratch()?;
        let kernel = home.entry(Folder::Images, &template.image);
        let root = image::root(home, &template.image);
        let mut vm =
            self.vms.boot(vmm, &kernel, root, machine, Some(template), payer).await.context(failing)?;
        let saving = async {
            vm.live.vm.while_alive(load_programs(&vm.live, template)).await.context(failing)?;
            if let Some(warm) = &template.warm {
                vm.connect(&template.owner, &warm.egress);
                progress.report("waiting for the template to get ready");
                warm::warm_up(&vm, template, warm, progress).await?;
            }
            vm.live.disconnect().await;
            vm.live
                .vm
                .while_alive(prepare_for_snapshot(&vm.live, template.warm.is_some()))
                .await
                .context(failing)?;
            let capture = vm.live.vm.capture(async {}).await?;
            let folder = vm.folder.path();
            let save = || {
                capture.write_into(out.path())?;
                files::clone(&folder.join(DISK_FILE), &out.path().join(DISK_FILE))?;
                checksums::write(&out.path().join(DISK_FILE), None)?;
                names::write(&out.path().join(NAMES_FILE), &names::read(&folder.join(NAMES_FILE)))?;
                std::fs::write(out.path().join(PURPOSE_FILE), self.purpose(&subject(template)))?;
                Note { owner: payer.owner.into(), subject: subject(template), machine }.write(out.path())
            };
            block_in_place(save).context(SAVING)
        };
        let saved = saving.await;
        vm.end(saved).await?;
        block_in_place(|| self.commit(out.path(), destination, payer.owner)).context(SAVING)
    }

    /// Only now is its size known. Until here, the room for its VM has covered it.
    fn commit(&self, folder: &Path, destination: &Path, owner: &str) -> Result<Arc<BootSnapshot>> {
        let config = Config::load(&self.vms.home)?;
        let _room = self.vms.ledger.reserve_to_start(&config, owner, files::size_on_disk(folder))?;
        files::commit(folder, destination).context("moving its files")?;
        Ok(self.cache.add(destination))
    }
}

/// Every create passes here, so the large files are read only if something has written to them since.
fn check(folder: &Path, machine: Machine) -> Result<()> {
    integrity::check_disk(&folder.join(DISK_FILE), machine)?;
    integrity::check_memory(folder, machine)?;
    let modified = |name| folder.join(name).metadata().and_then(|file| file.modified()).ok();
    if modified(MEMORY_FILE).max(modified(DISK_FILE)) > modified(PURPOSE_FILE) {
        block_in_place(|| integrity::verify_folder(folder))?;
        let _ = File::open(folder.join(PURPOSE_FILE)).and_then(|file| file.set_modified(SystemTime::now()));
    }
    Ok(())
}

async fn load_programs(LiveVm { guest, .. }: &LiveVm, template: &TemplateRecord) -> Result<()> {
    let command = |argv: &[&str], deadline| Command {
        argv: argv.iter().map(|word| word.as_bytes().into()).collect(),
        user: "root".into(),
        timeout_ms: units::millis(deadline),
        ..Command::default()
    };
    let mut trust_in_java =
        command(&["/bin/sh", "-c", TRUST_IN_JAVA, airlock_protocol::CA_FILE], KEYTOOL_DEADLINE);
    apply_config(&template.config, &mut trust_in_java);
    for command in WARM_UP.map(|argv| command(argv, WARM_UP_DEADLINE)).into_iter().chain([trust_in_java]) {
        if let Ok(mut job) = guest.start(work::Kind::Command(command)).await {
            let _ = job.finished().await;
            job.leave().await?;
        }
    }
    Ok(())
}

async fn prepare_for_snapshot(LiveVm { guest, .. }: &LiveVm, has_workload: bool) -> Result<()> {
    guest.hold();
    guest.quiesce(QuiesceRequest { template: true }, BOOT_DEADLINE).await?;
    if has_workload {
        // The workload is frozen, so that it runs again only with a sandbox's own clock, name and entropy.
        guest.quiesce(QuiesceRequest { template: false }, BOOT_DEADLINE).await?;
    }
    guest.disconnect().await;
    Ok(())
}
