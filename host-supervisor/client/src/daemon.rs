//! Finds, starts and stops the supervisor's process. There is one for each home.
//!
//! This module serves Airlock's own crates, and is no part of the API.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::task::blocking;
use airlock_common::{socket, spawn};
use airlock_protocol::readiness;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

use crate::systemd::Unit;

/// The hidden subcommand that runs the supervisor.
pub const SUBCOMMAND: &str = "supervisor";
/// How long a new supervisor waits for one that is on its way out.
pub const HANDOVER_DEADLINE: Duration = Duration::from_secs(60);

/// Connects to the home's supervisor, if one runs.
pub async fn connect(home: &Home) -> Result<Option<UnixStream>> {
    match socket::connect(&home.socket()).await {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
            Ok(None)
        }
        stream => stream
            .map(Some)
            .context(format_args!("connecting to {}, which only its owner may use", home.socket().display())),
    }
}

/// Starts a supervisor, and returns once it, or one that started first, is listening.
pub(crate) async fn start(program: &Path, home: &Home) -> Result<()> {
    let unit_home = home.clone();
    if blocking(move || Ok(Unit::of_home(&unit_home).is_some_and(|unit| unit.run("start").is_ok()))).await?
        && connect(home).await?.is_some()
    {
        return Ok(());
    }
    start_outside_unit(program, home).await
}

/// Does what `start` does, but never through systemd.
pub async fn start_outside_unit(program: &Path, home: &Home) -> Result<()> {
    let mut command = Command::new(program);
    command.arg(SUBCOMMAND).env("AIRLOCK_HOME", home.path()).current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    spawn::detach(&mut command);
    let mut child = command.spawn().context(format_args!("starting {}", program.display()))?;
    blocking(move || {
        // The supervisor closes this pipe when it is ready, and writes to it only if it fails.
        let mut failure = String::new();
        if let Some(mut pipe) = child.stderr.take() {
            pipe.read_to_string(&mut failure).context("starting the supervisor")?;
        }
        std::thread::spawn(move || child.wait());
        match failure.trim().trim_start_matches("airlock: ") {
            "" => Ok(()),
            failure => Err(error!(Unavailable, "{failure}")),
        }
    })
    .await
}

/// Opens a pidfd for the supervisor at the other end of the socket.
pub fn process_of(stream: &UnixStream) -> Option<AsyncFd<OwnedFd>> {
    let pid = Pid::from_raw(stream.peer_cred().ok()?.pid()?)?;
    readiness::watch(pidfd_open(pid, PidfdFlags::empty()).ok()?, Interest::READABLE).ok()
}

/// Ends the supervisor, of whatever version, and leaves its VMs running for the next.
pub async fn stop(home: &Home) -> Result<()> {
    let Some(stream) = connect(home).await? else { return Ok(()) };
    let process = process_of(&stream)
        .ok_or_else(|| error!(Refused, "the supervisor's process can't be seen from here"))?;
    for signal in [Signal::TERM, Signal::KILL] {
        let _ = pidfd_send_signal(&process, signal);
        if tokio::time::timeout(HANDOVER_DEADLINE, process.readable()).await.is_ok() {
            break;
        }
    }
    Ok(())
}

/// Has systemd restart the supervisor, if a unit owns it. Says whether one does.
pub async fn restart_unit(home: &Home) -> Result<bool> {
    let pid = connect(home).await?.and_then(|stream| stream.peer_cred().ok()?.pid());
    let home = home.clone();
    blocking(move || {
        let unit = pid.and_then(Unit::of_process).or_else(|| Unit::of_home(&home));
        unit.map_or(Ok(false), |unit| unit.run("restart").map(|()| true))
    })
    .await
}
