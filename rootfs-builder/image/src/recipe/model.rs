//! The stages and steps of a recipe.

use super::word::Word;
use crate::Error;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recipe {
    /// Errors call the recipe by this name.
    pub name: String,
    /// The `ARG` steps before the first stage.
    pub args: Vec<Step>,
    pub stages: Vec<Stage>,
    /// This text replaces the context's `.dockerignore`.
    pub ignore: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stage {
    pub line: usize,
    /// An earlier stage, `scratch`, a template or an image.
    pub from: Word,
    pub platform: Option<Word>,
    /// The name is in lower case.
    pub name: Option<String>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub line: usize,
    /// Progress lines show this text.
    pub text: String,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Run(Command),
    Copy(Copy),
    Env(Vec<(Word, Word)>),
    /// Each pair is a name and its default.
    Arg(Vec<(String, Option<Word>)>),
    User(Word),
    Workdir(Word),
    Shell(Vec<String>),
    Cmd(Command),
    Entrypoint(Command),
    /// An instruction such as `LABEL`, which means nothing to a sandbox.
    Nothing,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Shell(String),
    Exec(Vec<String>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Copy {
    pub sources: Vec<Word>,
    /// The names and contents of files that the recipe itself holds.
    pub inline: Vec<(String, Word)>,
    pub destination: Word,
    /// A stage, a template or an image, in place of the context.
    pub from: Option<Word>,
    pub owner: Option<Word>,
    pub mode: Option<Word>,
    /// Tar archives are unpacked, as by `ADD`.
    pub unpack: bool,
}

impl Recipe {
    pub(crate) fn error_at(&self, line: usize) -> impl Fn(Error) -> Error {
        move |cause| match cause {
            Error::Line { .. } | Error::Stopped => cause,
            _ => Error::Line { file: self.name.clone(), line, cause: cause.into() },
        }
    }
}
