//! Secrets, which the gateway adds to a guest's requests. Values leave only by [`Secret::reveal`] and
//! [`Secrets::known_values`].

mod header_rule;
pub(crate) mod place;
mod record;
mod registry;
mod seal;
mod secret;
pub(crate) mod services;
mod source;
mod value;

pub use self::header_rule::Filling;
pub use self::record::SecretRecord;
pub use self::registry::{NewSecret, Secrets};
pub(crate) use self::secret::{NO_SOURCE, PLACEHOLDER_PREFIX};
pub use self::secret::{Revealed, Secret, placeholder};
pub use self::source::Source;
