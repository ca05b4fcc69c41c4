//! Defines the messages and link formats that Airlock's supervisor, clients and guest agent share.
//!
//! The `.proto` files are the stable interface. This crate's Rust items are internal to Airlock.

pub mod archive;
#[cfg(feature = "host")]
pub mod channel;
mod failure;
pub mod framing;
#[cfg(feature = "host")]
pub mod handshake;
pub mod image_source;
#[cfg(feature = "net")]
pub mod net;
pub mod readiness;
pub mod serial;
pub mod volume;

pub use failure::Describe;
pub use generated::guest::v1 as guest;
#[cfg(feature = "host")]
pub use generated::host::v1 as host;

#[allow(clippy::large_enum_variant)]
mod generated {
    pub mod guest {
        pub mod v1 {
            tonic::include_proto!("airlock.guest.v1");
        }
    }
    #[cfg(feature = "host")]
    pub mod host {
        pub mod v1 {
            tonic::include_proto!("airlock.host.v1");
        }
    }
}

/// gRPC reflection serves these descriptors of the `.proto` files.
#[cfg(feature = "host")]
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The control link's vsock port is below 1024, so only the guest's root could bind it.
pub const CONTROL_PORT: u32 = 1;
/// This kernel parameter tells the agent its transport: `vsock` or `serial`.
pub const TRANSPORT_PARAMETER: &str = "airlock_transport";
/// This kernel parameter tells the agent that it runs a build's steps, and so must wait for the first.
pub const STEP_PARAMETER: &str = "airlock_step";
/// The file system of a build step's mount has the file or folder to be mounted under this name.
pub const MOUNT_ENTRY: &str = "entry";
/// This is the job id of an image's own init.
pub const INIT_JOB: &str = "init";
/// A guest has the gateway's CA in this file.
pub const CA_FILE: &str = "/usr/local/share/ca-certificates/airlock.crt";
/// The agent serves SFTP on stdin and stdout when it is run by this path.
pub const SFTP_SERVER: &str = "/dev/.airlock/sftp-server";
/// Why a disk of the first release is refused a resize.
pub const OLD_DISK: &str =
    "its disk was made by an older Airlock, in a form that can't grow; copy its files to a new sandbox";

/// The agent keeps this much of a job's output, and this much input may be unacknowledged.
pub const WINDOW: usize = 1 << 20;
/// A transfer may ask for this much instead, and then takes fewer turns of the guest's threads.
pub const MAX_WINDOW: usize = 4 << 20;
/// One `Input` or `Output` carries at most this much data.
pub const CHUNK: usize = 256 << 10;
/// The largest value that `RUN --mount=type=secret` takes, as in Docker.
pub const MAX_BUILD_SECRET: usize = 500 << 10;
/// HTTP/2's connection window is so large that stalled streams never use it up.
pub const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// HTTP/2's stream window is large enough that a full [`WINDOW`] never waits on it.
pub const STREAM_WINDOW: u32 = 2 * WINDOW as u32;

/// Reads the `window` of an `Open` or an `Opened`.
pub fn window(stated: u32) -> usize {
    (stated as usize).clamp(WINDOW, MAX_WINDOW)
}

impl From<guest::to_job::Message> for guest::ToJob {
    fn from(message: guest::to_job::Message) -> Self {
        Self { message: Some(message) }
    }
}

impl From<guest::from_job::Message> for guest::FromJob {
    fn from(message: guest::from_job::Message) -> Self {
        Self { message: Some(message) }
    }
}
