//! The value of `RUN --mount`.

use serde::Serialize;

use super::word::Word;
use crate::Error;
use crate::error::{invalid, printable};

/// A mount's options as they were written. Any value may name variables, the type included.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MountFlag(Vec<(String, Option<Word>)>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) enum MountType {
    #[default]
    Bind,
    Cache,
    Tmpfs,
    Secret,
    Ssh,
}

/// A mount's options, expanded and checked. Texts are empty where they were not given. Its JSON is part of the
/// step's cache key.
#[derive(Debug, Default, PartialEq, Serialize)]
pub(crate) struct MountOptions {
    pub kind: MountType,
    /// With none, a secret goes under /run/secrets, and any other mount on the working folder.
    pub target: String,
    pub from: String,
    pub source: String,
    pub id: String,
    pub read_only: Option<bool>,
    pub required: bool,
    pub size: u64,
    pub sharing: String,
    pub env: Option<String>,
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

impl MountFlag {
    pub(super) fn parse(text: &str, escape: char) -> Result<Self, Error> {
        let option = |field: String| match field.split_once('=') {
            Some((key, value)) => Ok((key.to_lowercase(), Some(Word::parse(value, escape)?))),
            None => Ok((field.to_lowercase(), None)),
        };
        let flag = Self(fields(text).into_iter().map(option).collect::<Result<_, Error>>()?);
        // A mistake is found before any step runs, unless it depends on a variable.
        if !flag.0.iter().flat_map(|(_, value)| value).any(Word::has_variables) {
            flag.expand(&|word| word.expand(&|_| None))?;
        }
        Ok(flag)
    }

    pub(crate) fn expand(
        &self,
        expand: &dyn Fn(&Word) -> Result<String, Error>,
    ) -> Result<MountOptions, Error> {
        let mut options = MountOptions::default();
        for (key, value) in &self.0 {
            let value = match (value, key.as_str()) {
                (Some(word), _) => expand(word)?,
                (None, "ro" | "readonly" | "rw" | "readwrite" | "required") => "true".into(),
                (None, _) => return Err(refused(format!("write \"{}\" as KEY=VALUE", printable(key)))),
            };
            options.set(key, value)?;
        }
        let kind = options.kind;
        match self.0.iter().find(|(key, _)| !kind.takes(key)) {
            Some((key, _)) => {
                Err(refused(format!("type={} takes no {key}", format!("{kind:?}").to_lowercase())))
            }
            None => options.check().map(|()| options),
        }
    }
}

impl MountType {
    /// Docker ignores the other options where they mean nothing, so real files have them.
    fn takes(self, key: &str) -> bool {
        match key {
            "required" => matches!(self, Self::Secret | Self::Ssh),
            "mode" | "uid" | "gid" => matches!(self, Self::Secret | Self::Ssh | Self::Cache),
            "size" => self == Self::Tmpfs,
            "sharing" => self == Self::Cache,
            "from" => self != Self::Secret,
            "source" | "src" => self != Self::Ssh,
            _ => true,
        }
    }
}

impl MountOptions {
    fn set(&mut self, key: &str, value: String) -> Result<(), Error> {
        let lower = value.to_lowercase();
        let bad = |wanted: &str| refused(format!("{key} takes {wanted}, and not \"{}\"", printable(&value)));
        let boolean = || match lower.as_str() {
            "true" | "t" | "1" => Ok(true),
            "false" | "f" | "0" => Ok(false),
            _ => Err(bad("true or false")),
        };
        match key {
            "type" => {
                self.kind = match lower.as_str() {
                    "bind" => MountType::Bind,
                    "cache" => MountType::Cache,
                    "tmpfs" => MountType::Tmpfs,
                    "secret" => MountType::Secret,
                    "ssh" => MountType::Ssh,
                    _ => return Err(bad("bind, cache, tmpfs, secret or ssh")),
                }
            }
            "target" | "dst" | "destination" => self.target = value,
            "from" => self.from = value,
            "source" | "src" => self.source = value,
            "id" => self.id = value,
            "env" => self.env = Some(value),
            "ro" | "readonly" => self.read_only = Some(boolean()?),
            "rw" | "readwrite" => self.read_only = Some(!boolean()?),
            "required" => self.required = boolean()?,
            "size" => self.size = bytes(&lower).ok_or_else(|| bad("a size such as 64m"))?,
            "sharing" if ["shared", "private", "locked"].contains(&lower.as_str()) => self.sharing = lower,
            "sharing" => return Err(bad("shared, private or locked")),
            "mode" => {
                let mode = u32::from_str_radix(&value, 8).map_err(|_| bad("an octal mode such as 0755"))?;
                self.mode = Some(mode & 0o7777);
            }
            "uid" => self.uid = Some(value.parse().map_err(|_| bad("a number"))?),
            "gid" => self.gid = Some(value.parse().map_err(|_| bad("a number"))?),
            _ => return Err(refused(format!("\"{}\" is not an option", printable(key)))),
        }
        Ok(())
    }

    fn check(&self) -> Result<(), Error> {
        let Self { kind, target, source, id, .. } = self;
        match kind {
            MountType::Secret if !source.is_empty() && !id.is_empty() => {
                Err(refused("a secret takes an id or a source, and not both"))
            }
            MountType::Secret if [target, source, id].iter().all(|text| text.is_empty()) => {
                Err(refused("a secret needs an id or a target"))
            }
            _ => Ok(()),
        }
    }
}

fn refused(why: impl std::fmt::Display) -> Error {
    invalid(format!("--mount: {why}"))
}

/// Splits one line of CSV, where a field in double quotes may hold commas.
fn fields(text: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut quoted = false;
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '"' if quoted && characters.next_if_eq(&'"').is_none() => quoted = false,
            '"' if !quoted && field.is_empty() => quoted = true,
            ',' if !quoted => fields.push(std::mem::take(&mut field)),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}

/// Reads a size in lower case. Docker's units are all powers of 1024, however they are spelled.
fn bytes(text: &str) -> Option<u64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let power = match &text[number.len()..] {
        "" | "b" => 0,
        unit => {
            let prefix = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
            1 + ["k", "m", "g", "t", "p"].iter().position(|known| *known == prefix)? as i32
        }
    };
    let number: f64 = number.trim_end().parse().ok().filter(|number| *number >= 0.0)?;
    Some((number * 1024f64.powi(power)) as u64)
}
