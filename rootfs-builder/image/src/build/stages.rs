//! Builds the stages that the target needs, each once.

use std::collections::HashMap;

use super::args::{self, PLATFORM, Variables, expand};
use super::env::BuildEnv;
use super::inputs::Inputs;
use super::layers;
use super::mounts::FileSources;
use super::rootfs::Rootfs;
use super::steps::{Scope, StageState};
use crate::context::Context;
use crate::error::{invalid, printable};
use crate::recipe::dockerfile::Extras;
use crate::recipe::parse;
use crate::{Dockerfile, Error, Recipe, anchor_reference};

struct Stages<'a> {
    scope: Scope<'a>,
    dockerfile: &'a Dockerfile,
    recipe: &'a Recipe,
    /// Each finished stage or image is kept with the arguments that it passes on.
    ready: HashMap<Source, (Rootfs, Variables)>,
    context: Option<Context>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Source {
    Stage(usize),
    External(String),
}

pub(super) fn build(env: &BuildEnv, dockerfile: &Dockerfile, inputs: &Inputs) -> Result<Rootfs, Error> {
    let recipe = &dockerfile.recipe;
    let globals = args::globals(recipe, inputs)?;
    let scope = Scope { env, inputs, globals: &globals };
    let mut stages = Stages { scope, dockerfile, recipe, ready: HashMap::new(), context: None };
    for name in args::unused(recipe, inputs) {
        env.host.progress(&format!("no ARG in {} is named {}", recipe.name, printable(name)));
    }
    let target = match &inputs.target {
        Some(name) => {
            stages.named(name).ok_or_else(|| invalid(format!("no stage is named \"{}\"", printable(name))))?
        }
        None => recipe.stages.len().checked_sub(1).ok_or_else(|| invalid("there is no FROM"))?,
    };
    Ok(stages.build(target)?.0)
}

impl Stages<'_> {
    fn named(&self, name: &str) -> Option<usize> {
        let name = Some(name.to_lowercase());
        self.recipe.stages.iter().position(|stage| stage.name == name)
    }

    fn named_or_numbered(&self, name: &str) -> Option<usize> {
        self.named(name).or(name.parse().ok())
    }

    fn build(&mut self, index: usize) -> Result<(Rootfs, Variables), Error> {
        let Dockerfile { recipe, extras, .. } = self.dockerfile;
        let stage = &recipe.stages[index];
        let mut state = self.start(index).map_err(recipe.error_at(stage.line))?;
        let none = Extras::default();
        for step in &stage.steps {
            let extras = extras.get(&step.line).unwrap_or(&none);
            state.apply(step, extras, self.scope, self).map_err(recipe.error_at(step.line))?;
        }
        Ok((state.rootfs, state.args))
    }

    /// Runs the `ONBUILD` steps of the stage's base. What is built on this stage doesn't inherit them.
    fn run_triggers(&mut self, state: &mut StageState, line: usize, is_external: bool) -> Result<(), Error> {
        let triggers = std::mem::take(&mut state.rootfs.triggers);
        if self.dockerfile.skips_triggers {
            return Ok(());
        }
        let naming = |text: &str, cause| match cause {
            Error::Line { .. } | Error::Stopped => cause,
            _ => invalid(format!("its base's ONBUILD {}: {cause}", printable(text))),
        };
        let read = |text: &String| parse::trigger(text, line).map_err(|cause| naming(text, cause));
        let steps: Vec<_> = triggers.iter().map(read).collect::<Result<_, _>>()?;
        for (text, (step, extras)) in triggers.iter().zip(&steps) {
            let scope = self.scope;
            let sources: &mut dyn FileSources = if is_external { &mut OnlyStages(self) } else { self };
            state.apply(step, extras, scope, sources).map_err(|cause| naming(text, cause))?;
        }
        Ok(())
    }

    /// Returns a stage as its `FROM` leaves it.
    fn start(&mut self, index: usize) -> Result<StageState, Error> {
        let stage = &self.recipe.stages[index];
        let platform = stage
            .platform
            .as_ref()
            .map(|word| expand(word, self.scope.globals))
            .transpose()?
            .unwrap_or_default();
        if !["", PLATFORM, "amd64", "linux/x86_64"].contains(&&*platform) {
            return Err(invalid(format!("sandboxes run {PLATFORM} only, and not {}", printable(platform))));
        }
        let name = expand(&stage.from, self.scope.globals)?;
        let source = self
            .named(&name)
            .filter(|&named| named < index)
            .map_or(Source::External(name.clone()), Source::Stage);
        let is_external = matches!(source, Source::External(_));
        if is_external {
            self.scope.env.host.progress(&format!("line {}: FROM {}", stage.line, printable(&name)));
        }
        let (rootfs, args) = self.get(source)?;
        let mut state = StageState::new(index, rootfs.branch(), args.clone());
        self.run_triggers(&mut state, stage.line, is_external)?;
        Ok(state)
    }

    fn get(&mut self, source: Source) -> Result<&mut (Rootfs, Variables), Error> {
        let ready = match (self.ready.remove(&source), &source) {
            (Some(ready), _) => ready,
            (None, Source::Stage(index)) => self.build(*index)?,
            (None, Source::External(name)) => (self.external(name)?, Variables::new()),
        };
        Ok(self.ready.entry(source).or_insert(ready))
    }

    fn external(&self, name: &str) -> Result<Rootfs, Error> {
        match name {
            "" => return Err(invalid("the image's name is empty; give its ARG a value")),
            "scratch" => return Ok(Rootfs::empty()),
            _ => {}
        }
        let is_plain = !name.contains([':', '/', '@']);
        if let Some(template) = is_plain.then(|| self.scope.env.host.template(name)).transpose()?.flatten() {
            let mut rootfs = Rootfs::from_template(template);
            rootfs.triggers = self.scope.env.host.triggers(name)?;
            return Ok(rootfs);
        }
        let image = self.scope.env.find(&anchor_reference(name, &self.scope.inputs.context))?;
        let mut rootfs = Rootfs::from_image(image);
        layers::make_workdir(self.scope.env, &mut rootfs, false)?;
        Ok(rootfs)
    }
}

impl FileSources for Stages<'_> {
    fn root(&mut self, name: &str, stage: usize) -> Result<&mut Rootfs, Error> {
        let source = match self.named_or_numbered(name) {
            Some(index) if index < stage => Source::Stage(index),
            Some(_) => return Err(invalid("--from must name a stage that comes before this one")),
            None => Source::External(name.into()),
        };
        Ok(&mut self.get(source)?.0)
    }

    fn context(&mut self) -> Result<&Context, Error> {
        let list = || Context::list(&self.scope.inputs.context, self.recipe.ignore.as_deref());
        let context = self.context.take().map_or_else(list, Ok)?;
        Ok(self.context.insert(context))
    }
}

/// The sources for a stranger's `ONBUILD` steps. An image's name could lead them to the host's files, or carry a
/// build argument to a registry, past the gateway.
struct OnlyStages<'a, 'b>(&'a mut Stages<'b>);

impl FileSources for OnlyStages<'_, '_> {
    fn root(&mut self, name: &str, stage: usize) -> Result<&mut Rootfs, Error> {
        if self.0.named_or_numbered(name).is_none() {
            return Err(invalid(
                "an inherited step can read only the context and this file's stages, and no other image; use a base that has no such ONBUILD",
            ));
        }
        self.0.root(name, stage)
    }

    fn context(&mut self) -> Result<&Context, Error> {
        self.0.context()
    }
}
