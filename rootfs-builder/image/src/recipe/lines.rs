//! Cuts a Dockerfile into instructions: directives, comments, continued lines and heredocs.

use std::iter::{Peekable, Zip};
use std::ops::RangeFrom;

use crate::Error;
use crate::error::{invalid, printable};

pub(super) struct Instruction {
    /// The keyword is in upper case.
    pub keyword: String,
    pub rest: String,
    pub heredocs: Vec<Heredoc>,
}

pub(super) struct Heredoc {
    /// The word that announced it, such as `<<-"EOF"`.
    pub marker: String,
    pub name: String,
    pub body: String,
    pub expands: bool,
}

pub(super) struct Lines<'a> {
    lines: Peekable<Zip<RangeFrom<usize>, std::str::Lines<'a>>>,
    pub escape: char,
    /// The last directive or instruction started on this line.
    pub number: usize,
}

impl<'a> Lines<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { lines: (1..).zip(text.lines()).peekable(), escape: '\\', number: 1 }
    }

    /// Reads the comments at the very top that change how the rest is read.
    pub(super) fn directives(&mut self) -> Result<(), Error> {
        while let Some(&(number, line)) = self.lines.peek()
            && let Some((key, value)) =
                line.trim_start().strip_prefix('#').and_then(|line| line.split_once('='))
        {
            self.number = number;
            match (&*key.trim().to_lowercase(), value.trim()) {
                ("escape", "\\") | ("check", _) => {}
                ("escape", "`") => self.escape = '`',
                ("escape", _) => return Err(invalid("the escape character must be \\ or `")),
                ("syntax", value) if value.contains("docker/dockerfile") => {}
                ("syntax", _) => return Err(invalid("only the syntax docker/dockerfile is supported")),
                _ => break,
            }
            self.lines.next();
        }
        Ok(())
    }

    pub(super) fn instruction(&mut self) -> Result<Option<Instruction>, Error> {
        let mut joined = String::new();
        let mut started = false;
        let is_content =
            |(_, line): &(usize, &str)| !line.trim().is_empty() && !line.trim_start().starts_with('#');
        while let Some((number, line)) = self.lines.find(is_content) {
            if !std::mem::replace(&mut started, true) {
                self.number = number;
            }
            // An escaped escape character doesn't continue the line.
            let continued =
                line.trim_end().strip_suffix(self.escape).filter(|rest| !rest.ends_with(self.escape));
            joined += continued.unwrap_or(line);
            if continued.is_none() {
                break;
            }
        }
        let joined = joined.trim();
        if joined.is_empty() {
            return Ok(None);
        }
        let (keyword, rest) = joined.split_once(char::is_whitespace).unwrap_or((joined, ""));
        let keyword = keyword.to_uppercase();
        let rest = rest.trim_start().to_owned();
        let mut heredocs = Vec::new();
        let inner = rest.split_whitespace().next().filter(|_| keyword == "ONBUILD").map(str::to_uppercase);
        if matches!(inner.as_deref().unwrap_or(&keyword), "RUN" | "COPY" | "ADD") {
            for word in words(&rest, '\\') {
                heredocs.extend(self.heredoc(word)?);
            }
        }
        let is_text = |text: &String| !text.contains(['\0', char::REPLACEMENT_CHARACTER]);
        if ![&keyword, &rest].into_iter().chain(heredocs.iter().map(|heredoc| &heredoc.body)).all(is_text) {
            return Err(invalid("this is not UTF-8 text; save the file as UTF-8"));
        }
        Ok(Some(Instruction { keyword, rest, heredocs }))
    }

    /// Reads a heredoc's body, if `marker` announces one.
    fn heredoc(&mut self, marker: &str) -> Result<Option<Heredoc>, Error> {
        let Some(quoted) = marker.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<") else {
            return Ok(None);
        };
        let (quoted, strips_tabs) = quoted.strip_prefix('-').map_or((quoted, false), |rest| (rest, true));
        let name = quoted.trim_start().replace(['"', '\'', '\\'], "");
        if name.is_empty() || name.contains('<') {
            return Ok(None);
        }
        let mut body = String::new();
        for (_, line) in &mut self.lines {
            let line = if strips_tabs { line.trim_start_matches('\t') } else { line };
            if line == name {
                let expands = name == quoted.trim_start();
                return Ok(Some(Heredoc { marker: marker.into(), name, body, expands }));
            }
            body.extend([line, "\n"]);
        }
        Err(invalid(format!("the heredoc never ends; close it with a line that is only {}", printable(name))))
    }
}

/// Splits at the blanks that are outside quotes and `${}`. The words keep their quotes.
pub(super) fn words(text: &str, escape: char) -> Vec<&str> {
    let mut words = Vec::new();
    let mut start = None;
    let mut closer = None;
    let mut previous = ' ';
    let mut characters = text.char_indices();
    while let Some((at, character)) = characters.next() {
        // A heredoc's name may stand apart from its `<<`, as it can't in a sum such as `$((1 << 2))`.
        let awaits_name = |start: usize| {
            let name = text[at..].split_whitespace().next().unwrap_or_default();
            matches!(text[start..at].trim_end(), "<<" | "<<-")
                && name.starts_with(|c: char| c.is_alphabetic() || "'\"".contains(c))
                && !name.ends_with(')')
        };
        if character.is_whitespace() && closer.is_none() {
            words.extend(start.take_if(|start| !awaits_name(*start)).map(|start| &text[start..at]));
            continue;
        }
        start.get_or_insert(at);
        match (character, closer) {
            _ if character == escape && closer != Some('\'') => drop(characters.next()),
            ('"' | '\'', None) => closer = Some(character),
            ('{', None) if previous == '$' => closer = Some('}'),
            _ => drop(closer.take_if(|closer| *closer == character)),
        }
        previous = character;
    }
    words.extend(start.map(|start| &text[start..]));
    words
}
