//! Runs the host's git.

use std::ffi::OsStr;
use std::io::{self, BufRead, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use airlock_common::error::{Context, Error, Result, error};
use airlock_common::text;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

/// A guest chooses the files, and some take git very long to compare.
const MAX_CPU_SECONDS: u64 = 20 * 60;

/// A hook or an alias that calls us has these set, and they would lead git to another repository.
const REPOSITORY_VARIABLES: [&str; 9] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
];

pub struct Git {
    command: Command,
    subcommand: String,
}

impl Git {
    /// Works in the user's own repository, with the user's config.
    pub fn project(dir: &Path, words: &str) -> Self {
        let mut command = Command::new("git");
        for name in REPOSITORY_VARIABLES {
            command.env_remove(name);
        }
        command.current_dir(dir).env("LC_ALL", "C").env("GIT_NO_LAZY_FETCH", "1");
        command.args(["-c", "core.fsmonitor=false", "-c", "core.splitIndex=false"]);
        Self::with_words(command, words)
    }

    /// Works in a repository of ours. No config is read but its own, so no filter or driver can run.
    pub fn private(git_dir: &Path, words: &str) -> Self {
        let mut command = Command::new("git");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.current_dir(git_dir).env("GIT_DIR", git_dir).env("GIT_CONFIG_NOSYSTEM", "1");
        Self::with_words(command, words)
    }

    fn with_words(mut command: Command, words: &str) -> Self {
        command.args(words.split(' '));
        let subcommand = words.split(' ').find(|word| !word.starts_with('-') && !word.contains('='));
        Self { command, subcommand: subcommand.unwrap_or_default().into() }
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn work_tree(mut self, dir: &Path) -> Self {
        self.command.current_dir(dir);
        self.env("GIT_WORK_TREE", dir)
    }

    pub fn spawn(&mut self) -> Result<Child> {
        let spawned =
            self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        match spawned {
            Err(missing) if missing.kind() == io::ErrorKind::NotFound => {
                Err(error!(Refused, "a workspace needs git on this host; install it"))
            }
            spawned => spawned.context("starting git").inspect(|child| {
                let limit = Rlimit { current: Some(MAX_CPU_SECONDS), maximum: Some(MAX_CPU_SECONDS) };
                let _ = prlimit(Some(Pid::from_child(child)), Resource::Cpu, limit);
            }),
        }
    }

    /// Returns how it ended, whether or not that was a success.
    pub fn attempt(&mut self, input: &[u8]) -> Result<Output> {
        let mut child = self.spawn()?;
        let stdin = child.stdin.take().filter(|_| !input.is_empty());
        std::thread::scope(|scope| {
            if let Some(mut stdin) = stdin {
                // If git stops reading, its exit code says why.
                scope.spawn(move || stdin.write_all(input));
            }
            child.wait_with_output().context("waiting for git")
        })
    }

    pub fn failure(&self, output: &Output) -> Error {
        if output.status.code().is_none() {
            return error!(
                Exhausted,
                "git {} was killed; it may have run out of time or memory", self.subcommand
            );
        }
        let cause = Err::<(), _>(text::last_lines(&output.stderr, 5))
            .context(format_args!("git {}", self.subcommand));
        cause.expect_err("it was made from an error")
    }

    pub fn feed(mut self, input: &[u8]) -> Result<Vec<u8>> {
        let output = self.attempt(input)?;
        if output.status.success() { Ok(output.stdout) } else { Err(self.failure(&output)) }
    }

    pub fn run(self) -> Result<Vec<u8>> {
        self.feed(&[])
    }

    /// Passes the output on line by line, so that it is never all in memory.
    pub fn for_each_line(mut self, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let mut child = self.spawn()?;
        let mut lines =
            child.stdout.take().into_iter().flat_map(|stdout| io::BufReader::new(stdout).split(b'\n'));
        let read = lines.try_for_each(|line| line.map(|line| visit(&line)));
        drop(lines);
        let output = child.wait_with_output().context("waiting for git")?;
        if output.status.success() {
            read.context("reading git's output")
        } else {
            Err(self.failure(&output))
        }
    }

    /// Returns one line, such as an id.
    pub fn line(self) -> Result<String> {
        self.run().map(|output| to_line(&output))
    }

    /// Returns `None` where a query has no answer.
    pub fn query(mut self) -> Result<Option<String>> {
        let output = self.attempt(&[])?;
        Ok(output.status.success().then(|| to_line(&output.stdout)))
    }
}

pub fn to_line(output: &[u8]) -> String {
    String::from_utf8_lossy(output.strip_suffix(b"\n").unwrap_or(output)).into()
}

/// Splits the output of a command that was given `-z`.
pub fn records(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|&byte| byte == 0).filter(|record| !record.is_empty())
}

/// Splits a record such as `100644 1a2b 0<TAB>PATH` into its fields and its path.
pub fn fields(record: &[u8]) -> (Vec<&str>, &[u8]) {
    let (fields, path) = record.split_at(record.iter().position(|&byte| byte == b'\t').unwrap_or(0));
    (str::from_utf8(fields).unwrap_or_default().split(' ').collect(), path.get(1..).unwrap_or_default())
}

/// One of the user's repositories.
pub struct Repository {
    pub work_tree: PathBuf,
    /// This holds the objects and refs, which linked worktrees share.
    pub common_dir: PathBuf,
    pub hooks: PathBuf,
    pub object_format: String,
    /// The commit that is checked out. An empty repository has none.
    pub head: Option<String>,
}

impl Repository {
    /// Finds the repository that `dir` is in.
    pub fn discover(dir: &Path) -> Result<Option<Self>> {
        let words = "rev-parse --path-format=absolute --show-toplevel --git-common-dir --git-path hooks \
                     --show-object-format --quiet --verify HEAD";
        let mut git = Git::project(dir, words);
        let output = git.attempt(&[])?;
        // An older git prints the flag that it doesn't know.
        if output.stdout.starts_with(b"--path-format") {
            return Err(error!(Refused, "a workspace needs git 2.31 or later on this host; upgrade it"));
        }
        let mut lines = output.stdout.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        let mut path = || lines.next().map(|line| PathBuf::from(OsStr::from_bytes(line)));
        let (Some(work_tree), Some(common_dir), Some(hooks)) = (path(), path(), path()) else {
            let is_plain = output.stderr.starts_with(b"fatal: not a git repository");
            return if is_plain { Ok(None) } else { Err(git.failure(&output)) };
        };
        let object_format = lines.next().map(to_line).unwrap_or_default();
        Ok(Some(Self { work_tree, common_dir, hooks, object_format, head: lines.next().map(to_line) }))
    }
}
