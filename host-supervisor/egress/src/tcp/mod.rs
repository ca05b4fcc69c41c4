//! Terminates the guest's TCP connections, and presents each as a [`Stream`].

mod incoming;
mod outbox;
mod socket;

pub use self::incoming::{IncomingConnection, SocketTable};
pub use self::outbox::Outbox;
pub use self::socket::{SOCKET_BYTES, Socket, Stream, Traffic};
