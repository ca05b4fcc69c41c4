//! Keeps services running: commands that start again when they exit, and after a boot.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use airlock_protocol::Describe;
use airlock_protocol::guest::failure::Kind;
use airlock_protocol::guest::{Command, Exit, Failure};
use prost::Message;
use tokio::sync::Notify;

use crate::blocking;
use crate::job::Job;
use crate::process::{self, Runner};

const MIN_DELAY: Duration = Duration::from_millis(100);
/// The delay doubles up to this. A run that lasts this long resets it.
const MAX_DELAY: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const STOP_SIGNALS: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGKILL];

pub struct Services {
    /// This folder of the disk has each service's command, under its job's id.
    dir: PathBuf,
    stops: Mutex<HashMap<String, Arc<Notify>>>,
}

impl Services {
    pub fn new(disk: &Path) -> Self {
        Self { dir: disk.join("services"), stops: Mutex::default() }
    }

    fn stops(&self) -> MutexGuard<'_, HashMap<String, Arc<Notify>>> {
        self.stops.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the services from before the boot, with their ids.
    pub async fn stored(&self) -> Vec<(String, Command)> {
        let dir = self.dir.clone();
        let read = |entry: fs::DirEntry| {
            let command = Command::decode(&fs::read(entry.path()).ok()?[..]).ok()?;
            Some((entry.file_name().into_string().ok()?, command))
                .filter(|(_, command)| !command.argv.is_empty())
        };
        let read_all =
            move || Ok(fs::read_dir(dir).into_iter().flatten().flatten().filter_map(read).collect());
        blocking::run(read_all).await.unwrap_or_default()
    }

    /// Runs a service until it is stopped. A new one fails if it can't start; one that `has_started` keeps trying.
    pub async fn run(
        &self,
        runner: &Arc<Runner>,
        job: &Job,
        command: Command,
    ) -> Result<Option<Exit>, Failure> {
        if job.id.contains('/') || command.argv.is_empty() || command.terminal.is_some() {
            return Err(Failure::new(
                Kind::Invalid,
                "a service needs a plain id, a command, and no terminal",
            ));
        }
        let path = self.dir.join(&job.id);
        let stop = self.stops().entry(job.id.clone()).or_default().clone();
        let outcome = async {
            if !job.has_started() {
                let path = path.clone();
                let encoded = command.encode_to_vec();
                blocking::run(move || store(&path, &encoded).describe("saving the command")).await?;
            }
            keep_running(runner, job, &command, &stop).await
        }
        .await;
        let _ = blocking::run(move || fs::remove_file(&path).and_then(|()| sync_parent(&path)).describe(""))
            .await;
        self.stops().remove(&job.id);
        outcome.map(Some)
    }

    /// Signals any job's process. If the signal ends a service, that won't start again.
    pub async fn signal(&self, job: &Job, signal: i32) -> Result<(), Failure> {
        let stop = self.stops().get(&job.id).filter(|_| STOP_SIGNALS.contains(&signal)).cloned();
        if let Some(stop) = stop {
            stop.notify_one();
            // A service with no process either ends now, or is just starting one.
            while job.control().is_none() {
                if !self.stops().contains_key(&job.id) {
                    return Ok(());
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
        process::signal(job, signal)
    }
}

async fn keep_running(
    runner: &Arc<Runner>,
    job: &Job,
    command: &Command,
    stop: &Notify,
) -> Result<Exit, Failure> {
    let mut delay = MIN_DELAY;
    loop {
        let began = Instant::now();
        let outcome = runner.run(job, command.clone()).await;
        match &outcome {
            Err(_) if !job.has_started() => return outcome,
            Err(failure) => drop(job.write(true, format!("airlock: {}\n", failure.message).into()).await),
            Ok(_) => {}
        }
        delay = if began.elapsed() < MAX_DELAY { MAX_DELAY.min(delay * 2) } else { MIN_DELAY };
        tokio::select! {
            biased;
            () = stop.notified() => return outcome,
            () = tokio::time::sleep(delay) => {}
        }
    }
}

fn store(path: &Path, encoded: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    let mut file = File::create(path)?;
    file.write_all(encoded)?;
    file.sync_all()
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name(""))?.sync_all()
}
