//! `forward`, to servers on the guest's own loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use airlock_tests::{DEADLINE, Running, Sandbox, noise};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(connections_are_independent_and_the_host_may_close_its_half_first).short(),
        test!(the_guest_may_close_its_half_first),
        test!(a_closed_port_ends_only_that_connection),
        test!(bad_and_busy_addresses_are_named),
    ]
}

/// Serves port 8000 with `handler`, a line of Python that has the connection as `self`.
fn serve(sandbox: &Sandbox, handler: &str) -> Running {
    let program = format!(
        "import socketserver as s
class Handler(s.StreamRequestHandler):
    def handle(self): {handler}
s.TCPServer.allow_reuse_address = True
server = s.ThreadingTCPServer(('127.0.0.1', 8000), Handler)
print('ready', flush=True)
server.serve_forever()"
    );
    let mut server = sandbox.python("", &program).start();
    assert_eq!(server.line(), "ready");
    server
}

fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream
}

fn read_all(mut stream: &TcpStream) -> Vec<u8> {
    let mut all = Vec::new();
    stream.read_to_end(&mut all).unwrap();
    all
}

fn connections_are_independent_and_the_host_may_close_its_half_first() {
    let sandbox = Sandbox::create("");
    let _server = serve(&sandbox, "self.wfile.write(self.rfile.read())");
    let mut forward = sandbox.airlock("forward").arg("0:8000").start();
    let address = forward.line();
    assert!(address.starts_with("127.0.0.1:"), "{address}");

    let streams = [(); 3].map(|()| connect(&address));
    let sent = [noise(1, 3 << 20), vec![], noise(2, 10)];
    for (mut stream, data) in streams.iter().zip(&sent) {
        stream.write_all(data).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
    }
    // The first reply stays unread while the others come.
    for (stream, data) in streams.iter().zip(&sent).rev() {
        assert!(read_all(stream) == *data);
    }
}

fn the_guest_may_close_its_half_first() {
    let sandbox = Sandbox::create("");
    let handler = "self.wfile.write(b'bye'); self.request.shutdown(1); print(self.rfile.read(), flush=True)";
    let mut server = serve(&sandbox, handler);
    let mut forward = sandbox.airlock("forward").arg("127.0.0.1:0:8000").start();
    let mut stream = connect(&forward.line());
    assert_eq!(read_all(&stream), b"bye");
    stream.write_all(b"last word").unwrap();
    drop(stream);
    assert_eq!(server.line(), "b'last word'");
}

fn a_closed_port_ends_only_that_connection() {
    let sandbox = Sandbox::create("");
    let mut forward = sandbox.airlock("forward").arg("0:8000").start();
    let address = forward.line();
    let refused = connect(&address).read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(refused, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{refused:?}");
    let _server = serve(&sandbox, "self.wfile.write(b'open')");
    assert_eq!(read_all(&connect(&address)), b"open");
}

fn bad_and_busy_addresses_are_named() {
    let sandbox = Sandbox::create("");
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    sandbox.airlock("forward").arg(busy.local_addr().unwrap().port().to_string()).fails(125, "in use");
    sandbox.airlock("forward").arg("99999").fails(125, "99999");
    sandbox.home.airlock("forward nonesuch 0:8000").fails(125, "no sandbox");
}
