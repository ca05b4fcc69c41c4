//! Builds the stages that the target needs, each once.

use std::collections::HashMap;

use super::env::BuildEnv;
use super::inputs::Inputs;
use super::layers;
use super::rootfs::Rootfs;
use super::steps::{CopySources, Scope, StageState, Variables, check_size};
use crate::context::Context;
use crate::error::{invalid, printable};
use crate::recipe::{Action, Word};
use crate::{Error, Recipe, anchor_reference};

const PLATFORM: &str = "linux/amd64";

struct Stages<'a> {
    scope: Scope<'a>,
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

pub(super) fn build(env: &BuildEnv, recipe: &Recipe, inputs: &Inputs) -> Result<Rootfs, Error> {
    let globals = global_args(recipe, inputs)?;
    let scope = Scope { env, inputs, globals: &globals };
    let mut stages = Stages { scope, recipe, ready: HashMap::new(), context: None };
    stages.warn_of_unused_args();
    let target = match &inputs.target {
        Some(name) => {
            stages.named(name).ok_or_else(|| invalid(format!("no stage is named \"{}\"", printable(name))))?
        }
        None => recipe.stages.len().checked_sub(1).ok_or_else(|| invalid("there is no FROM"))?,
    };
    Ok(stages.build(target)?.0)
}

/// Evaluates the predefined arguments, and those that come before the first stage.
fn global_args(recipe: &Recipe, inputs: &Inputs) -> Result<Variables, Error> {
    let platform = [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
    let predefined =
        ["BUILD", "TARGET"].map(|side| platform.map(|(name, value)| (format!("{side}{name}"), value.into())));
    let mut globals: Variables = predefined.into_iter().flatten().collect();
    let mut declare = |(name, default): &(String, Option<Word>)| {
        let given = inputs.args.get(name).cloned().map(Ok);
        if let Some(value) = given.or_else(|| default.as_ref().map(|word| expand(word, &globals))) {
            globals.insert(name.clone(), value?);
        }
        check_size(&globals)
    };
    for step in &recipe.args {
        if let Action::Arg(args) = &step.action {
            args.iter().try_for_each(&mut declare).map_err(recipe.error_at(step.line))?;
        }
    }
    Ok(globals)
}

fn expand(word: &Word, variables: &Variables) -> Result<String, Error> {
    word.expand(&|name| variables.get(name).map(String::as_str))
}

impl Stages<'_> {
    fn warn_of_unused_args(&self) {
        let steps = self.recipe.args.iter().chain(self.recipe.stages.iter().flat_map(|stage| &stage.steps));
        let declares = |action: &Action, name: &String| matches!(action, Action::Arg(args) if args.iter().any(|arg| arg.0 == *name));
        for name in self
            .scope
            .inputs
            .args
            .keys()
            .filter(|name| !steps.clone().any(|step| declares(&step.action, name)))
        {
            self.scope
                .env
                .host
                .progress(&format!("no ARG is named {}, so its value is not used", printable(name)));
        }
    }

    fn named(&self, name: &str) -> Option<usize> {
        let name = Some(name.to_lowercase());
        self.recipe.stages.iter().position(|stage| stage.name == name)
    }

    fn build(&mut self, index: usize) -> Result<(Rootfs, Variables), Error> {
        let recipe = self.recipe;
        let stage = &self.recipe.stages[index];
        let (rootfs, args) = self.start(index).map_err(recipe.error_at(stage.line))?;
        let mut state = StageState { stage: index, rootfs, args, has_cmd: false };
        for step in &stage.steps {
            state.apply(step, self.scope, self).map_err(recipe.error_at(step.line))?;
        }
        Ok((state.rootfs, state.args))
    }

    /// Returns the root and the arguments that a stage inherits from its `FROM`.
    fn start(&mut self, index: usize) -> Result<(Rootfs, Variables), Error> {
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
        if matches!(source, Source::External(_)) {
            self.scope.env.host.progress(&format!("line {}: FROM {}", stage.line, printable(&name)));
        }
        let (rootfs, args) = self.get(source)?;
        Ok((rootfs.branch(), args.clone()))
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
            return Ok(Rootfs::from_template(template));
        }
        let image = self.scope.env.find(&anchor_reference(name, &self.scope.inputs.context))?;
        if image.has_triggers {
            return Err(invalid(format!("{} has ONBUILD steps, which are not supported", printable(name))));
        }
        let mut rootfs = Rootfs::from_image(image);
        layers::make_workdir(self.scope.env, &mut rootfs, false)?;
        Ok(rootfs)
    }
}

impl CopySources for Stages<'_> {
    fn root(&mut self, name: &str, stage: usize) -> Result<&mut Rootfs, Error> {
        let source = match self.named(name).or(name.parse().ok()) {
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
