//! The gRPC API: a thin adapter over the core. Its caller is the operator.

mod advice;
mod console;
mod convert;
mod egress;
mod exposure;
mod follow;
mod nodes;
mod reply;
mod serve;
mod service;
mod templates;
mod transfer;
mod volumes;

pub use self::advice::advice;
pub use self::service::Api;
