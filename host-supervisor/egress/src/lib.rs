//! The gateway, which every packet from a guest passes. Only this crate sees a secret's value.
//!
//! There is one [`Gateway`], an [`Egress`] for each sandbox, and a [`Network`] for each running VM.
//!
//! A packet goes from `network` to `stack`, which hands DNS to `dns` and each TCP connection to
//! `connection`. That asks `policy`, dials the server, and then either copies bytes or has `inspect`
//! check each HTTP request. Every verdict goes to [`audit`]. `share` keeps one sandbox from crowding out the rest.

pub mod audit;
mod ca;
mod connection;
mod dial;
mod dns;
mod download;
mod effective_policy;
mod egress;
mod flow;
#[cfg(fuzzing)]
pub mod fuzzing;
mod gateway;
mod http_client;
mod inspect;
pub mod names;
mod network;
mod owners;
mod policy;
mod prefixed_io;
mod profiles;
mod questions;
mod rate_limit;
mod rules;
pub mod secrets;
mod session;
mod settings;
mod share;
mod sniff;
mod stack;
mod suggest;
mod tcp;
#[cfg(test)]
mod tests;
mod upstream;

pub use self::dial::classify;
pub use self::download::download;
pub use self::egress::{Egress, RequestHook};
pub use self::gateway::Gateway;
pub use self::network::Network;
pub use self::policy::check_pull;
pub use self::policy::rule::host_name;
pub use self::questions::Question;
pub use self::rules::{Rules, RulesUpdate};
pub use self::secrets::SecretRecord;
pub use self::suggest::suggest;
