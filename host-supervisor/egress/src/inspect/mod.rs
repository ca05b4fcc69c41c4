//! Flows whose requests are read: the gateway terminates the guest's TLS, and opens its own to the server.
//!
//! Each of the guest's connections has one to the server, in the same version of HTTP.

mod exchange;
mod headers;
mod inject;
mod reply;
mod request_guard;
pub mod scrub;
mod serve;
pub mod sigv4;
pub mod stray_placeholder;
mod websocket;

pub use self::serve::{serve, serve_local};
