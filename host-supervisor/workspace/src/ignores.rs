//! Decides which untracked files belong to a workspace. The host's walk and a guest's report share this.

use std::collections::BTreeMap;

use airlock_common::error::{Result, error};
use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::{Deserialize, Serialize};

use crate::paths::{self, as_path};

pub const IGNORE_FILE: &[u8] = b".gitignore";

/// Patterns in `.gitignore`'s syntax, such as those of `--exclude`.
#[derive(Clone)]
pub struct Globs(Gitignore);

impl Globs {
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let invalid = |cause| error!(Invalid, "{cause}; write a pattern as in .gitignore");
        let mut builder = GitignoreBuilder::new(".");
        for pattern in patterns {
            // A shell's completion writes ./NAME.
            let pattern = pattern.as_ref();
            let pattern = pattern.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(pattern);
            builder.add_line(None, pattern).map_err(invalid)?;
        }
        builder.build().map(Self).map_err(invalid)
    }

    /// As git does, this skips a line that makes no sense.
    fn of_file(text: &[u8]) -> Self {
        let mut builder = GitignoreBuilder::new(".");
        for line in String::from_utf8_lossy(text).trim_start_matches('\u{feff}').lines() {
            // Git has no {a,b}, so the names that Cookiecutter uses match themselves.
            let literal =
                line.replace("\\{", "{").replace("\\}", "}").replace('{', "\\{").replace('}', "\\}");
            let _ = builder.add_line(None, &literal);
        }
        Self(builder.build().unwrap_or_else(|_| Gitignore::empty()))
    }

    /// Says whether the path matches, or a folder above it does.
    pub fn covers(&self, path: &[u8], is_dir: bool) -> bool {
        let matches = |path, is_dir| self.verdict(path, is_dir) == Some(true);
        !self.0.is_empty()
            && (matches(path, is_dir) || paths::parents(path).skip(1).any(|dir| matches(dir, true)))
    }

    /// Returns false for a pattern with `!`, and `None` if no pattern matches.
    fn verdict(&self, path: &[u8], is_dir: bool) -> Option<bool> {
        match self.0.matched(as_path(path), is_dir) {
            Match::None => None,
            found => Some(found.is_ignore()),
        }
    }
}

/// What a workspace leaves out, apart from what its own `.gitignore` files say.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Filters {
    pub exclude: Vec<String>,
    pub include: Vec<String>,
    /// Git's rules from outside the workspace. A later file wins.
    pub outer: Vec<OuterRules>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OuterRules {
    /// The workspace's path from the folder that these rules are for.
    pub prefix: String,
    pub text: String,
}

pub struct Ignores {
    pub exclude: Globs,
    pub include: Globs,
    /// What each `--include` with a folder in it has before its first wildcard.
    include_prefixes: Vec<String>,
    outer: Vec<(Vec<u8>, Globs)>,
    by_folder: BTreeMap<Vec<u8>, Globs>,
}

impl Ignores {
    pub fn new(filters: &Filters) -> Result<Self> {
        let deep = filters.include.iter().map(|pattern| pattern.trim_start_matches("./").trim_matches('/'));
        let prefixes =
            deep.filter(|pattern| pattern.contains('/')).filter_map(|p| p.split(['*', '?', '[', '{']).next());
        let outer = filters
            .outer
            .iter()
            .map(|rules| (rules.prefix.clone().into(), Globs::of_file(rules.text.as_bytes())));
        Ok(Self {
            exclude: Globs::new(&filters.exclude)?,
            include: Globs::new(&filters.include)?,
            include_prefixes: prefixes.map(String::from).collect(),
            outer: outer.collect(),
            by_folder: BTreeMap::new(),
        })
    }

    /// Sets the contents of a folder's `.gitignore`.
    pub fn set_rules(&mut self, folder: &[u8], text: &[u8]) {
        self.by_folder.insert(folder.into(), Globs::of_file(text));
    }

    /// Says whether an untracked file belongs, or a folder may hold one that does.
    pub fn admits(&self, path: &[u8], is_dir: bool) -> bool {
        let leads_to_include = |prefix: &String| {
            let folder = [path, b"/"].concat();
            folder.starts_with(prefix.as_bytes()) || prefix.as_bytes().starts_with(&folder)
        };
        let is_ignored =
            || self.ignores(path, is_dir) || paths::parents(path).skip(1).any(|dir| self.ignores(dir, true));
        !self.exclude.covers(path, is_dir)
            && (self.include.covers(path, is_dir)
                || is_dir && self.include_prefixes.iter().any(leads_to_include)
                || !is_ignored())
    }

    fn ignores(&self, path: &[u8], is_dir: bool) -> bool {
        let inner = paths::parents(path).rev().filter_map(|folder| {
            let rest = &path[folder.len()..];
            self.by_folder.get(folder)?.verdict(rest.strip_prefix(b"/").unwrap_or(rest), is_dir)
        });
        let outer = self
            .outer
            .iter()
            .rev()
            .filter_map(|(prefix, rules)| rules.verdict(&paths::join(prefix, path), is_dir));
        inner.chain(outer).next().unwrap_or(false)
    }
}

#[test]
fn the_nearest_rule_wins_and_flags_win_over_all() {
    let outer = vec![OuterRules { prefix: "app".into(), text: "/app/top\n*.swp".into() }];
    let filters = Filters { exclude: vec!["./data".into()], include: vec!["build/keep/*.txt".into()], outer };
    let mut ignores = Ignores::new(&filters).unwrap();
    ignores.set_rules(b"", "\u{feff}*.log\r\nbuild/\r\n!mine.swp\r\n{{x}}\r\n".as_bytes());
    ignores.set_rules(b"sub", b"!a.log\n/here");
    for path in
        ["a.log", "build/x", "build/keep/x", "sub/here", "sub/b.log", "top", "a.swp", "data/x", "{{x}}"]
    {
        assert!(!ignores.admits(path.as_bytes(), false), "{path}");
    }
    for path in
        ["sub/a.log", "here", "sub/x/here", "sub/top", "mine.swp", "build/keep/a.txt", "sub/data", "build"]
    {
        assert!(ignores.admits(path.as_bytes(), false), "{path}");
    }
    assert!(ignores.admits(b"build", true) && !ignores.admits(b"build/other", true));
}
