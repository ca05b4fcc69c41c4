//! The small programs that any image needs. Each is the agent's own binary, run by another name.

mod modprobe;
mod runtime;
mod sftp;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::ExitCode;

use airlock_protocol::{SFTP_SERVER, TRANSPORT_PARAMETER};
use nix::mount::{MsFlags, mount};

const AGENT: &str = "/dev/.airlock/agent";
pub const MODPROBE: &str = "/dev/.airlock/modprobe";
pub const RUNC: &str = "/dev/.airlock/runc";
pub const CRUN: &str = "/dev/.airlock/crun";

pub fn install() -> io::Result<()> {
    fs::create_dir_all(Path::new(AGENT).with_file_name(""))?;
    File::create(AGENT)?;
    mount(Some("/proc/self/exe"), AGENT, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    [MODPROBE, RUNC, CRUN, SFTP_SERVER]
        .into_iter()
        .try_for_each(|helper| crate::device::add_link(helper, AGENT))
}

/// Runs the helper that this process is named after, unless it is outside a guest.
pub fn run() -> Option<ExitCode> {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    let (program, arguments) = arguments.split_first()?;
    let name = Path::new(program).file_name()?.to_str()?;
    fs::read_to_string("/proc/cmdline").ok().filter(|parameters| parameters.contains(TRANSPORT_PARAMETER))?;
    let outcome = match name {
        "modprobe" => modprobe::run(arguments),
        "runc" | "crun" => runtime::run(name, arguments, Path::new(AGENT)),
        "sftp-server" => sftp::run(),
        _ => return None,
    };
    Some(
        outcome
            .inspect_err(|error| eprintln!("{name}: {error:#}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
    )
}
