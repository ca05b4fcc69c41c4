//! The Rust client, and reflection on the supervisor's socket.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;

use airlock_client::{Command, ErrorKind, Event, Exit, Process, SandboxOptions};
use airlock_protocol::channel::Channel;
use airlock_tests::{Home, backend, block_on};
use tokio::net::UnixStream;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![test!(the_client_drives_a_sandbox_from_create_to_remove), test!(reflection_describes_the_service)]
}

async fn expect_output(process: &mut Process, text: &str) {
    let mut output = Vec::new();
    while output.len() < text.len() {
        let Event::Stdout(data) = process.next_event().await.unwrap() else { panic!("wanted {text:?}") };
        output.extend(data);
    }
    assert_eq!(String::from_utf8_lossy(&output), text);
}

fn the_client_drives_a_sandbox_from_create_to_remove() {
    let home = Home::fresh();
    home.configure(&format!("backend = {:?}", backend()));
    block_on(async {
        let client = home.client().await;
        let options =
            SandboxOptions::default().name("mine").label("by", "client").ttl(Duration::from_secs(3600));
        let sandbox = client.create(options).await.unwrap();
        assert_eq!(home.airlock("ls -q --label by=client").ok(), sandbox.id());

        let script = "stty -echo; stty size; read line; stty size; exec sleep 3600";
        let mut process = sandbox.spawn(Command::new(["sh", "-c", script]).terminal(10, 20)).await.unwrap();
        expect_output(&mut process, "10 20\r\n").await;
        process.resize(30, 40).await.unwrap();
        process.take_stdin().unwrap().write("\n").await.unwrap();
        expect_output(&mut process, "30 40\r\n").await;
        process.signal(15).await.unwrap();
        assert_eq!(process.next_event().await.unwrap(), Event::Exit(Exit::Signal(15)));

        sandbox.remove().await.unwrap();
        assert_eq!(client.sandbox("mine").await.unwrap_err().kind(), ErrorKind::NotFound);
    });
}

fn reflection_describes_the_service() {
    let home = Home::empty();
    home.airlock("ls").ok();
    // The home's path is too long for a socket's address.
    let folder = File::open(home.path()).unwrap();
    block_on(async {
        let socket = UnixStream::connect(format!("/proc/self/fd/{}/airlock.sock", folder.as_raw_fd())).await;
        let channel = Channel::over(socket.unwrap()).await.unwrap();
        let mut reflection = ServerReflectionClient::with_origin(channel, Channel::origin());
        let mut ask = async |request| {
            let request = ServerReflectionRequest { host: String::new(), message_request: Some(request) };
            let replies = reflection.server_reflection_info(tokio_stream::once(request)).await.unwrap();
            replies.into_inner().message().await.unwrap().unwrap().message_response.unwrap()
        };
        let MessageResponse::ListServicesResponse(list) =
            ask(MessageRequest::ListServices(String::new())).await
        else {
            panic!("no list")
        };
        assert!(list.service.iter().any(|service| service.name == "airlock.host.v1.Supervisor"));
        for symbol in ["airlock.host.v1.Supervisor", "airlock.guest.v1.Command"] {
            let reply = ask(MessageRequest::FileContainingSymbol(symbol.into())).await;
            assert!(matches!(reply, MessageResponse::FileDescriptorResponse(_)), "{symbol}");
        }
    });
}
