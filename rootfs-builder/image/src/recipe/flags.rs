//! The `--NAME[=VALUE]` words that start an instruction.

use crate::Error;
use crate::error::{invalid, printable};

pub(super) struct Flag {
    pub name: String,
    /// Its quotes and escapes are gone, but its variables are still there.
    value: Option<String>,
}

impl Flag {
    pub(super) fn value(&self) -> Result<&str, Error> {
        let name = printable(&self.name);
        self.value.as_deref().ok_or_else(|| invalid(format!("--{name} needs a value; write --{name}=VALUE")))
    }

    pub(super) fn is_on(&self) -> Result<bool, Error> {
        match self.value.as_deref().map(str::to_lowercase).as_deref() {
            None | Some("true") => Ok(true),
            Some("false") => Ok(false),
            Some(_) => Err(invalid(format!("--{} takes true or false", printable(&self.name)))),
        }
    }

    pub(super) fn unsupported(&self, keyword: &str) -> Error {
        invalid(format!("{keyword} --{} is not supported", printable(&self.name)))
    }
}

/// Splits the flags from the rest. A bare `--` ends them.
pub(super) fn split(mut text: &str, escape: char) -> (Vec<Flag>, &str) {
    let mut flags = Vec::new();
    while let Some(flagged) = text.strip_prefix("--") {
        let mut word = String::new();
        let mut quote = None;
        let mut characters = flagged.chars();
        while let Some(character) = characters.next() {
            match character {
                _ if character == escape => word.extend(characters.next()),
                _ if quote == Some(character) => quote = None,
                '"' | '\'' if quote.is_none() => quote = Some(character),
                _ if quote.is_none() && character.is_whitespace() => break,
                _ => word.push(character),
            }
        }
        text = characters.as_str().trim_start();
        flags.push(match word.split_once('=') {
            Some((name, value)) => Flag { name: name.into(), value: Some(value.into()) },
            None if word.is_empty() => break,
            None => Flag { name: word, value: None },
        });
    }
    (flags, text)
}
