//! What each step does to the stage that is being built.

use std::cell::Cell;

use super::args::{self, Variables, check_size};
use super::copy::{CopySpec, Download, Selection};
use super::env::BuildEnv;
use super::inputs::Inputs;
use super::layers::{self, CachedStep};
use super::mounts::{self, FileSources, MountSources};
use super::rootfs::Rootfs;
use crate::error::printable;
use crate::recipe::dockerfile::Extras;
use crate::recipe::{Action, Command, Copy, Step, Word};
use crate::tree::{Files, resolve};
use crate::{Error, Run, RunOptions, limits};

/// The guest agent gives this `PATH` to a command that has none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What every stage of a recipe can see.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub env: &'a BuildEnv<'a>,
    pub inputs: &'a Inputs,
    /// These arguments were declared before the first stage.
    pub globals: &'a Variables,
}

/// A stage, with the steps so far applied.
pub(super) struct StageState {
    stage: usize,
    pub rootfs: Rootfs,
    /// These hide the root's variables, since of an `ENV` and an `ARG` with one name the later one counts.
    pub args: Variables,
    /// The stage set its own `CMD`. An `ENTRYPOINT` drops one that was only inherited.
    has_cmd: bool,
    /// The work that its substitutions have taken.
    matching: Cell<u64>,
}

impl StageState {
    /// A stage starts with the arguments of the stage that it is built on, but its variables come after them.
    pub(super) fn new(stage: usize, rootfs: Rootfs, mut args: Variables) -> Self {
        args.retain(|name, _| !rootfs.config.env.contains_key(name));
        Self { stage, rootfs, args, has_cmd: false, matching: Cell::default() }
    }

    pub(super) fn apply(
        &mut self,
        step: &Step,
        extras: &Extras,
        scope: Scope,
        sources: &mut dyn FileSources,
    ) -> Result<(), Error> {
        let env = scope.env;
        let title = format!("line {}: {}", step.line, printable(&step.text));
        if env.host.stopped() {
            return Err(Error::Stopped);
        }
        let cached = CachedStep { env, title: &title, no_cache: scope.inputs.no_cache || extras.no_cache };
        match &step.action {
            Action::Run(command) => {
                return self.run(command, extras, args::proxies(scope.inputs), sources, &cached);
            }
            Action::Copy(copy) => return self.copy(copy, extras, sources, &cached),
            Action::Nothing if extras.trigger.is_some() => {
                self.rootfs.triggers.extend(extras.trigger.clone());
                limits::SETTINGS.check(self.rootfs.triggers.iter().map(|text| text.len() as u64).sum())?;
            }
            Action::Nothing => {
                env.host.progress(&format!("{title} (no effect in a sandbox)"));
                return Ok(());
            }
            Action::Env(pairs) => {
                // Each value sees the variables as they were before the step.
                let mut set = Variables::new();
                for (name, value) in pairs {
                    set.insert(self.expand(name)?, self.expand(value)?);
                    check_size(&set)?;
                }
                self.args.retain(|name, _| !set.contains_key(name));
                self.rootfs.config.env.extend(set);
            }
            Action::Arg(args) => {
                for (name, default) in args {
                    let given = scope.inputs.args.get(name).cloned().map(Ok);
                    let value =
                        given.or_else(|| default.as_ref().map(|word| self.expand(word))).transpose()?;
                    let value = value.or_else(|| scope.globals.get(name).cloned());
                    self.args.extend(value.map(|value| (name.clone(), value)));
                    check_size(&self.args)?;
                }
            }
            Action::User(user) => self.rootfs.config.user = self.expand(user)?,
            Action::Workdir(folder) => {
                self.rootfs.config.workdir = format!("/{}", self.resolve_path(&self.expand(folder)?));
                layers::make_workdir(env, &mut self.rootfs, true)?;
            }
            Action::Shell(shell) => self.rootfs.config.shell = shell.clone(),
            Action::Cmd(command) => {
                self.rootfs.config.cmd = self.argv(command);
                self.has_cmd = true;
            }
            Action::Entrypoint(command) => {
                self.rootfs.config.entrypoint = self.argv(command);
                if !self.has_cmd {
                    self.rootfs.config.cmd.clear();
                }
            }
        }
        env.host.progress(&title);
        self.rootfs.config.check()
    }

    fn expand(&self, word: &Word) -> Result<String, Error> {
        let lookup = |name: &str| {
            let set = self.args.get(name).or(self.rootfs.config.env.get(name));
            set.map(String::as_str).or((name == "PATH").then_some(DEFAULT_PATH))
        };
        word.expand_counting(&lookup, &self.matching)
    }

