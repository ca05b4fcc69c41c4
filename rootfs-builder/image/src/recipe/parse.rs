//! Makes steps of a Dockerfile's instructions. What is unsupported is refused here, before any step runs.

use serde_json::Value;

use super::dockerfile::{Dockerfile, Extras};
use super::flags;
use super::lines::{Heredoc, Instruction, Lines, words};
use super::model::{Action, Command, Copy, Recipe, Stage, Step};
use super::mount::MountFlag;
use super::word::Word;
use crate::Error;
use crate::error::{invalid, printable};

const MAX_STAGES: usize = 200;
/// Runs its argument as a program, so that the kernel reads the `#!` line. /dev/shm is in no layer.
const RUN_SCRIPT: &str = r#"s=/dev/shm/heredoc; printf %s "$1" >$s && chmod +x $s && exec $s"#;

pub(crate) fn dockerfile(name: &str, text: &str) -> Result<Dockerfile, Error> {
    let recipe = Recipe { name: name.into(), ..Recipe::default() };
    let mut file = Dockerfile { recipe, ..Dockerfile::default() };
    let mut lines = Lines::new(text);
    let mut read = || {
        lines.directives()?;
        while let Some(instruction) = lines.instruction()? {
            Parser { escape: lines.escape, line: lines.number }.add(instruction, &mut file)?;
        }
        if file.recipe.stages.is_empty() { Err(invalid("there is no FROM")) } else { Ok(()) }
    };
    read().map_err(|error| file.recipe.error_at(lines.number)(error))?;
    Ok(file)
}

/// Reads what followed a base's `ONBUILD`, as a step of the `FROM` on `line`.
pub(crate) fn trigger(text: &str, line: usize) -> Result<(Step, Extras), Error> {
    let mut lines = Lines::new(text);
    lines.directives()?;
    let (Some(instruction), None) = (lines.instruction()?, lines.instruction()?) else {
        return Err(invalid("ONBUILD takes one instruction"));
    };
    check_trigger(&instruction.keyword)?;
    let (step, extras) = Parser { escape: lines.escape, line }.step(instruction)?;
    Ok((Step { text: format!("ONBUILD {}", step.text), ..step }, extras))
}

fn check_trigger(keyword: &str) -> Result<(), Error> {
    match &*keyword.to_uppercase() {
        keyword @ ("ONBUILD" | "FROM" | "MAINTAINER") => {
            Err(invalid(format!("{keyword} can't follow ONBUILD")))
        }
        _ => Ok(()),
    }
}

struct Parser {
    escape: char,
    line: usize,
}

impl Parser {
    fn add(&self, instruction: Instruction, file: &mut Dockerfile) -> Result<(), Error> {
        let recipe = &mut file.recipe;
        let keyword = instruction.keyword.clone();
        if keyword == "FROM" {
            return self.from(&instruction.rest, recipe);
        }
        let (step, extras) = self.step(instruction)?;
        match (recipe.stages.last_mut(), &step.action) {
            (Some(stage), _) => stage.steps.push(step),
            (None, Action::Arg(_)) => recipe.args.push(step),
            (None, _) => return Err(invalid(format!("{keyword} must come after a FROM"))),
        }
        if extras != Extras::default() {
            file.extras.insert(self.line, extras);
        }
        Ok(())
    }

    fn step(&self, Instruction { keyword, rest, heredocs }: Instruction) -> Result<(Step, Extras), Error> {
        let mut extras = Extras::default();
        let action = match &*keyword {
            "RUN" => Action::Run(self.run(&rest, &heredocs, &mut extras)?),
            "COPY" | "ADD" => Action::Copy(self.copy(&keyword, &rest, heredocs, &mut extras)?),
            "ENV" => Action::Env(self.env(&rest)?),
            "ARG" => Action::Arg(
                self.words(&rest).into_iter().map(|word| self.arg(word)).collect::<Result<_, _>>()?,
            ),
            "USER" => Action::User(self.word(&rest)?),
            "WORKDIR" => Action::Workdir(self.word(&rest)?),
            "SHELL" => Action::Shell(
                json(&rest)?
                    .filter(|argv| !argv.is_empty())
                    .ok_or_else(|| invalid(r#"SHELL takes a JSON array, such as ["/bin/bash", "-c"]"#))?,
            ),
            "CMD" => Action::Cmd(command(&rest)?),
            "ENTRYPOINT" => Action::Entrypoint(command(&rest)?),
            "LABEL" | "MAINTAINER" | "EXPOSE" | "VOLUME" | "STOPSIGNAL" | "HEALTHCHECK" => Action::Nothing,
            "ONBUILD" => {
                check_trigger(rest.split_whitespace().next().unwrap_or_default())?;
                // Another file will read it, whose escape character may differ.
                let directive = if self.escape == '`' { "# escape=`\n" } else { "" };
                extras.trigger = Some(with_heredocs(format!("{directive}{rest}"), &heredocs));
                Action::Nothing
            }
            _ => return Err(invalid(format!("{} is not an instruction", printable(&keyword)))),
        };
        if rest.is_empty() {
            return Err(invalid(format!("{keyword} needs an argument")));
        }
        let text = format!("{keyword} {}", rest.split_whitespace().collect::<Vec<_>>().join(" "));
        Ok((Step { line: self.line, text, action }, extras))
    }

    fn word(&self, text: &str) -> Result<Word, Error> {
        Word::parse(text, self.escape)
    }

    fn words<'a>(&self, text: &'a str) -> Vec<&'a str> {
        words(text, self.escape)
    }

