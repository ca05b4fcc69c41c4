//! The names and numbers that E2B's SDKs use, and where a request carries them.

pub use airlock_http::{authority, header};

/// This is the newest that SDKs look for, so it opens every feature.
pub const ENVD_VERSION: &str = "0.6.4";
pub const ENVD_PORT: u16 = 49983;
pub const INTERPRETER_PORT: u16 = 49999;
pub const API_KEY: &str = "x-api-key";
pub const ACCESS_TOKEN: &str = "x-access-token";
pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
pub const SANDBOX_ID: &str = "e2b-sandbox-id";
pub const SANDBOX_PORT: &str = "e2b-sandbox-port";

pub const FILES_ROUTE: &str = "/files";
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";

/// This is the purpose of the bearer token that opens one volume's contents.
pub const VOLUME_TOKEN: &str = "volume";
