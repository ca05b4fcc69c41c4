//! E2B's HTTP API, as a thin adapter over the core. It is internal to Airlock.

mod admission;
mod advice;
mod app;
mod control;
mod envd;
mod failure;
mod ingress;
mod listen;
mod notes;
mod route;
mod server;
mod volume_content;
mod wire;

#[cfg(fuzzing)]
pub use self::envd::connect::take_message;
pub use self::listen::{Listener, Options};
