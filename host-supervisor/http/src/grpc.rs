//! Serves gRPC on a Unix socket, to the supervisor's own user and root.

use std::pin::Pin;

use airlock_common::ids;
use airlock_protocol::{CHUNK, CONNECTION_WINDOW, STREAM_WINDOW};
use rustix::process::geteuid;
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::service::Routes;
use tonic::transport::{Error, Server};

/// The box keeps tonic's server in this crate, which is optimised more than its caller.
pub fn serve_grpc(
    listener: UnixListener,
    routes: Routes,
) -> Pin<Box<dyn Future<Output = Result<(), Error>> + Send>> {
    let clients = UnixListenerStream::new(listener).filter(|client| client.as_ref().map_or(true, is_owner));
    let mut server = Server::builder()
        .initial_connection_window_size(CONNECTION_WINDOW)
        .initial_stream_window_size(STREAM_WINDOW)
        .max_frame_size(CHUNK as u32)
        .trace_fn(|_| ids::request_span());
    Box::pin(server.add_routes(routes).serve_with_incoming(clients))
}

fn is_owner(peer: &UnixStream) -> bool {
    peer.peer_cred().is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid()))
}
