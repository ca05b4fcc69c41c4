//! Docker's patterns: the sources of a `COPY`, and the lines of a `.dockerignore`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use globset::{Glob, GlobBuilder, GlobSet};

use crate::Error;
use crate::error::{invalid, printable};
use crate::tree::{Tree, clean, join};

const WILDCARDS: [char; 4] = ['*', '?', '[', '\\'];

fn glob(pattern: &str) -> Result<Glob, Error> {
    // Docker has no alternatives in braces, and its `**.go` reaches into folders.
    let name = |name: &str| match name.strip_prefix("**") {
        Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
        _ => name.into(),
    };
    let glob =
        pattern.split('/').map(name).collect::<Vec<_>>().join("/").replace('{', "[{]").replace('}', "[}]");
    let built = GlobBuilder::new(&glob).literal_separator(true).backslash_escape(true).build();
    built.map_err(|error| invalid(format!("\"{}\" is not a pattern: {}", printable(pattern), error.kind())))
}

fn set(globs: impl IntoIterator<Item = Glob>) -> Result<GlobSet, Error> {
    GlobSet::new(globs).map_err(|error| invalid(format!("the patterns can't be used: {}", error.kind())))
}

pub(crate) fn is_pattern(text: &str) -> bool {
    text.contains(WILDCARDS)
}

/// The paths in `tree` that `pattern` matches, in order. A name without wildcards need not exist.
pub(crate) fn matches(tree: &Tree, pattern: &str) -> Result<Vec<Vec<u8>>, Error> {
    let mut paths = vec![Vec::new()];
    for name in clean(pattern).split('/') {
        if !is_pattern(name) {
            paths.iter_mut().for_each(|path| *path = join(path, name.as_bytes()));
            continue;
        }
        let wanted = set([glob(name)?])?;
        let mut found = Vec::new();
        for path in paths {
            let names =
                tree.follow(&path)?.into_iter().flat_map(|dir| tree.children(dir)).map(|(name, _)| name);
            found.extend(
                names.filter(|name| wanted.is_match(OsStr::from_bytes(name))).map(|name| join(&path, name)),
            );
            crate::limits::NAMES.check(found.len() as u64)?;
        }
        paths = found;
    }
    Ok(paths)
}

pub(crate) struct Ignore {
    /// Each line has two globs: one for what it names, and one for all under that.
    globs: GlobSet,
    /// Each line that is an exception has its text here, up to the first wildcard.
    exceptions: Vec<Option<String>>,
}

impl Ignore {
    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        let lines = text.lines().map(|line| if line.starts_with('#') { "" } else { line });
        Self::new(lines, |line, cause| invalid(format!(".dockerignore, line {line}: {cause}")))
    }

    /// Takes patterns that an instruction gave.
    pub(crate) fn of(patterns: &[String]) -> Result<Self, Error> {
        Self::new(patterns.iter().map(String::as_str), |_, cause| cause)
    }

    fn new<'a>(
        lines: impl Iterator<Item = &'a str>,
        error_at: fn(usize, Error) -> Error,
    ) -> Result<Self, Error> {
        let mut globs = Vec::new();
        let mut exceptions = Vec::new();
        for (line, text) in (1..).zip(lines) {
            let exception = text.trim().strip_prefix('!');
            let pattern = clean(exception.unwrap_or(text).trim());
            if !pattern.is_empty() {
                globs.push(glob(&pattern).map_err(|cause| error_at(line, cause))?);
                globs.push(glob(&format!("{pattern}/**"))?);
                exceptions.push(exception.and(pattern.split(WILDCARDS).next().map(String::from)));
            }
        }
        Ok(Self { globs: set(globs)?, exceptions })
    }

    /// The last line that matches decides.
    pub(crate) fn matches(&self, path: &[u8]) -> bool {
        let last = self.globs.matches(OsStr::from_bytes(path)).into_iter().max();
        last.is_some_and(|index| self.exceptions[index / 2].is_none())
    }

    /// Says whether an exception could match something in this excluded folder.
    pub(super) fn may_include_under(&self, folder: &[u8]) -> bool {
        let folder = join(folder, b"");
        let overlaps =
            |start: &String| folder.starts_with(start.as_bytes()) || start.as_bytes().starts_with(&folder);
        self.exceptions.iter().flatten().any(overlaps)
    }
}

#[test]
fn ignore_rules_follow_dockers() {
    let ignore =
        Ignore::parse("# c\n*.md\n !README.md \n/build/\n!build/keep\n**/*.pyc\n**.o\n{a,b}\nt[^x]?")
            .unwrap();
    for path in ["a.md", "build", "build/x/y", "a.pyc", "a/b/c.pyc", "a/b.o", "{a,b}", "tab/c"] {
        assert!(ignore.matches(path.as_bytes()), "{path}");
    }
    for path in ["README.md", "docs/a.md", "build/keep", "build/keep/a", "src/build", "a", "# c", "txt"] {
        assert!(!ignore.matches(path.as_bytes()), "{path}");
    }
    assert!(ignore.may_include_under(b"build") && !ignore.may_include_under(b"build/x"));
}
