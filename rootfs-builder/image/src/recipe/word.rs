//! A Dockerfile's words: quotes, escapes and variables.

use std::cell::Cell;
use std::iter::Peekable;
use std::str::Chars;

use super::edit::Edit;
use crate::error::{invalid, printable};
use crate::{Error, limits};

const MAX_DEPTH: usize = 16;
/// Compiling a pattern costs about as much as matching it against this many bytes.
const PATTERN_SETUP_BYTES: usize = 1000;
/// A shell's special parameters, such as `$@`. A build never sets them.
const SPECIAL_NAMES: &str = "@*#?-$!";

/// Text that may name variables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Word(Vec<Part>);

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Text(String),
    Variable(String),
    /// `${name-word}` and its like. With a colon, an empty value counts as unset.
    Choice {
        name: String,
        colon: bool,
        operator: char,
        word: Word,
    },
    /// `${name#pattern}`, `${name/pattern/replacement}` and their like. Those that trim have no replacement.
    Edit {
        name: String,
        edit: Edit,
        pattern: Word,
        replacement: Word,
    },
}

impl Word {
    /// Text that is taken as it is.
    pub fn literal(text: impl Into<String>) -> Self {
        Self(vec![Part::Text(text.into())])
    }

    pub(super) fn parse(text: &str, escape: char) -> Result<Self, Error> {
        Lexer::new(text, escape, true).word(None, 0)
    }

    /// Parses the body of a heredoc, where quotes are ordinary characters.
    pub fn parse_text(text: &str) -> Result<Self, Error> {
        Lexer::new(text, '\\', false).word(None, 0)
    }

    pub(super) fn has_variables(&self) -> bool {
        self.0.iter().any(|part| !matches!(part, Part::Text(_)))
    }

    pub(crate) fn expand<'a>(&self, lookup: &dyn Fn(&str) -> Option<&'a str>) -> Result<String, Error> {
        self.expand_counting(lookup, &Cell::default())
    }

    /// Adds the work of matching patterns to `work`, which is limited.
    pub(crate) fn expand_counting<'a>(
        &self,
        lookup: &dyn Fn(&str) -> Option<&'a str>,
        work: &Cell<u64>,
    ) -> Result<String, Error> {
        let expand = |word: &Word| word.expand_counting(lookup, work);
        let mut out = String::new();
        for part in &self.0 {
            match part {
                Part::Text(text) => out += text,
                Part::Variable(name) => out += lookup(name).unwrap_or_default(),
                Part::Choice { name, colon, operator, word } => {
                    match (operator, lookup(name).filter(|value| !(*colon && value.is_empty()))) {
                        ('-', None) | ('+', Some(_)) => out += &expand(word)?,
                        ('?', None) => {
                            let why = printable(expand(word)?);
                            return Err(invalid(format!(
                                "{name} needs a value; give --build-arg {name}=VALUE. {why}"
                            )));
                        }
                        (_, value) => out += value.unwrap_or_default(),
                    }
                }
                Part::Edit { name, edit, pattern, replacement } => {
                    let value = lookup(name).unwrap_or_default();
                    let pattern = expand(pattern)?;
                    let replacement = expand(replacement)?;
                    let cost = (value.len() + PATTERN_SETUP_BYTES) * (pattern.len() + 1) + replacement.len();
                    work.set(work.get() + cost as u64);
                    limits::MATCHING.check(work.get())?;
                    out += &edit.apply(value, &pattern, &replacement)?;
                }
            }
            limits::SETTINGS.check(out.len() as u64)?;
        }
        Ok(out)
    }

    fn push(&mut self, character: char) {
        match self.0.last_mut() {
            Some(Part::Text(text)) => text.push(character),
            _ => self.0.push(Part::Text(character.into())),
        }
    }
}

struct Lexer<'a> {
    characters: Peekable<Chars<'a>>,
    escape: char,
    /// This is false for a heredoc's body.
    quotes: bool,
    /// Inside a pattern, `\*` must stay apart from `*`.
    keeps_escapes: bool,
}

impl<'a> Lexer<'a> {
    fn new(text: &'a str, escape: char, quotes: bool) -> Self {
        Self { characters: text.chars().peekable(), escape, quotes, keeps_escapes: false }
    }

    /// Reads up to the closing `end`, or to the end of the text.
    fn word(&mut self, end: Option<char>, depth: usize) -> Result<Word, Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("variables are nested too deeply"));
        }
        let mut word = Word::default();
        let quoted = end == Some('"') || !self.quotes;
        while let Some(character) = self.characters.next() {
            match character {
                _ if Some(character) == end => return Ok(word),
                _ if end == Some('\'') => word.push(character),
                _ if character == self.escape => {
                    let special =
                        |&next: &char| !quoted || ['$', character].contains(&next) || Some(next) == end;
                    let escaped = self.characters.next_if(special);
                    if self.keeps_escapes || (quoted && escaped.is_none()) {
                        word.push(character);
                    }
                    escaped.into_iter().for_each(|escaped| word.push(escaped));
                }
                '"' | '\'' if !quoted => word.0.extend(self.word(Some(character), depth + 1)?.0),
                '$' => word.0.push(self.variable(depth)?),
                _ => word.push(character),
            }
        }
        end.map_or(Ok(word), |end| Err(invalid(format!("a closing {end} is missing"))))
    }

    /// Reads a word that is inside `${}`.
    fn operand(&mut self, end: char, keeps_escapes: bool, depth: usize) -> Result<Word, Error> {
        let outer = std::mem::replace(&mut self.keeps_escapes, keeps_escapes);
        let word = self.word(Some(end), depth + 1);
        self.keeps_escapes = outer;
        word
    }

    fn name(&mut self) -> String {
        let is_part: fn(&char) -> bool = match self.characters.peek().copied().filter(|_| self.quotes) {
            Some(first) if SPECIAL_NAMES.contains(first) => {
                return self.characters.next().into_iter().collect();
            }
            Some(first) if first.is_ascii_digit() => char::is_ascii_digit,
            _ => |character| character.is_alphanumeric() || *character == '_',
        };
        std::iter::from_fn(|| self.characters.next_if(is_part)).collect()
    }

    fn variable(&mut self, depth: usize) -> Result<Part, Error> {
        let braced = self.characters.next_if_eq(&'{').is_some();
        let name = self.name();
        if !braced {
            return Ok(if name.is_empty() { Part::Text("$".into()) } else { Part::Variable(name) });
        }
        let colon = self.characters.next_if_eq(&':').is_some();
        match self.characters.next().filter(|_| !name.is_empty()) {
            Some('}') if !colon => Ok(Part::Variable(name)),
            Some(operator @ ('-' | '+' | '?')) => {
                Ok(Part::Choice { name, colon, operator, word: self.operand('}', false, depth)? })
            }
            Some(operator @ ('#' | '%' | '/')) if !colon => {
                let doubled = self.characters.next_if_eq(&operator).is_some();
                let pattern = self.operand(if operator == '/' { '/' } else { '}' }, true, depth)?;
                let (edit, replacement) = match operator {
                    '#' => (Edit::TrimStart { longest: doubled }, Word::default()),
                    '%' => (Edit::TrimEnd { longest: doubled }, Word::default()),
                    _ => (Edit::Replace { all: doubled }, self.operand('}', true, depth)?),
                };
                Ok(Part::Edit { name, edit, pattern, replacement })
            }
            _ => Err(invalid(format!(
                "${{{name}…}} is not supported; only the forms with -, +, ?, #, % and / are"
            ))),
        }
    }
}
