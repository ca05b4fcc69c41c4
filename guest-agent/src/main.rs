//! PID 1 of an Airlock guest. It sets the guest up, then serves the supervisor on one thread.
//!
//! That thread never touches the guest's disk, so it still answers while the disk is frozen or stuck.

mod account;
mod blocking;
mod connector;
mod device;
mod disk;
mod environment;
mod files;
mod heap;
mod helpers;
mod identity;
mod image_init;
mod init;
mod ioctl;
mod job;
mod link;
mod net;
mod process;
mod quiesce;
mod reclaim;
mod reply_cache;
mod restart;
mod runtime;
mod server;
mod service;
mod stats;
mod step;
mod thrashing;
mod trace;
mod trust;
mod tunnel;
mod underlay;
mod volumes;

use std::process::ExitCode;

use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::termios::tcdrain;

fn main() -> ExitCode {
    if let Some(code) = helpers::run() {
        return code;
    }
    let Some(guest) = init::Guest::detect() else {
        eprintln!("airlock-guest-agent runs only as the init of an Airlock guest; use `airlock run`");
        return ExitCode::FAILURE;
    };
    if let Err(error) = serve(guest) {
        eprintln!("airlock-guest-agent: {error:#}");
    }
    // The VMM exits on a reboot, so the error must reach the console first.
    let _ = tcdrain(std::io::stderr());
    let _ = reboot(RebootMode::RB_AUTOBOOT);
    ExitCode::FAILURE
}

fn serve(guest: init::Guest) -> anyhow::Result<()> {
    heap::keep_buffers();
    init::load_drivers(guest)?;
    let transport = guest.transport();
    if std::env::var_os(airlock_protocol::STEP_PARAMETER).is_some() {
        let steps = step::StepService::new(guest)?;
        return runtime::new()?.block_on(server::serve(transport, steps));
    }
    let system = init::boot(guest, &init::Drives::find()?, false)?;
    let device = net::create_device()?;
    runtime::new()?.block_on(async {
        let serving = tokio::spawn(server::serve(transport, runtime::start_agent(system)?));
        runtime::with_network(transport, Some(device), serving).await?
    })
}
