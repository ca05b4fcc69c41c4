//! Runs the system's tools for file systems.

use std::io::{self, ErrorKind};
use std::process::Command;

use crate::text;

/// A user's `PATH` often lacks the folders that these are in.
pub fn tool(name: &str) -> Command {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    let mut command = Command::new(name);
    command.env("PATH", path);
    command
}

/// Returns the tool's output, or fails with the first line of its complaint.
pub fn run(command: &mut Command) -> io::Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.output().map_err(|error| match error.kind() {
        ErrorKind::NotFound if name.contains("xfs") => {
            io::Error::other(format!("{name} is missing; install xfsprogs"))
        }
        _ => io::Error::other(format!("running {name}: {error}")),
    })?;
    if output.status.success() {
        return Ok(text::line(output.stdout.trim_ascii()));
    }
    let complaint = output.stderr.trim_ascii().split(|&byte| byte == b'\n').next().unwrap_or_default();
    Err(io::Error::other(format!("{name} failed ({})", text::line(complaint))))
}
