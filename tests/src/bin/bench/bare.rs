//! A VMM that restores a template's snapshot with nothing else: no supervisor, jail, cgroup or identity.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, Instant};

use airlock_protocol::channel::Channel;
use airlock_protocol::guest::guest_client::GuestClient;
use airlock_protocol::guest::{Command, Open, ToJob, Work, from_job, to_job, work};
use airlock_protocol::{CONTROL_PORT, handshake};
use airlock_tests::{Cmd, DEADLINE, Folder, Home, Running, Sandbox, on_firecracker};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio_stream::StreamExt;

use crate::report::timed;

pub struct Bare {
    /// Has the snapshot's files, and its image's.
    files: Folder,
    qemu_arguments: Vec<String>,
}

pub struct Vm {
    pub process: Running,
    _folder: Folder,
}

/// A sandbox's own arguments, with paths in place of the descriptors that it was handed.
fn with_paths(vmm: u32) -> Vec<String> {
    let line = fs::read_to_string(format!("/proc/{vmm}/cmdline")).unwrap();
    let mut given = line.split_terminator('\0').skip(1);
    let mut arguments = Vec::new();
    while let Some(word) = given.next() {
        let paths = [
            ("fdset/0", "null"),
            ("/dev/fdset/1", "image"),
            ("/dev/fdset/2", "disk"),
            ("/dev/stdin", "memory"),
        ];
        match word.strip_prefix("socket,id=").and_then(|rest| rest.split_once(',')) {
            _ if word == "-add-fd" || word == "-incoming" => drop(given.next()),
            Some((name, _)) => {
                arguments.push(format!("socket,id={name},path={name}.sock,server=on,wait=off"))
            }
            None => arguments
                .push(paths.iter().fold(word.into(), |word: String, (old, new)| word.replace(old, new))),
        }
    }
    arguments
}

/// By way of its folder's descriptor, since the path may be too long for an address.
pub fn connect_blocking(folder: &Path, name: &str) -> std::os::unix::net::UnixStream {
    let folder = fs::File::open(folder).unwrap();
    let path = format!("/proc/self/fd/{}/{name}", std::os::fd::AsRawFd::as_raw_fd(&folder));
    let start = Instant::now();
    loop {
        match std::os::unix::net::UnixStream::connect(&path) {
            Ok(socket) => return socket,
            Err(error) if start.elapsed() > DEADLINE => panic!("{name}: {error}"),
            Err(_) => std::thread::sleep(Duration::from_micros(500)),
        }
    }
}

pub fn connect(folder: &Folder, name: &str) -> UnixStream {
    let socket = connect_blocking(&folder.join(""), name);
    socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)).unwrap()
}

impl Bare {
    /// The home must have one template, at one size.
    pub fn like_a_sandbox_of(home: &Home) -> Self {
        let sandbox = Sandbox::create_in(home, "");
        let files = Folder::with("");
        let only = |folder: &str| home.path().join(folder).join(&home.entries(folder)[0]);
        // QEMU opens the memory for writing, though it never writes.
        files
            .inside(
                Cmd::new("cp").words("--sparse=always --no-preserve=mode -rT").arg(only("boots")).arg("."),
            )
            .ok();
        symlink(only("images").join("root.erofs"), files.join("image")).unwrap();
        Self { files, qemu_arguments: with_paths(sandbox.vmm_pid()) }
    }

    /// A new folder with all that a VM needs.
    pub fn folder(&self) -> Folder {
        let folder = Folder::with("");
        ["memory", "state", "image"]
            .iter()
            .for_each(|name| symlink(self.files.join(name), folder.join(name)).unwrap());
        folder.inside(Cmd::new("cp").arg("--sparse=always").arg(self.files.join("disk")).arg("disk")).ok();
        folder
    }

    pub fn qemu(&self) -> Cmd {
        self.qemu_arguments.iter().fold(Cmd::new("qemu-system-x86_64"), Cmd::arg)
    }

    /// The disk's copy is not counted.
    pub fn restore_and_exec(&self) -> (Duration, Vm) {
        self.restore_and_exec_in(self.folder())
    }

    pub fn restore_and_exec_in(&self, folder: Folder) -> (Duration, Vm) {
        let runtime = crate::driver::runtime();
        let restore = async {
            let (process, agent) = if on_firecracker() {
                let process =
                    folder.inside(Cmd::new("firecracker").words("--api-sock api.sock --level Error")).start();
                load(&folder).await;
                (
                    process,
                    Channel::over(
                        handshake::vsock(connect(&folder, "vsock.sock"), CONTROL_PORT).await.unwrap(),
                    )
                    .await,
                )
            } else {
                let mut process = folder.inside(self.qemu().words("-incoming fd:0")).start();
                process.send(fs::read(folder.join("state")).unwrap());
                process.stdin = None;
                (
                    process,
                    Channel::over(handshake::serial(connect(&folder, "control.sock"), 1).await.unwrap())
                        .await,
                )
            };
            run(&agent.unwrap(), &["true"]).await;
            process
        };
        let (time, process) = timed(|| runtime.block_on(restore));
        (time, Vm { process, _folder: folder })
    }
}

async fn load(folder: &Folder) {
    let body = r#"{"snapshot_path": "state", "mem_backend": {"backend_type": "File", "backend_path": "memory"}, "resume_vm": true}"#;
    let socket = TokioIo::new(connect(folder, "api.sock"));
    let (mut api, connection) = hyper::client::conn::http1::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let request = hyper::Request::put("/snapshot/load").body(Full::<bytes::Bytes>::from(body)).unwrap();
    assert!(api.send_request(request).await.unwrap().status().is_success());
}

/// Runs a command through the agent. It must succeed.
pub async fn run(agent: &Channel, argv: &[&str]) {
    let command =
        Command { argv: argv.iter().map(|word| word.as_bytes().into()).collect(), ..Command::default() };
    let work = Some(Work { kind: Some(work::Kind::Command(command)) });
    let job = Path::new("/proc/sys/kernel/random/uuid");
    let open =
        Open { job: fs::read_to_string(job).unwrap(), attachment: "bench".into(), work, ..Open::default() };
    let requests =
        tokio_stream::once(ToJob::from(to_job::Message::Open(open))).chain(tokio_stream::pending());
    let mut agent = GuestClient::with_origin(agent.clone(), Channel::origin());
    let mut events = agent.attach(requests).await.unwrap().into_inner();
    let mut said = Vec::new();
    loop {
        match events.message().await.unwrap().unwrap().message.unwrap() {
            from_job::Message::Output(output) => said.extend(output.data),
            from_job::Message::Done(done) => {
                return assert!(
                    done.exit.is_some_and(|exit| exit.code == 0),
                    "{done:?}: {}",
                    String::from_utf8_lossy(&said)
                );
            }
            _ => {}
        }
    }
}
