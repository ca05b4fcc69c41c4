//! Terminates the guest's TCP connections, and presents each as a [`Stream`].

mod incoming;
mod outbox;
mod socket;
#[cfg(test)]
mod tests;

pub use self::incoming::{IncomingConnection, SocketTable};
pub use self::outbox::Outbox;
pub use self::socket::{LARGE_SEND_BUFFER_BYTES, SEND_BUFFER_BYTES, SOCKET_BYTES, Socket, Stream, Traffic};
