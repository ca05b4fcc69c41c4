//! Makes steps of a Dockerfile's instructions. What is unsupported is refused here, before any step runs.

use std::path::Path;

use super::lines::{Heredoc, Instruction, Lines, words};
use super::model::{Action, Command, Copy, Recipe, Stage, Step};
use super::text::read_text;
use super::word::Word;
use crate::Error;
use crate::error::{invalid, printable};

const MAX_STAGES: usize = 200;
/// Runs its argument as a program, so that the kernel reads the `#!` line. /dev/shm is in no layer.
const RUN_SCRIPT: &str = r#"s=/dev/shm/heredoc; printf %s "$1" >$s && chmod +x $s && exec $s"#;

impl Recipe {
    /// Reads a Dockerfile, and the ignore file that is named after it.
    pub fn read(dockerfile: &Path) -> Result<Self, Error> {
        let text = read_text(dockerfile)?.ok_or_else(|| {
            Error::Recipe(format!("there is no {}; name the Dockerfile with -f", dockerfile.display()))
        })?;
        let name = printable(dockerfile.file_name().unwrap_or_default().as_encoded_bytes());
        let ignore = read_text(&dockerfile.with_added_extension("dockerignore"))?;
        Ok(Self { ignore, ..recipe(&name, &text)? })
    }
}

pub(crate) fn recipe(name: &str, text: &str) -> Result<Recipe, Error> {
    let mut recipe = Recipe { name: name.into(), ..Recipe::default() };
    let mut lines = Lines::new(text);
    let mut read = || {
        lines.directives()?;
        while let Some(instruction) = lines.instruction()? {
            Parser { escape: lines.escape, line: lines.number }.add(instruction, &mut recipe)?;
        }
        if recipe.stages.is_empty() { Err(invalid("there is no FROM")) } else { Ok(()) }
    };
    read().map_err(|error| recipe.error_at(lines.number)(error))?;
    Ok(recipe)
}

struct Parser {
    escape: char,
    line: usize,
}

impl Parser {
    fn add(
        &self,
        Instruction { keyword, rest, heredocs }: Instruction,
        recipe: &mut Recipe,
    ) -> Result<(), Error> {
        let action = match &*keyword {
            "FROM" => return self.from(&rest, recipe),
            "RUN" => Action::Run(run(&rest, &heredocs)?),
            "COPY" | "ADD" => Action::Copy(self.copy(&keyword, &rest, heredocs)?),
            "ENV" => Action::Env(self.env(&rest)?),
            "ARG" => Action::Arg(
                self.words(&rest).into_iter().map(|word| self.arg(word)).collect::<Result<_, _>>()?,
            ),
            "USER" => Action::User(self.word(&rest)?),
            "WORKDIR" => Action::Workdir(self.word(&rest)?),
            "SHELL" => Action::Shell(
                json(&rest)
                    .filter(|argv| !argv.is_empty())
                    .ok_or_else(|| invalid(r#"SHELL takes a JSON array, such as ["/bin/bash", "-c"]"#))?,
            ),
            "CMD" => Action::Cmd(command(&rest)),
            "ENTRYPOINT" => Action::Entrypoint(command(&rest)),
            "LABEL" | "MAINTAINER" | "EXPOSE" | "VOLUME" | "STOPSIGNAL" | "HEALTHCHECK" => Action::Nothing,
            "ONBUILD" => return Err(invalid("ONBUILD is not supported; put the step where it should run")),
            _ => return Err(invalid(format!("{} is not an instruction", printable(&keyword)))),
        };
        if rest.is_empty() {
            return Err(invalid(format!("{keyword} needs an argument")));
        }
        let text = format!("{keyword} {}", rest.split_whitespace().collect::<Vec<_>>().join(" "));
        let steps = match (recipe.stages.last_mut(), &action) {
            (Some(stage), _) => &mut stage.steps,
            (None, Action::Arg(_)) => &mut recipe.args,
            (None, _) => return Err(invalid(format!("{keyword} must come after a FROM"))),
        };
        steps.push(Step { line: self.line, text, action });
        Ok(())
    }

    fn word(&self, text: &str) -> Result<Word, Error> {
        Word::parse(text, self.escape)
    }

    fn words<'a>(&self, text: &'a str) -> Vec<&'a str> {
        words(text, self.escape)
    }

    fn from(&self, rest: &str, recipe: &mut Recipe) -> Result<(), Error> {
        let mut stage = Stage { line: self.line, ..Stage::default() };
        let (flags, rest) = flags(rest);
        for flag in flags {
            match flag {
                ("platform", value) => stage.platform = Some(self.word(value)?),
                (name, _) => return Err(unsupported("FROM", name)),
            }
        }
        (stage.from, stage.name) = match self.words(rest)[..] {
            [image] => (self.word(image)?, None),
            [image, r#as, name] if r#as.eq_ignore_ascii_case("as") => {
                (self.word(image)?, Some(name.to_lowercase()))
            }
            _ => return Err(invalid("FROM takes IMAGE, or IMAGE AS NAME")),
        };
        if stage.name.is_some() && recipe.stages.iter().any(|earlier| earlier.name == stage.name) {
            return Err(invalid("an earlier stage has this name; choose another"));
        }
        if recipe.stages.len() == MAX_STAGES {
            return Err(invalid(format!("there are over {MAX_STAGES} stages")));
        }
        recipe.stages.push(stage);
        Ok(())
    }

