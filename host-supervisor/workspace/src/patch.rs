//! Shows a result as a patch, or as a list of files. No control character from a guest gets through.

use airlock_common::error::{Result, unexpected};
use airlock_common::text;

use crate::collect::Outcome;
use crate::store::Store;
use crate::{Remark, autorun, git};

const MAX_EXCERPT_BYTES: usize = 128 << 10;
const MAX_EXCERPT_LINES: usize = 3000;

#[derive(Default)]
pub struct Excerpt {
    pub text: String,
    pub is_cut: bool,
}

#[derive(Clone, Copy)]
pub enum PatchStyle {
    /// For a reader. Control characters are spelled out, and binary files are only named.
    Readable,
    /// For `git apply`. A file that has control characters is encoded as a binary one.
    Exact,
}

pub struct FileStat {
    /// This is escaped.
    pub path: String,
    /// "added", "modified" or "deleted".
    pub status: &'static str,
    /// The lines added and removed. A binary file has none.
    pub lines: Option<(u64, u64)>,
}

pub struct Summary {
    pub files: usize,
    pub insertions: u64,
    pub deletions: u64,
}

impl Summary {
    pub fn of(files: &[FileStat]) -> Self {
        let lines = files.iter().filter_map(|file| file.lines);
        let (insertions, deletions) =
            lines.fold((0, 0), |sum, (added, removed)| (sum.0 + added, sum.1 + removed));
        Self { files: files.len(), insertions, deletions }
    }

    /// Returns "1 file" or "2 files".
    pub fn count(files: usize) -> String {
        format!("{files} file{}", if files == 1 { "" } else { "s" })
    }
}

impl std::fmt::Display for Summary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} changed, +{} -{}", Self::count(self.files), self.insertions, self.deletions)
    }
}

/// The difference between two commits.
pub struct Comparison<'a> {
    outcome: &'a Outcome,
    /// This has the objects of both sides, where one store doesn't.
    joint: Option<Store>,
    from: &'a str,
    to: &'a str,
}

impl Outcome {
    /// Compares the result with what was sent.
    pub fn changes(&self) -> Comparison<'_> {
        Comparison { outcome: self, joint: None, from: &self.kept.base, to: &self.result }
    }

    pub fn summary(&self) -> Result<Summary> {
        self.changes().stat().map(|files| Summary::of(&files))
    }

    /// Compares the result with another sandbox's.
    pub fn changes_to<'a>(&'a self, other: &'a Self) -> Result<Comparison<'a>> {
        let joint = Some(Store::scratch(&[&self.store, &other.store])?);
        Ok(Comparison { outcome: self, joint, from: &self.result, to: &other.result })
    }
}

