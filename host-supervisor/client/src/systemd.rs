//! Finds the systemd unit that owns a home's supervisor, so that a start or a restart leaves it in charge.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;

const PACKAGED_UNIT: &str = "airlock.service";

pub struct Unit {
    name: String,
    /// This is `--system` or `--user`.
    manager: &'static str,
}

impl Unit {
    /// Finds the unit whose main process this is.
    pub fn of_process(pid: i32) -> Option<Self> {
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        let cgroup = cgroups.lines().find(|line| line.ends_with(".service"))?;
        let manager = if cgroup.contains("/user@") { "--user" } else { "--system" };
        let unit = Self { name: cgroup.rsplit('/').next()?.into(), manager };
        (unit.property("MainPID")? == pid.to_string()).then_some(unit)
    }

    /// Finds the packaged unit, if it is enabled and serves this home.
    pub fn of_home(home: &Home) -> Option<Self> {
        let unit = Self { name: PACKAGED_UNIT.into(), manager: "--system" };
        let setting = format!("AIRLOCK_HOME={}", home.path().display());
        let is_owner = rustix::process::geteuid().is_root()
            && unit.property("Environment")?.split(' ').any(|variable| variable == setting)
            && unit.property("UnitFileState")? == "enabled";
        is_owner.then_some(unit)
    }

    /// Runs `systemctl VERB`, and waits for the job. It never cancels another, such as a shutdown's.
    pub fn run(&self, verb: &str) -> Result<()> {
        self.systemctl(&[verb, "--job-mode=fail"]).map(drop)
    }

    fn property(&self, name: &str) -> Option<String> {
        let has_systemd = Path::new("/run/systemd/system").exists();
        has_systemd.then(|| self.systemctl(&["show", "--value", "--property", name]).ok())?
    }

    fn systemctl(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new("systemctl");
        command.arg(self.manager).args(arguments).args(["--", &self.name]).stdin(Stdio::null());
        let output = command.output().context("running systemctl")?;
        if !output.status.success() {
            let cause = String::from_utf8_lossy(&output.stderr);
            return Err(error!(Unavailable, "{} owns the supervisor: {}", self.name, cause.trim()));
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }
}
