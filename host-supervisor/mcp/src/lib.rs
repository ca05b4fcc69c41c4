//! `airlock mcp`: an MCP server on stdio, built on the client. Only the protocol goes to stdout.

mod clip;
mod commands;
mod files;
mod limits;
mod lines;
mod progress;
mod schema;
mod server;
mod session;
mod timeout;
mod tools;
mod workspace;

pub use self::limits::Limits;
pub use self::server::{Connect, serve};
