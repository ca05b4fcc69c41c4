//! Secrets, which the gateway adds to a guest's requests. Values leave only by [`Secret::reveal`].

mod header_rule;
mod record;
mod registry;
mod seal;
mod secret;
mod source;

pub use self::header_rule::Filling;
pub use self::record::SecretRecord;
pub use self::registry::{NewSecret, Secrets};
pub use self::secret::{Revealed, Secret, placeholder};
pub use self::source::Source;
