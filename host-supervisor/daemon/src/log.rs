//! `supervisor.log`: a line of JSON for each entry, in two files of bounded size.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use airlock_common::home::Home;

const MAX_FILE_BYTES: u64 = 16 << 20;

struct Log {
    path: PathBuf,
    file: File,
    len: u64,
}

impl Log {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().append(true).create(true).open(path)?;
        Ok(Self { path: path.into(), len: file.metadata()?.len(), file })
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.len >= MAX_FILE_BYTES {
            let _ = fs::rename(&self.path, self.path.with_extension("log.old"));
            *self = Self::open(&self.path)?;
            // Panics are written there.
            let _ = rustix::stdio::dup2_stderr(&self.file);
        }
        self.file.write(line).inspect(|&written| self.len += written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the file, for use as stderr.
pub fn start(home: &Home) -> io::Result<File> {
    let log = Log::open(&home.path().join("supervisor.log"))?;
    let file = log.file.try_clone()?;
    let lines =
        tracing_subscriber::fmt().json().flatten_event(true).with_target(false).with_current_span(false);
    // A full disk must not turn log lines into complaints on stderr.
    lines.log_internal_errors(false).with_writer(Mutex::new(log)).init();
    Ok(file)
}
