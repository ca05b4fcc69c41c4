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
mod reply_cache;
mod restart;
mod server;
mod service;
mod stats;
mod thrashing;
mod trace;
mod trust;
mod tunnel;
mod underlay;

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
    if let Err(error) = serve(&guest) {
        eprintln!("airlock-guest-agent: {error:#}");
    }
    // The VMM exits on a reboot, so the error must reach the console first.
    let _ = tcdrain(std::io::stderr());
    let _ = reboot(RebootMode::RB_AUTOBOOT);
    ExitCode::FAILURE
}

fn serve(guest: &init::Guest) -> anyhow::Result<()> {
    let system = init::boot(guest)?;
    let device = net::create_device()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        // Each file job takes a thread, and none may keep a command from starting.
        .max_blocking_threads(2 * job::MAX_LIVE_JOBS)
        .build()?;
    runtime.block_on(async {
        let transport = guest.transport();
        let agent = service::Agent::new(system)?;
        tokio::spawn(async {
            if let Err(error) = thrashing::watch().await {
                eprintln!("airlock-guest-agent: thrashing will go unnoticed: {error}");
            }
        });
        let network = async {
            // Commands must keep working even if root breaks the network.
            if let Err(error) = net::serve(transport, device).await {
                eprintln!("airlock-guest-agent: the network has stopped: {error:#}");
            }
            std::future::pending().await
        };
        tokio::select! {
            ended = tokio::spawn(server::serve(transport, agent)) => ended?,
            never = network => never,
        }
    })
}
