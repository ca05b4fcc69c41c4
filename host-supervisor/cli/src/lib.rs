//! The command line. Only results go to stdout; progress and errors go to stderr.

mod agent;
mod args;
mod build_secret;
mod client;
mod console;
mod copy;
mod dispatch;
mod doctor;
mod egress;
mod egress_flags;
mod exec;
mod exit_code;
mod flags;
mod forward;
mod history;
mod mount_flag;
mod nodes;
mod print;
mod processes;
mod sandboxes;
mod secrets;
mod serve;
mod session;
mod snapshots;
mod ssh;
mod stdio;
mod storage;
mod supervisor;
mod templates;
mod terminal;
mod volumes;
mod workspace;
mod workspace_flags;

use std::process::ExitCode;

use airlock_common::error::Context;
use clap::Parser;

use self::args::{Action, Cli};
use self::dispatch::dispatch;
use self::exit_code::FAILED;
pub use self::supervisor::RunSupervisor;

/// Runs the command that this process's arguments name.
pub fn main(run_supervisor: RunSupervisor) -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(if usage.use_stderr() { FAILED } else { 0 });
        }
    };
    let mut builder = match cli.action {
        Action::Supervisor { .. } => {
            airlock_common::heap::set_limits();
            tokio::runtime::Builder::new_multi_thread()
        }
        // Starting a VM blocks in place.
        Action::Doctor { .. } => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let outcome = builder.enable_all().build().context("starting").and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(cli, run_supervisor));
        // A thread may be blocked on stdin for ever.
        runtime.shutdown_background();
        outcome
    });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        print::note(&error);
        exit_code::for_error(&error)
    }))
}