    fn copy(&self, keyword: &str, rest: &str, heredocs: Vec<Heredoc>) -> Result<Copy, Error> {
        let mut copy = Copy { unpack: keyword == "ADD", ..Copy::default() };
        let (flags, rest) = flags(rest);
        let paths = json(rest).unwrap_or_else(|| self.words(rest).into_iter().map(String::from).collect());
        if copy.unpack && paths.iter().any(|path| path.contains("://") || path.starts_with("git@")) {
            return Err(invalid("ADD of a URL is not supported; fetch it in a RUN, and --allow its host"));
        }
        for flag in flags {
            match flag {
                ("from", value) if !copy.unpack => copy.from = Some(self.word(value)?),
                ("chown", value) => copy.owner = Some(self.word(value)?),
                ("chmod", value) => copy.mode = Some(self.word(value)?),
                // It only changes how Docker caches the step.
                ("link", _) => {}
                (name, _) => return Err(unsupported(keyword, name)),
            }
        }
        let is_path = |path: &&String| heredocs.iter().all(|heredoc| heredoc.marker != **path);
        let Some((destination, sources @ [_, ..])) = paths.split_last().filter(|(last, _)| is_path(last))
        else {
            return Err(invalid(format!("{keyword} takes one or more sources, and then a destination")));
        };
        copy.destination = self.word(destination)?;
        copy.sources =
            sources.iter().filter(is_path).map(|path| self.word(path)).collect::<Result<_, _>>()?;
        for Heredoc { name, body, expands, .. } in heredocs {
            copy.inline.push((name, if expands { Word::parse_text(&body)? } else { Word::literal(body) }));
        }
        Ok(copy)
    }

    fn env(&self, rest: &str) -> Result<Vec<(Word, Word)>, Error> {
        let words = self.words(rest);
        let malformed = || invalid("ENV takes NAME=VALUE; quote a value that has spaces");
        let pairs = match words.first() {
            // In the old form, the value is the rest of the line.
            Some(first) if !first.contains('=') => {
                vec![rest.split_once(char::is_whitespace).map(|(name, value)| (name, value.trim_start()))]
            }
            _ => words.iter().map(|word| word.split_once('=')).collect(),
        };
        let pair = |pair: Option<(&str, &str)>| {
            let (name, value) = pair.filter(|(name, _)| !name.is_empty()).ok_or_else(malformed)?;
            Ok((self.word(name)?, self.word(value)?))
        };
        pairs.into_iter().map(pair).collect()
    }

    fn arg(&self, word: &str) -> Result<(String, Option<Word>), Error> {
        match word.split_once('=') {
            Some(("", _)) => Err(invalid("ARG takes NAME, or NAME=DEFAULT with no space around the =")),
            Some((name, default)) => Ok((name.into(), Some(self.word(default)?))),
            None => Ok((word.into(), None)),
        }
    }
}

fn run(rest: &str, heredocs: &[Heredoc]) -> Result<Command, Error> {
    let (flags, rest) = flags(rest);
    match flags.into_iter().find(|flag| *flag != ("network", "default")) {
        Some(("mount", _)) => {
            return Err(invalid(
                "RUN --mount is not supported; drop a cache, COPY files, or build with --secret",
            ));
        }
        Some((name, _)) => return Err(unsupported("RUN", name)),
        None => {}
    }
    Ok(match heredocs {
        [] if rest.is_empty() || json(rest).is_some_and(|argv| argv.is_empty()) => {
            return Err(invalid("RUN needs a command"));
        }
        [] => command(rest),
        [only] if only.marker == rest && only.body.starts_with("#!") => {
            Command::Exec(["/bin/sh", "-c", RUN_SCRIPT, "sh", &only.body].map(String::from).into())
        }
        [only] if only.marker == rest => Command::Shell(only.body.clone()),
        _ => Command::Shell(
            heredocs
                .iter()
                .fold(rest.into(), |script, Heredoc { body, name, .. }| format!("{script}\n{body}{name}")),
        ),
    })
}

fn command(text: &str) -> Command {
    json(text).map_or_else(|| Command::Shell(text.into()), Command::Exec)
}

fn json(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

/// Splits the leading `--NAME[=VALUE]` words from the rest.
fn flags(mut text: &str) -> (Vec<(&str, &str)>, &str) {
    let mut flags = Vec::new();
    while let Some(flagged) = text.strip_prefix("--") {
        let (flag, rest) = flagged.split_once(char::is_whitespace).unwrap_or((flagged, ""));
        flags.push(flag.split_once('=').unwrap_or((flag, "")));
        text = rest.trim_start();
    }
    (flags, text)
}

fn unsupported(keyword: &str, flag: &str) -> Error {
    invalid(format!("{keyword} --{} is not supported", printable(flag)))
}
