//! The substitutions that match a pattern against a variable's value.

use regex::Regex;

use crate::error::{invalid, printable};
use crate::{Error, limits};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Edit {
    /// `#` and `##`.
    TrimStart { longest: bool },
    /// `%` and `%%`.
    TrimEnd { longest: bool },
    /// `/` and `//`.
    Replace { all: bool },
}

impl Edit {
    pub(super) fn apply(self, value: &str, pattern: &str, replacement: &str) -> Result<String, Error> {
        // The first group is the part of the value that goes.
        let expression = match self {
            Self::TrimStart { longest } => format!("^({})", translate(pattern, longest)),
            Self::TrimEnd { longest: true } => format!("({})$", translate(pattern, true)),
            Self::TrimEnd { longest: false } => format!("^.*({})$", translate(pattern, true)),
            Self::Replace { .. } => format!("({})", translate(pattern, true)),
        };
        let expression = Regex::new(&format!("(?s){expression}"))
            .map_err(|_| invalid(format!("the pattern \"{}\" is too long", printable(pattern))))?;
        let count = if self == (Self::Replace { all: true }) { usize::MAX } else { 1 };
        let mut edited = String::new();
        let mut done = 0;
        for found in expression.captures_iter(value).take(count).filter_map(|groups| groups.get(1)) {
            edited.extend([&value[done..found.start()], replacement]);
            done = found.end();
            limits::SETTINGS.check(edited.len() as u64)?;
        }
        Ok(edited + &value[done..])
    }
}

/// Makes a regular expression of a pattern. As in Docker, only `*` and `?` are wildcards.
fn translate(pattern: &str, greedy: bool) -> String {
    let mut expression = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match character {
            '*' => expression += if greedy { ".*" } else { ".*?" },
            '?' => expression += ".",
            '\\' => expression += &regex::escape(&characters.next().unwrap_or('\\').to_string()),
            _ => expression += &regex::escape(&character.to_string()),
        }
    }
    expression
}
