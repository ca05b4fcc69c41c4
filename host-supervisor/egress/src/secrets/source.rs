//! Fetches a secret's value from its source. No error here holds any of the value.

use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use airlock_common::locks::lock;
use airlock_common::refusal::Refusal;
use airlock_common::task::blocking;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::value::MAX_VALUE_BYTES;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// Vaults are slow, and count requests.
const OUTPUT_CACHE_TTL: Duration = Duration::from_secs(30);
/// However a guest makes the command fail or the server refuse, it can't have it run more often.
const MIN_RUN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Value(String),
    Variable(String),
    File(PathBuf),
    Command(String),
}

impl Source {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Value(_) => "value",
            Self::Variable(_) => "variable",
            Self::File(_) => "file",
            Self::Command(_) => "command",
        }
    }
}

pub struct Fetcher {
    source: Source,
    last_run: Mutex<Option<(Instant, Result<Vec<u8>>)>>,
    /// This outlasts a run that fails or is under way.
    last_output: std::sync::Mutex<Option<Vec<u8>>>,
    is_stale: AtomicBool,
}

impl Fetcher {
    pub fn new(source: Source) -> Self {
        Self {
            source,
            last_run: Mutex::new(None),
            last_output: Default::default(),
            is_stale: AtomicBool::new(false),
        }
    }

    pub fn invalidate(&self) {
        self.is_stale.store(true, Relaxed);
    }

    pub async fn fetch(&self) -> Result<Vec<u8>> {
        match &self.source {
            Source::Value(value) => Ok(value.clone().into_bytes()),
            Source::Variable(name) => std::env::var_os(name)
                .map(OsStringExt::into_vec)
                .ok_or_else(|| Refusal::SecretVariableUnset(name.clone()).into_error()),
            Source::File(path) => {
                let path = path.clone();
                blocking(move || read(&path)).await
            }
            Source::Command(script) => self.command_output(script).await,
        }
    }

    /// Returns the value if that needs no command to be run. It may block on a file.
    pub fn peek(&self) -> Option<Vec<u8>> {
        match &self.source {
            Source::Value(value) => Some(value.clone().into_bytes()),
            Source::Variable(name) => std::env::var_os(name).map(OsStringExt::into_vec),
            Source::File(path) => read(path).ok(),
            Source::Command(_) => lock(&self.last_output).clone(),
        }
    }

    async fn command_output(&self, script: &str) -> Result<Vec<u8>> {
        let mut last_run = self.last_run.lock().await;
        if let Some((ended, outcome)) = &*last_run {
            let ttl = if outcome.is_ok() { OUTPUT_CACHE_TTL } else { MIN_RUN_INTERVAL };
            if ended.elapsed() < ttl && !self.is_stale.load(Relaxed) {
                return outcome.clone();
            }
            tokio::time::sleep_until(*ended + MIN_RUN_INTERVAL).await;
        }
        // The run is also recorded before it starts, since a guest that hangs up cancels the run.
        *last_run =
            Some((Instant::now(), Err(error!(Unavailable, "its command was interrupted; try again"))));
        self.is_stale.store(true, Relaxed);
        let timed_out =
            |_| error!(Unavailable, "its command did not end within {} s", COMMAND_TIMEOUT.as_secs());
        let outcome = timeout(COMMAND_TIMEOUT, run(script)).await.map_err(timed_out).flatten();
        self.is_stale.store(false, Relaxed);
        if let Ok(output) = &outcome {
            *lock(&self.last_output) = Some(output.clone());
        }
        *last_run = Some((Instant::now(), outcome.clone()));
        outcome
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    if !path.is_absolute() {
        return Err(error!(Invalid, "{} is relative; give the file's full path", path.display()));
    }
    let reading = format!("reading {}", path.display());
    let mut bytes = Vec::new();
    // A FIFO would block this thread for ever.
    let file = path
        .canonicalize()
        .and_then(|real| airlock_common::files::open_untrusted(&real))
        .context(&reading)?;
    file.take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut bytes).context(reading).map(|_| bytes)
}

async fn run(script: &str) -> Result<Vec<u8>> {
    let mut command = tokio::process::Command::new("/bin/sh");
    // Its stderr might show the value.
    command.args(["-c", script]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.kill_on_drop(true).spawn().context("starting its command")?;
    let mut bytes = Vec::new();
    if let Some(stdout) = child.stdout.take() {
        stdout
            .take(MAX_VALUE_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .await
            .context("reading its command's output")?;
    }
    match child.wait().await.context("waiting for its command")? {
        status if status.success() => Ok(bytes),
        status => Err(error!(Unavailable, "its command failed ({status}); run it by hand to see why")),
    }
}
