//! Airlock gives an AI agent root in a microVM of its own.
//!
//! This crate is the `airlock` binary, and it re-exports the client for its supervisor. A program that needs
//! only the client builds much sooner with the crate `airlock-client`, which has the same items.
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

pub use airlock_client::{
    Change, ChangeKind, Client, Command, Error, ErrorKind, Event, Exit, FileInfo, FileKind, Files, Input,
    Output, Process, Sandbox, SandboxOptions, Watcher,
};

#[doc(hidden)]
pub mod cli {
    /// The guest agent is handed down from here, so that an edit to it rebuilds no crate in between.
    pub fn main() -> std::process::ExitCode {
        airlock_cli::main(|home, replace| airlock_daemon::run(home, replace, airlock_rootfs_builder::AGENT))
    }
}
