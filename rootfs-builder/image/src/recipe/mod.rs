//! What to build: stages of steps, read from a Dockerfile or put together by a caller.
//!
//! The Dockerfile parsers on crates.io miss heredocs that follow a command, so this one is ours.

pub(crate) mod dockerfile;
mod edit;
mod flags;
mod lines;
mod model;
pub(crate) mod mount;
pub(crate) mod parse;
mod read;
#[cfg(test)]
mod tests;
pub(crate) mod text;
mod word;

pub use self::model::{Action, Command, Copy, Recipe, Stage, Step};
pub use self::word::Word;
