//! Finds the files that a `RUN` mounts, and fills in the defaults of its mounts.

use std::iter::once;

use super::content;
use super::env::BuildEnv;
use super::rootfs::Rootfs;
use crate::context::Context;
use crate::digest::Digest;
use crate::error::{invalid, printable};
use crate::recipe::mount::{MountOptions, MountType};
use crate::tree::{Files, NodeId, clean, resolve};
use crate::{CacheMount, Error, Mount, MountFiles, MountKind, RunOptions, SecretMount};

/// Supplies the files that a step reads, which may mean building an earlier stage first.
pub(super) trait FileSources {
    fn context(&mut self) -> Result<&Context, Error>;

    /// Resolves `from=name` for the stage at index `stage`.
    fn root(&mut self, name: &str, stage: usize) -> Result<&mut Rootfs, Error>;
}

/// The sources, as one stage sees them.
pub(super) struct MountSources<'a> {
    pub env: &'a BuildEnv<'a>,
    pub sources: &'a mut dyn FileSources,
    pub stage: usize,
}

/// Says whether the mount takes its files from a stage, a template or an image.
pub(super) fn reads_root(mount: &MountOptions) -> bool {
    matches!(mount.kind, MountType::Bind | MountType::Cache) && !mount.from.is_empty()
}

/// Checks the targets, and leaves out the SSH agents that a step can do without.
pub(super) fn usable(
    mut mounts: Vec<MountOptions>,
    workdir: &str,
    env: &BuildEnv,
) -> Result<Vec<MountOptions>, Error> {
    for ssh in mounts.extract_if(.., |mount| mount.kind == MountType::Ssh) {
        if ssh.required {
            return Err(invalid(
                "--mount: a build has no SSH agent; mount a key with type=secret, or use HTTPS",
            ));
        }
        env.host.progress("a build has no SSH agent, so the next step runs without --mount=type=ssh");
    }
    let has_target = |mount: &&MountOptions| mount.kind != MountType::Secret || !mount.target.is_empty();
    if mounts.iter().filter(has_target).any(|mount| resolve(workdir, &mount.target).is_empty()) {
        return Err(invalid("--mount: the target can't be /; name a folder, or set a WORKDIR first"));
    }
    Ok(mounts)
}

impl MountSources<'_> {
    /// Names the mount's files as cheaply as it can: those of a root by its layers, so that it needn't be unpacked.
    pub fn name(&mut self, mount: &MountOptions) -> Result<Option<Digest>, Error> {
        match mount.kind {
            _ if reads_root(mount) => {
                Ok(Some(Digest::of_json(&self.sources.root(&mount.from, self.stage)?.id())))
            }
            MountType::Bind => self.digest(mount).map(Some),
            _ => Ok(None),
        }
    }

    pub fn digest(&mut self, mount: &MountOptions) -> Result<Digest, Error> {
        let (files, top) = self.find(mount)?;
        let nodes = once((Vec::new(), top)).chain(files.tree().descendants(top));
        content::digest(nodes.map(|(path, id)| (files, path, id)))
    }

    /// Adds the mount to `options`. `digest` is that of its files, if it has any.
    pub fn add(
        &mut self,
        mount: &MountOptions,
        digest: Option<&Digest>,
        workdir: &str,
        options: &mut RunOptions,
    ) -> Result<(), Error> {
        let target = format!("/{}", resolve(workdir, &mount.target));
        let kind = match mount.kind {
            MountType::Bind => MountKind::Bind(self.pack(mount)?),
            MountType::Tmpfs => MountKind::Tmpfs { bytes: mount.size },
            MountType::Cache => MountKind::Cache(CacheMount {
                id: if mount.id.is_empty() { target.clone() } else { mount.id.clone() },
                locked: mount.sharing == "locked",
                mode: mount.mode.unwrap_or(0o755),
                uid: mount.uid.unwrap_or(0),
                gid: mount.gid.unwrap_or(0),
                seed: digest
                    .map(|digest| self.pack(mount).map(|files| (digest.to_string(), files)))
                    .transpose()?,
            }),
            MountType::Secret => {
                options.secrets.push(secret(mount, target));
                return Ok(());
            }
            MountType::Ssh => return Ok(()),
        };
        let read_only = mount.read_only.unwrap_or(mount.kind == MountType::Bind);
        options.mounts.push(Mount { target, read_only, kind });
        Ok(())
    }

    fn pack(&mut self, mount: &MountOptions) -> Result<MountFiles, Error> {
        let scratch = &self.env.scratch;
        let budget = self.env.cache.budget.clone();
        let (files, top) = self.find(mount)?;
        MountFiles::pack(files, top, scratch, budget)
    }

    fn find(&mut self, mount: &MountOptions) -> Result<(&dyn Files, NodeId), Error> {
        let (files, mend): (&dyn Files, _) = match reads_root(mount) {
            true => (self.sources.root(&mount.from, self.stage)?.files(self.env)?, "check its path"),
            false => (self.sources.context()?, "check its path, and .dockerignore"),
        };
        let missing = || invalid(format!("\"{}\" is not there to mount; {mend}", printable(&mount.source)));
        Ok((files, files.tree().follow(clean(&mount.source).as_bytes())?.ok_or_else(missing)?))
    }
}

/// `target` is the mount's own, made absolute.
fn secret(mount: &MountOptions, target: String) -> SecretMount {
    let last_name = |path: &str| clean(path).rsplit('/').next().unwrap_or_default().to_owned();
    let given = [&mount.id, &mount.source].into_iter().find(|id| !id.is_empty());
    let id = given.cloned().unwrap_or_else(|| last_name(&target));
    let target = match (mount.target.is_empty(), &mount.env) {
        (false, _) => Some(target),
        (true, None) => Some(format!("/run/secrets/{}", last_name(&id))),
        (true, Some(_)) => None,
    };
    SecretMount {
        required: mount.required,
        target,
        env: mount.env.as_ref().map(|name| if name.is_empty() { id.clone() } else { name.clone() }),
        mode: mount.mode.unwrap_or(0o400),
        uid: mount.uid.unwrap_or(0),
        gid: mount.gid.unwrap_or(0),
        id,
    }
}
