//! The supervisor's process: it joins the core to its cluster and its front ends. It is internal to Airlock.

mod grpc;
mod log;
mod monitor_http;
mod process;

pub use self::process::run;
