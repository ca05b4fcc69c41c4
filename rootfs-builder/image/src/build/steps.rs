//! What each step does to the stage that is being built.

use std::collections::BTreeMap;

use super::copy::{CopySpec, Selection};
use super::env::BuildEnv;
use super::inputs::Inputs;
use super::layers::{self, CachedStep};
use super::rootfs::Rootfs;
use crate::context::Context;
use crate::error::{invalid, printable};
use crate::recipe::{Action, Command, Copy, Step, Word};
use crate::tree::{Files, clean};
use crate::{Error, Run, limits};

/// The guest agent gives this `PATH` to a command that has none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) type Variables = BTreeMap<String, String>;

/// What every stage of a recipe can see.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub env: &'a BuildEnv<'a>,
    pub inputs: &'a Inputs,
    /// These arguments were declared before the first stage.
    pub globals: &'a Variables,
}

/// Supplies the files that `COPY` reads, which may mean building an earlier stage first.
pub(super) trait CopySources {
    fn context(&mut self) -> Result<&Context, Error>;

    /// Resolves `COPY --from=name` for the stage at index `stage`.
    fn root(&mut self, name: &str, stage: usize) -> Result<&mut Rootfs, Error>;
}

/// A stage, with the steps so far applied.
pub(super) struct StageState {
    pub stage: usize,
    pub rootfs: Rootfs,
    pub args: Variables,
    /// The stage set its own `CMD`. An `ENTRYPOINT` drops one that was only inherited.
    pub has_cmd: bool,
}

pub(super) fn check_size(variables: &Variables) -> Result<(), Error> {
    limits::SETTINGS.check(variables.iter().map(|(name, value)| (name.len() + value.len()) as u64).sum())
}

impl StageState {
    pub(super) fn apply(
        &mut self,
        step: &Step,
        scope: Scope,
        sources: &mut dyn CopySources,
    ) -> Result<(), Error> {
        let env = scope.env;
        let title = format!("line {}: {}", step.line, printable(&step.text));
        if env.host.stopped() {
            return Err(Error::Stopped);
        }
        let cached = CachedStep { env, title: &title, no_cache: scope.inputs.no_cache };
        match &step.action {
            Action::Run(command) => return self.run(command, &cached),
            Action::Copy(copy) => return self.copy(copy, sources, &cached),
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
        word.expand(&|name| {
            let set = self.rootfs.config.env.get(name).or(self.args.get(name));
            set.map(String::as_str).or((name == "PATH").then_some(DEFAULT_PATH))
        })
    }

    /// Resolves `path` against the working folder.
    fn resolve_path(&self, path: &str) -> String {
        if path.starts_with('/') {
            clean(path)
        } else {
            clean(&format!("{}/{path}", self.rootfs.config.workdir))
        }
    }

    fn argv(&self, command: &Command) -> Vec<String> {
        match (command, &self.rootfs.config.shell[..]) {
            (Command::Exec(argv), _) => argv.clone(),
            (Command::Shell(script), []) => vec!["/bin/sh".into(), "-c".into(), script.clone()],
            (Command::Shell(script), shell) => shell.iter().chain([script]).cloned().collect(),
        }
    }

    fn run(&mut self, command: &Command, cached: &CachedStep) -> Result<(), Error> {
        let env = cached.env;
        let config = &self.rootfs.config;
        let run = Run {
            argv: self.argv(command),
            env: self.args.clone().into_iter().chain(config.env.clone()).collect(),
            user: config.user.clone(),
            workdir: format!("/{}", self.resolve_path(".")),
        };
        let make = |rootfs: &mut Rootfs| {
            let root = rootfs.files(env)?.seal()?;
            env.layer(|layer| env.host.run(&run, root, layer))
        };
        cached.step(&mut self.rootfs, &("run", &run), make).map(drop)
    }

    fn copy(&mut self, copy: &Copy, sources: &mut dyn CopySources, cached: &CachedStep) -> Result<(), Error> {
        let env = cached.env;
        let spec = self.spec(copy)?;
        let from = copy.from.as_ref().map(|word| self.expand(word)).transpose()?;
        let by_content = |rootfs: &mut Rootfs, files: &dyn Files| {
            let selection = Selection::new(&spec, files)?;
            cached.step(rootfs, &("copy", &spec, selection.digest()?), |rootfs| {
                let target = rootfs.files(env)?;
                env.layer(|layer| selection.write(target, layer, &env.scratch))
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

    fn spec(&self, copy: &Copy) -> Result<CopySpec, Error> {
        let optional = |word: &Option<Word>| word.as_ref().map(|word| self.expand(word)).transpose();
        let octal = |text: String| {
            let mode = u16::from_str_radix(&text, 8).ok().filter(|&mode| mode <= 0o7777);
            mode.ok_or_else(|| {
                invalid(format!("--chmod={} is not supported; give a mode such as 755", printable(text)))
            })
        };
        let inline = copy.inline.iter().map(|(name, body)| Ok((name.clone(), self.expand(body)?)));
        let destination = self.expand(&copy.destination)?;
        Ok(CopySpec {
            sources: copy.sources.iter().map(|word| self.expand(word)).collect::<Result<_, _>>()?,
            inline: inline.collect::<Result<_, Error>>()?,
            into_folder: matches!(destination.rsplit('/').next(), Some("" | "." | "..")),
            destination: self.resolve_path(&destination),
            owner: optional(&copy.owner)?,
            mode: optional(&copy.mode)?.map(octal).transpose()?,
            unpack: copy.unpack,
        })
    }
}
