//! The build arguments that need no `ARG` in a stage: the predefined ones, the global ones, and the proxies.

use std::collections::BTreeMap;

use super::inputs::Inputs;
use crate::recipe::{Action, Word};
use crate::{Error, Recipe, limits};

pub(super) const PLATFORM: &str = "linux/amd64";
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

pub(super) type Variables = BTreeMap<String, String>;

pub(super) fn check_size(variables: &Variables) -> Result<(), Error> {
    limits::SETTINGS.check(variables.iter().map(|(name, value)| (name.len() + value.len()) as u64).sum())
}

pub(super) fn expand(word: &Word, variables: &Variables) -> Result<String, Error> {
    word.expand(&|name| variables.get(name).map(String::as_str))
}

/// Evaluates the predefined arguments, and those that come before the first stage.
pub(super) fn globals(recipe: &Recipe, inputs: &Inputs) -> Result<Variables, Error> {
    let mut globals = predefined(recipe, inputs);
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

fn predefined(recipe: &Recipe, inputs: &Inputs) -> Variables {
    let platform =
        [("PLATFORM", PLATFORM), ("OS", "linux"), ("OSVERSION", ""), ("ARCH", "amd64"), ("VARIANT", "")];
    let platforms =
        ["BUILD", "TARGET"].map(|side| platform.map(|(name, value)| (format!("{side}{name}"), value)));
    let last = recipe.stages.last().and_then(|stage| stage.name.as_deref());
    let stage = ("TARGETSTAGE".to_owned(), inputs.target.as_deref().or(last).unwrap_or("default"));
    let given_or = |(name, default): (String, &str)| {
        let value = inputs.args.get(&name).map_or(default, String::as_str).to_owned();
        (name, value)
    };
    platforms.into_iter().flatten().chain([stage]).map(given_or).collect()
}

/// Every `RUN` gets these variables, in both cases, and no cache key holds them.
pub(super) fn proxies(inputs: &Inputs) -> Variables {
    let given = inputs.args.iter().filter(|(name, value)| is_proxy(name) && !value.is_empty());
    given
        .flat_map(|(name, value)| {
            [name.to_lowercase(), name.to_uppercase()].map(|name| (name, value.clone()))
        })
        .collect()
}

fn is_proxy(name: &str) -> bool {
    PROXIES.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
}

/// Returns the given arguments that nothing in the recipe takes.
pub(super) fn unused<'a>(recipe: &Recipe, inputs: &'a Inputs) -> Vec<&'a String> {
    let predefined = predefined(recipe, inputs);
    let is_declared = |name: &String| {
        let mut steps = recipe.args.iter().chain(recipe.stages.iter().flat_map(|stage| &stage.steps));
        steps.any(|step| matches!(&step.action, Action::Arg(args) if args.iter().any(|arg| arg.0 == *name)))
    };
    inputs
        .args
        .keys()
        .filter(|name| !(is_proxy(name) || predefined.contains_key(*name) || is_declared(name)))
        .collect()
}
