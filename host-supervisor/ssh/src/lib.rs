//! An SSH server for one connection. It runs on the host, and each channel becomes a job in the sandbox.
//!
//! So an image needs no sshd, a connection outlasts a checkpoint, and the guest never speaks SSH to the client.

mod server;
mod session;
mod tunnel;

pub use self::server::serve;
