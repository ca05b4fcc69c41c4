//! An image's settings for the commands that run in it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::printable;
use crate::{Error, limits};

/// What an image says about running commands in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub env: BTreeMap<String, String>,
    /// The form is `USER[:GROUP]`. Empty means root.
    pub user: String,
    /// The path is absolute, or empty if the image sets none.
    pub workdir: String,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// This runs the shell form of an instruction. Empty means `/bin/sh -c`.
    pub shell: Vec<String>,
}

impl Config {
    /// Refuses what no process could be given.
    pub fn check(&self) -> Result<(), Error> {
        let variables = self.env.iter().flat_map(|(name, value)| [name, value]);
        let commands = [&self.entrypoint, &self.cmd, &self.shell].into_iter().flatten();
        let all = variables.chain(commands).chain([&self.user, &self.workdir]);
        limits::SETTINGS.check(all.clone().map(|text| text.len() as u64 + 1).sum())?;
        let bad_name = self.env.keys().find(|name| name.is_empty() || name.contains('='));
        match all.into_iter().find(|text| text.contains('\0')).or(bad_name) {
            Some(text) => Err(Error::Image(format!("\"{}\" can't be given to a process", printable(text)))),
            None => Ok(()),
        }
    }
}
