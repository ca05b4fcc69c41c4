//! Airlock gives an AI agent root in a microVM of its own.
//!
//! This crate is the `airlock` binary, and a client for its supervisor.
//!
//! ```no_run
//! use airlock::{Client, Command, SandboxOptions};
//!
//! # async fn example() -> Result<(), airlock::Error> {
//! let sandbox = Client::connect().await?.create(SandboxOptions::default().ephemeral()).await?;
//! sandbox.files().write("hello.py", "print('hello')").await?;
//! assert_eq!(sandbox.run(Command::new(["python3", "hello.py"])).await?.stdout, b"hello\n");
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod access;
mod api;
#[doc(hidden)]
pub mod cli;
mod client;
mod cluster;
mod config;
mod crash;
mod daemon;
mod e2b;
mod egress;
mod error;
mod fence;
mod files;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use egress::fuzzing;
mod guest;
mod heap;
mod home;
mod ids;
mod job;
mod keys;
mod locks;
mod mcp;
mod monitor;
mod pool;
mod procfs;
mod sandbox;
mod snapshot;
mod socket;
mod spawn;
mod store;
mod supervisor;
mod template;
mod text;
mod units;
mod vmm;

pub use client::{
    Change, ChangeKind, Client, Command, Event, Exit, FileInfo, FileKind, Files, Input, Output, Process,
    Sandbox, SandboxOptions, Watcher,
};
pub use error::{Error, ErrorKind};
