//! Starts the agent of a system that has booted, with the tasks that go on beside its requests.

use std::io;
use std::os::fd::OwnedFd;

use tokio::runtime::{Builder, Runtime};

use crate::init::System;
use crate::link::Transport;
use crate::service::Agent;
use crate::{job, net, thrashing};

pub fn new() -> io::Result<Runtime> {
    Builder::new_current_thread()
        .enable_all()
        // Each file job takes a thread, and none may keep a command from starting.
        .max_blocking_threads(2 * job::MAX_LIVE_JOBS)
        .build()
}

/// Its tasks end with the current runtime.
pub fn start_agent(system: System) -> anyhow::Result<Agent> {
    let agent = Agent::new(system)?;
    tokio::spawn(async {
        if let Err(error) = thrashing::watch().await {
            eprintln!("airlock-guest-agent: thrashing will go unnoticed: {error}");
        }
    });
    Ok(agent)
}

/// Forwards the packets of the TUN device, if there is one, until `work` ends.
pub async fn with_network<T>(
    transport: Transport,
    device: Option<OwnedFd>,
    work: impl Future<Output = T>,
) -> T {
    let network = async {
        // Commands must keep working even if root breaks the network.
        if let Some(device) = device
            && let Err(error) = net::serve(transport, device).await
        {
            eprintln!("airlock-guest-agent: the network has stopped: {error:#}");
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        never = network => never,
        ended = work => ended,
    }
}