impl Comparison<'_> {
    fn store(&self) -> &Store {
        self.joint.as_ref().unwrap_or(&self.outcome.store)
    }

    fn diff(&self, words: &str) -> Result<Vec<u8>> {
        self.store().git(words).arg(self.from).arg(self.to).run()
    }

    pub fn stat(&self) -> Result<Vec<FileStat>> {
        let changes = self.store().changes(self.from, self.to)?;
        let counts = self.diff("diff-tree -r -z --numstat --no-renames")?;
        let files = changes.iter().zip(git::records(&counts)).map(|(change, counts)| {
            let mut counts =
                counts.split(|&byte| byte == b'\t').map(|count| git::to_line(count).parse().ok());
            let status = match (&change.old, &change.new) {
                (None, _) => "added",
                (_, None) => "deleted",
                _ => "modified",
            };
            FileStat {
                path: text::escape(&change.path),
                status,
                lines: counts.next().flatten().zip(counts.next().flatten()),
            }
        });
        Ok(files.collect())
    }

    /// Returns the new and changed files that tools run by themselves.
    pub fn autorun(&self) -> Result<Vec<Remark>> {
        let changes = self.store().changes(self.from, self.to)?;
        let written = changes.iter().filter(|change| change.new.is_some()).map(|change| &change.path[..]);
        autorun::check(written, &self.outcome.workspace.record.hooks)
    }

    /// Returns the start of a readable patch for each file of [`stat`](Self::stat), in that order. Together
    /// they hold at most `total_bytes`.
    pub fn excerpts(&self, mut total_bytes: usize) -> Result<Vec<Excerpt>> {
        let mut files: Vec<Excerpt> = Vec::new();
        let mut header = Vec::new();
        let mut lines = 0;
        let git =
            self.store().git("-c core.quotePath=false diff-tree -p --no-renames").arg(self.from).arg(self.to);
        git.for_each_line(|line| {
            // A file that became a link has the same header twice.
            if line.starts_with(b"diff --git ") && line != header {
                header = line.into();
                lines = 0;
                files.push(Excerpt::default());
            }
            let Some(file) = files.last_mut().filter(|file| !file.is_cut) else { return };
            let room = total_bytes.min(MAX_EXCERPT_BYTES - file.text.len());
            let shown = escape(&[&line[..line.len().min(room)], b"\n"].concat());
            lines += 1;
            file.is_cut = shown.len() > room || lines > MAX_EXCERPT_LINES;
            let kept = &shown[..shown.floor_char_boundary(room)];
            total_bytes -= kept.len();
            file.text += kept;
        })?;
        Ok(files)
    }

    pub fn patch(&self, style: PatchStyle) -> Result<Vec<u8>> {
        if let PatchStyle::Readable = style {
            return Ok(escape(&self.diff("-c core.quotePath=false diff-tree -p -M")?).into());
        }
        let patch = self.diff("diff-tree -p -M --binary")?;
        if !has_controls(&patch) {
            return Ok(patch);
        }
        // Git could pair renames differently in the two, so neither has any.
        let words = "diff-tree -p --no-renames --binary";
        let patch = self.diff(words)?;
        let encoded = self.store().with_all_files_binary()?.git(words).arg(self.from).arg(self.to).run()?;
        let [plain, encoded] = [&patch, &encoded].map(|patch| sections(patch));
        let chosen = plain
            .iter()
            .zip(&encoded)
            .map(|(&plain, &encoded)| if has_controls(plain) { encoded } else { plain });
        let patch = chosen.collect::<Vec<_>>().concat();
        if plain.len() != encoded.len() || has_controls(&patch) { Err(unexpected()) } else { Ok(patch) }
    }
}

/// Splits a patch by file. A line of a file's contents always has a sign before it.
fn sections(patch: &[u8]) -> Vec<&[u8]> {
    let mut starts = Vec::new();
    let mut at = 0;
    for line in patch.split_inclusive(|&byte| byte == b'\n') {
        starts.extend(line.starts_with(b"diff --git ").then_some(at));
        at += line.len();
    }
    starts.push(at);
    starts.windows(2).map(|range| &patch[range[0]..range[1]]).collect()
}

/// These move a terminal's cursor, reorder text, or hide it.
fn is_control(c: char) -> bool {
    c.is_control() && c != '\t' && c != '\n'
        || matches!(c, '\u{200b}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{e0000}'..='\u{e007f}')
}

fn has_controls(patch: &[u8]) -> bool {
    String::from_utf8_lossy(patch).lines().any(|line| line.contains(is_control))
}

fn escape(patch: &[u8]) -> String {
    let mut escaped = String::with_capacity(patch.len());
    for line in String::from_utf8_lossy(patch).lines() {
        for c in line.chars() {
            if is_control(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
        }
        escaped.push('\n');
    }
    escaped
}

#[test]
fn only_harmless_text_stays_as_it_is() {
    assert_eq!(
        escape("+\té \\\r\n+a\rb\x1b[2K\u{9b}\u{202e}\n".as_bytes()),
        "+\té \\\n+a\\rb\\u{1b}[2K\\u{9b}\\u{202e}\n"
    );
    assert!(!has_controls(b"+a\r\n+\xe9\n") && has_controls(b"+a\r-b\n"));
}
