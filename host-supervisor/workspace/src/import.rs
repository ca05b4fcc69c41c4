//! Writes a commit into a store, through `git fast-import`.

use std::io::{self, BufWriter, Write};
use std::process::{Child, ChildStdin};

use airlock_common::error::{Context, Result, unexpected};
use airlock_protocol::CHUNK;

use crate::git::{self, Git};
use crate::store::{Change, Entry, Store};

/// Returns a commit of `parent` with changes whose blobs the store has.
pub fn commit(store: &Store, parent: &str, changes: &[Change]) -> Result<String> {
    let mut import = Import::start(store, Some(parent))?;
    // A file may take the place of a folder that the deletions empty, or the other way round.
    let (deleted, written): (Vec<_>, Vec<_>) = changes.iter().partition(|change| change.new.is_none());
    for change in deleted.into_iter().chain(written) {
        import.set(&change.path, change.new.as_ref());
    }
    import.finish()
}

/// A write that fails is remembered, since only [`finish`](Self::finish) can learn git's reason.
pub struct Import {
    git: Git,
    child: Option<Child>,
    input: Option<BufWriter<ChildStdin>>,
}

impl Import {
    /// The commit starts with its parent's files. It has no date, so the same files give the same id.
    pub fn start(store: &Store, parent: Option<&str>) -> Result<Self> {
        let mut git = store.git("fast-import --quiet --done --force --depth=0");
        let mut child = git.spawn()?;
        let input = child.stdin.take().map(|stdin| BufWriter::with_capacity(CHUNK, stdin));
        let mut import = Self { git, child: Some(child), input };
        import.put(b"commit refs/import\nmark :1\ncommitter Airlock <> 0 +0000\ndata 0\n");
        if let Some(parent) = parent {
            import.put(format!("from {parent}\n").as_bytes());
        }
        Ok(import)
    }

    pub fn put(&mut self, bytes: &[u8]) {
        self.input.take_if(|input| input.write_all(bytes).is_err());
    }

    fn command(&mut self, words: &str, path: &[u8]) {
        let mut line = format!("{words} \"").into_bytes();
        for &byte in path {
            match byte {
                b'"' | b'\\' => line.extend([b'\\', byte]),
                b'\n' => line.extend(b"\\n"),
                _ => line.push(byte),
            }
        }
        line.extend(b"\"\n");
        self.put(&line);
    }

    /// Exactly `size` bytes must be [`put`](Self::put) next, since git would take any more for commands.
    pub fn begin_file(&mut self, path: &[u8], mode: u32, size: u64) {
        self.command(&format!("M {mode:o} inline"), path);
        self.put(format!("data {size}\n").as_bytes());
    }

    pub fn file(&mut self, path: &[u8], mode: u32, contents: &[u8]) {
        self.begin_file(path, mode, contents.len() as u64);
        self.put(contents);
    }

    /// Sets a path to a blob that the store has, or deletes it.
    pub fn set(&mut self, path: &[u8], entry: Option<&Entry>) {
        self.command(&entry.map_or("D".into(), |entry| format!("M {:o} {}", entry.mode, entry.blob)), path);
    }

    /// Returns the commit's id. No ref is left, so imports that run at once don't contend for one.
    pub fn finish(mut self) -> Result<String> {
        self.put(b"\nget-mark :1\nreset refs/import\ndone\n");
        self.input.take().map(|mut input| input.flush());
        let output =
            self.child.take().ok_or_else(unexpected)?.wait_with_output().context("waiting for git")?;
        if output.status.success() {
            Ok(git::to_line(&output.stdout))
        } else {
            Err(self.git.failure(&output))
        }
    }
}

impl Write for Import {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.put(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
