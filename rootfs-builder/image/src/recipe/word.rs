//! A Dockerfile's words: quotes, escapes and variables.

use std::iter::Peekable;
use std::str::Chars;

use crate::error::{invalid, printable};
use crate::{Error, limits};

const MAX_DEPTH: usize = 16;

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
}

impl Word {
    /// Text that is taken as it is.
    pub fn literal(text: impl Into<String>) -> Self {
        Self(vec![Part::Text(text.into())])
    }

    pub(super) fn parse(text: &str, escape: char) -> Result<Self, Error> {
        Lexer { characters: text.chars().peekable(), escape, quotes: true }.word(None, 0)
    }

    /// Parses the body of a heredoc, where quotes are ordinary characters.
    pub fn parse_text(text: &str) -> Result<Self, Error> {
        Lexer { characters: text.chars().peekable(), escape: '\\', quotes: false }.word(None, 0)
    }

    pub(crate) fn expand<'a>(&self, lookup: &dyn Fn(&str) -> Option<&'a str>) -> Result<String, Error> {
        let mut out = String::new();
        for part in &self.0 {
            match part {
                Part::Text(text) => out += text,
                Part::Variable(name) => out += lookup(name).unwrap_or_default(),
                Part::Choice { name, colon, operator, word } => {
                    match (operator, lookup(name).filter(|value| !(*colon && value.is_empty()))) {
                        ('-', None) | ('+', Some(_)) => out += &word.expand(lookup)?,
                        ('?', None) => {
                            let why = printable(word.expand(lookup)?);
                            return Err(invalid(format!(
                                "{name} needs a value; give --build-arg {name}=VALUE. {why}"
                            )));
                        }
                        (_, value) => out += value.unwrap_or_default(),
                    }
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
    quotes: bool,
}

impl Lexer<'_> {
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
                    word.push(self.characters.next_if(special).unwrap_or(character));
                }
                '"' | '\'' if !quoted => word.0.extend(self.word(Some(character), depth + 1)?.0),
                '$' => word.0.push(self.variable(depth)?),
                _ => word.push(character),
            }
        }
        end.map_or(Ok(word), |end| Err(invalid(format!("a closing {end} is missing"))))
    }

    fn variable(&mut self, depth: usize) -> Result<Part, Error> {
        let braced = self.characters.next_if_eq(&'{').is_some();
        let letters = std::iter::from_fn(|| self.characters.next_if(|c| c.is_alphanumeric() || *c == '_'));
        let name: String = letters.collect();
        if !braced {
            return Ok(if name.is_empty() { Part::Text("$".into()) } else { Part::Variable(name) });
        }
        let colon = self.characters.next_if_eq(&':').is_some();
        match self.characters.next().filter(|_| !name.is_empty()) {
            Some('}') if !colon => Ok(Part::Variable(name)),
            Some(operator @ ('-' | '+' | '?')) => {
                Ok(Part::Choice { name, colon, operator, word: self.word(Some('}'), depth + 1)? })
            }
            _ => Err(invalid(format!("${{{name}…}} is not supported; only the forms with -, + and ? are"))),
        }
    }
}
