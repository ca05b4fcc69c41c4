//! The Rust client for Airlock, which gives an AI agent root in a microVM of its own.
//!
//! It talks to the supervisor, and starts the `airlock` binary on PATH if none runs.
//!
//! ```no_run
//! use airlock_client::{Client, Command, SandboxOptions};
//!
//! # async fn example() -> Result<(), airlock_client::Error> {
//! let sandbox = Client::connect().await?.create(SandboxOptions::default().ephemeral()).await?;
//! sandbox.files().write("hello.py", "print('hello')").await?;
//! assert_eq!(sandbox.run(Command::new(["python3", "hello.py"])).await?.stdout, b"hello\n");
//! # Ok(())
//! # }
//! ```
//!
//! Items that are hidden from these docs serve Airlock's own crates. They are no part of the API, and may
//! change in any release.

#![warn(missing_docs)]

mod client;
mod connection;
#[doc(hidden)]
pub mod daemon;
mod file_info;
mod files;
mod job_io;
mod options;
mod paths;
mod process;
mod sandbox;
mod systemd;

pub use airlock_common::error::{Error, ErrorKind};
pub use airlock_common::job::Input;

pub use self::client::Client;
pub use self::file_info::{Change, ChangeKind, FileInfo, FileKind, Watcher};
pub use self::files::Files;
pub use self::options::SandboxOptions;
pub use self::process::{Command, Event, Exit, Output, Process};
pub use self::sandbox::Sandbox;

/// These are for Airlock's CLI and MCP server, and are no part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::connection::{Connection, reply_of};
    pub use crate::job_io::{JobReader, JobWriter};
    pub use crate::paths::{absolute_reference, docker_config};
}
