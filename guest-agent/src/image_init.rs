//! Runs an image's own init, such as systemd, as it would run in a container.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;

use airlock_protocol::Describe;
use airlock_protocol::guest::{Command, Exit, Failure};
use nix::mount::{MsFlags, mount};
use nix::sys::reboot::{RebootMode, reboot};

use crate::blocking;
use crate::environment::{self, Variables};
use crate::job::Job;
use crate::process::Runner;

const PROGRAMS: [&str; 3] = ["/sbin/init", "/lib/systemd/systemd", "/usr/lib/systemd/systemd"];
const SYSTEMCTL_TIMEOUT_MS: u64 = 60_000;

/// Nobody can log in on a console, and the template's machine id must not become every sandbox's.
const MASKED_UNITS: [&str; 2] = ["getty.target", "systemd-machine-id-commit.service"];
/// This fails in an image that lacks kmod.
const MODULES_UNIT: &str = "systemd-modules-load.service";
const UNIT_DIR: &str = "/run/systemd/system";
/// Each restore changes the machine id, and `journalctl` reads another id's journal only from /run.
const JOURNAL_SETTINGS: &str = "[Journal]\nStorage=volatile\n";

/// `variables` are those that its services get.
pub async fn run(runner: &Arc<Runner>, job: &Job, variables: Variables) -> Result<Exit, Failure> {
    let command =
        blocking::run(move || prepare(&variables).describe("preparing for the image's init")).await?;
    let exit = runner.run_as_init(job, command).await?;
    // The kernel ends a namespace's init with one of these when it asks for a reboot or a power-off.
    if matches!(exit.signal, libc::SIGHUP | libc::SIGINT) {
        blocking::run(|| {
            nix::unistd::sync();
            reboot(RebootMode::RB_AUTOBOOT).describe("ending the VM")
        })
        .await?;
    }
    Ok(exit)
}

fn prepare(variables: &Variables) -> io::Result<Command> {
    // systemd would otherwise mount its own over these settings.
    mount(Some("run"), "/run", Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some("mode=755"))?;
    let manager_settings = format!("[Manager]\nShowStatus=no\n{}", environment::for_systemd(variables));
    for (name, settings) in [("system", manager_settings.as_str()), ("journald", JOURNAL_SETTINGS)] {
        let dir = format!("/run/systemd/{name}.conf.d");
        fs::create_dir_all(&dir)?;
        fs::write(format!("{dir}/00-airlock.conf"), settings)?;
    }
    fs::create_dir_all(UNIT_DIR)?;
    for unit in MASKED_UNITS.into_iter().chain((!Path::new("/bin/kmod").exists()).then_some(MODULES_UNIT)) {
        symlink("/dev/null", Path::new(UNIT_DIR).join(unit))?;
    }

    let program = PROGRAMS.into_iter().find(|path| Path::new(path).exists()).unwrap_or(PROGRAMS[0]);
    let env = assignments(variables).chain([b"container=airlock".into()]).collect();
    Ok(Command { argv: vec![program.into()], env, cwd: b"/".into(), ..Command::default() })
}

/// Gives new variables to the services that systemd starts from now on. Other inits have no such command.
pub async fn set_variables(runner: &Arc<Runner>, variables: &Variables) {
    let argv =
        ["systemctl", "set-environment", "--"].map(Vec::from).into_iter().chain(assignments(variables));
    let command = Command {
        argv: argv.collect(),
        cwd: b"/".into(),
        timeout_ms: SYSTEMCTL_TIMEOUT_MS,
        ..Command::default()
    };
    let _ = runner.run(&Job::new("", None, airlock_protocol::WINDOW), command).await;
}

fn assignments(variables: &Variables) -> impl Iterator<Item = Vec<u8>> {
    variables.iter().map(|(name, value)| format!("{name}={value}").into_bytes())
}