    fn from(&self, rest: &str, recipe: &mut Recipe) -> Result<(), Error> {
        let mut stage = Stage { line: self.line, ..Stage::default() };
        let (flags, rest) = flags::split(rest, self.escape);
        for flag in flags {
            match &*flag.name {
                "platform" => stage.platform = Some(self.word(flag.value()?)?),
                _ => return Err(flag.unsupported("FROM")),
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

    fn run(&self, rest: &str, heredocs: &[Heredoc], extras: &mut Extras) -> Result<Command, Error> {
        let (flags, rest) = flags::split(rest, self.escape);
        for flag in flags {
            match &*flag.name {
                "mount" => extras.mounts.push(MountFlag::parse(flag.value()?, self.escape)?),
                "network" => match flag.value()? {
                    // The VM is the step's host, and has no network but the gateway.
                    "default" | "host" => extras.offline = false,
                    "none" => extras.offline = true,
                    _ => return Err(invalid("--network takes default, none or host")),
                },
                // Root in the VM has every capability already.
                "security" if ["sandbox", "insecure"].contains(&flag.value()?) => {}
                _ => return Err(flag.unsupported("RUN")),
            }
        }
        Ok(match heredocs {
            [] if rest.is_empty() || json(rest)?.is_some_and(|argv| argv.is_empty()) => {
                return Err(invalid("RUN needs a command"));
            }
            [] => command(rest)?,
            [only] if only.marker == rest && only.body.starts_with("#!") => {
                Command::Exec(["/bin/sh", "-c", RUN_SCRIPT, "sh", &only.body].map(String::from).into())
            }
            [only] if only.marker == rest => Command::Shell(only.body.clone()),
            _ => Command::Shell(with_heredocs(rest.into(), heredocs)),
        })
    }

    fn copy(
        &self,
        keyword: &str,
        rest: &str,
        heredocs: Vec<Heredoc>,
        extras: &mut Extras,
    ) -> Result<Copy, Error> {
        let mut copy = Copy { unpack: keyword == "ADD", ..Copy::default() };
        let (flags, rest) = flags::split(rest, self.escape);
        let paths = json(rest)?.unwrap_or_else(|| self.words(rest).into_iter().map(String::from).collect());
        for flag in flags {
            match (keyword, &*flag.name) {
                (_, "chown") => copy.owner = Some(self.word(flag.value()?)?),
                (_, "chmod") => copy.mode = Some(self.word(flag.value()?)?),
                (_, "exclude") => extras.excludes.push(flag.value()?.into()),
                ("COPY", "from") => copy.from = Some(self.word(flag.value()?)?),
                ("COPY", "parents") => extras.parents = flag.is_on()?,
                ("ADD", "checksum") => extras.checksum = Some(self.word(flag.value()?)?),
                ("ADD", "unpack") => extras.unpack = Some(flag.is_on()?),
                // The first only changes how Docker caches the step. The second is for a git repository, which
                // is refused with its URL.
                (_, "link") | ("ADD", "keep-git-dir") => {}
                _ => return Err(flag.unsupported(keyword)),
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

fn with_heredocs(line: String, heredocs: &[Heredoc]) -> String {
    heredocs.iter().fold(line, |text, Heredoc { body, name, .. }| format!("{text}\n{body}{name}"))
}

fn command(text: &str) -> Result<Command, Error> {
    Ok(json(text)?.map_or_else(|| Command::Shell(text.into()), Command::Exec))
}

/// Returns `None` for text that is not a JSON array.
fn json(text: &str) -> Result<Option<Vec<String>>, Error> {
    let strings = |items: Vec<Value>| {
        let strings: Option<_> = items.iter().map(|item| item.as_str().map(String::from)).collect();
        strings.ok_or_else(|| invalid("a JSON array may hold only strings; put each item in double quotes"))
    };
    serde_json::from_str(text).ok().map(strings).transpose()
}
