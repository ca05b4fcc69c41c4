//! What an agent is: a built-in table, a table of the config, or one over the other.

use std::collections::BTreeMap;
use std::ffi::OsString;

use airlock_common::config::agents::Agent;
use airlock_common::config::{Config, Place};
use airlock_common::error::{Result, error};
use airlock_common::home::Home;

/// The names of templates and sandboxes add to an agent's name, and have limits of their own.
const MAX_NAME: usize = 40;

pub struct Definition {
    pub name: String,
    pub fields: Agent,
}

fn built_in() -> BTreeMap<String, Agent> {
    toml::from_str(include_str!("built_in.toml")).expect("a unit test parses the built-in agents")
}

impl Definition {
    pub fn load(home: &Home, name: &str) -> Result<Self> {
        let mut agents = built_in();
        for (name, own) in Config::load(home)?.agents {
            let base = agents.remove(&name).unwrap_or_default();
            agents.insert(name, own.or(base));
        }
        let Some(fields) = agents.remove(name) else {
            let names = Vec::from_iter(agents.into_keys()).join(", ");
            let config = Config::path(home);
            return Err(error!(
                NotFound,
                "no agent {name:?}; choose from {names}, or add it to [agents] in {}",
                config.display()
            ));
        };
        let path = ["agents", name];
        let place = Place(home, &path);
        if name.len() > MAX_NAME || airlock_common::ids::check_name(name).is_err() {
            return Err(error!(
                Invalid,
                "{place}: name it with up to {MAX_NAME} letters, digits, '_', '.' and '-'"
            ));
        }
        if fields.command.as_ref().is_none_or(Vec::is_empty) {
            return Err(error!(Invalid, "{place} has no command; add one, such as command = [{name:?}]"));
        }
        Ok(Self { name: name.into(), fields })
    }

    /// Returns the command for a terminal.
    pub fn interactive(&self, args: &[OsString]) -> Vec<OsString> {
        self.fields.command.iter().flatten().map(OsString::from).chain(args.iter().cloned()).collect()
    }

    /// Returns the command that needs no terminal. The user may have typed its first word, such as `exec`, too.
    pub fn batch(&self, args: &[OsString]) -> Vec<OsString> {
        let words = Vec::from_iter(self.fields.batch.iter().flatten().map(OsString::from));
        let args = words.get(..1).and_then(|first| args.strip_prefix(first)).unwrap_or(args);
        self.interactive(&[&words, args].concat())
    }

    /// Returns the command that takes up the last conversation, for a shell.
    pub fn resume(&self) -> String {
        let words = self.fields.command.iter().chain(&self.fields.resume).flatten();
        Vec::from_iter(words.map(|word| quote(word))).join(" ")
    }
}

fn quote(word: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".:,/_-=@".contains(&byte);
    if !word.is_empty() && word.bytes().all(is_plain) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[test]
fn the_config_overrides_field_by_field() {
    let own: Agent = toml::from_str("resume = ['a b']\nenv = { A = '1', IS_SANDBOX = '0' }").unwrap();
    let claude = Definition { name: "claude".into(), fields: own.or(built_in().remove("claude").unwrap()) };
    assert_eq!(claude.resume(), "claude --dangerously-skip-permissions 'a b'");
    let variables = ["A", "IS_SANDBOX", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"];
    assert_eq!(variables.map(|name| claude.fields.env[name].as_str()), ["1", "0", "1"]);
}

#[test]
fn the_batch_word_is_not_doubled() {
    let codex = Definition { name: "codex".into(), fields: built_in().remove("codex").unwrap() };
    for args in [&["fix"][..], &["exec", "fix"]] {
        let args = Vec::from_iter(args.iter().map(OsString::from));
        assert_eq!(codex.batch(&args), ["codex", "exec", "--skip-git-repo-check", "fix"]);
    }
}