    /// Resolves `path` against the working folder.
    fn resolve_path(&self, path: &str) -> String {
        resolve(&self.rootfs.config.workdir, path)
    }

    fn argv(&self, command: &Command) -> Vec<String> {
        match (command, &self.rootfs.config.shell[..]) {
            (Command::Exec(argv), _) => argv.clone(),
            (Command::Shell(script), []) => vec!["/bin/sh".into(), "-c".into(), script.clone()],
            (Command::Shell(script), shell) => shell.iter().chain([script]).cloned().collect(),
        }
    }

    fn run(
        &mut self,
        command: &Command,
        extras: &Extras,
        proxies: Variables,
        sources: &mut dyn FileSources,
        cached: &CachedStep,
    ) -> Result<(), Error> {
        let env = cached.env;
        let config = &self.rootfs.config;
        let run = Run {
            argv: self.argv(command),
            env: config.env.clone().into_iter().chain(self.args.clone()).collect(),
            user: config.user.clone(),
            workdir: format!("/{}", self.resolve_path(".")),
        };
        let mounts = extras.mounts.iter().map(|mount| mount.expand(&|word| self.expand(word)));
        let mounts = mounts::usable(mounts.collect::<Result<_, _>>()?, &run.workdir, env)?;
        let mut sources = MountSources { env, sources, stage: self.stage };
        let mut digests = mounts.iter().map(|mount| sources.name(mount)).collect::<Result<Vec<_>, _>>()?;

        let shortcut = layers::key(&self.rootfs, &("run from", &run, &mounts, &digests, extras.offline));
        let has_shortcut = mounts.iter().any(mounts::reads_root);
        if has_shortcut && cached.reuse(&mut self.rootfs, &shortcut).is_some() {
            return Ok(());
        }
        for (mount, digest) in mounts.iter().zip(&mut digests).filter(|(mount, _)| mounts::reads_root(mount))
        {
            *digest = Some(sources.digest(mount)?);
        }
        let make = |rootfs: &mut Rootfs| {
            let mut options = RunOptions { no_network: extras.offline, ..RunOptions::default() };
            for (mount, digest) in mounts.iter().zip(&digests) {
                sources.add(mount, digest.as_ref(), &run.workdir, &mut options)?;
            }
            let run = Run {
                argv: run.argv.clone(),
                env: run.env.clone().into_iter().chain(proxies).collect(),
                user: run.user.clone(),
                workdir: run.workdir.clone(),
            };
            let root = rootfs.files(env)?.seal()?;
            env.layer(|layer| env.host.run_with(&run, &options, root, layer))
        };
        let layer = if mounts.is_empty() && !extras.offline {
            cached.step(&mut self.rootfs, &("run", &run), make)?
        } else {
            cached.step(&mut self.rootfs, &("run", &run, &mounts, &digests, extras.offline), make)?
        };
        if has_shortcut { env.cache.commit_step(&shortcut, &layer) } else { Ok(()) }
    }

    fn copy(
        &mut self,
        copy: &Copy,
        extras: &Extras,
        sources: &mut dyn FileSources,
        cached: &CachedStep,
    ) -> Result<(), Error> {
        let env = cached.env;
        let spec = CopySpec::new(copy, extras, &self.rootfs.config.workdir, &|word| self.expand(word))?;
        let from = copy.from.as_ref().map(|word| self.expand(word)).transpose()?;
        let download = |url: &String| Download::get(env, url, spec.checksum.as_ref(), !cached.no_cache);
        let downloads = spec.urls().map(download).collect::<Result<Vec<_>, _>>()?;
        let by_content = |rootfs: &mut Rootfs, files: &dyn Files| {
            let selection = Selection::new(&spec, files, &downloads)?;
            cached.step(rootfs, &("copy", &spec, selection.digest()?), |rootfs| {
                let target = rootfs.files(env)?;
                env.layer(|layer| selection.write(target, layer, env))
            })
        };
        let Some(from) = from else { return by_content(&mut self.rootfs, sources.context()?).map(drop) };

        // This key names the source by its layers, so an unchanged one needn't be unpacked and hashed.
        let source = sources.root(&from, self.stage)?;
        let shortcut = layers::key(&self.rootfs, &("copy from", &spec, source.id()));
        if cached.reuse(&mut self.rootfs, &shortcut).is_none() {
            env.cache.commit_step(&shortcut, &by_content(&mut self.rootfs, source.files(env)?)?)?;
        }
        Ok(())
    }
}
