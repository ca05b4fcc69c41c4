//! A client for the few commands that Airlock sends over QMP, QEMU's monitor protocol.

use std::fs::File;
use std::io::{IoSlice, Seek};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::path::Path;

use airlock_common::error::{Context, Result, error};
use airlock_common::{ids, socket, text};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;

use crate::capture::read_state;

const MAX_REPLY_BYTES: u64 = 64 << 10;
const ERROR_CONTEXT: &str = "talking to QEMU";

/// Each variant serialises as its command's arguments. The braces make that `{}` and not `null`.
#[derive(Clone, Copy, Serialize)]
#[serde(untagged, rename_all_fields = "kebab-case")]
pub enum Request<'a> {
    QmpCapabilities {},
    QueryStatus {},
    Stop {},
    Cont {},
    BlockResize {
        device: &'a str,
        size: u64,
    },
    QueryBlock {},
    BlockdevAdd {
        driver: &'a str,
        node_name: &'a str,
        filename: &'a str,
        read_only: bool,
        locking: &'a str,
        drop_cache: bool,
    },
    QomSet {
        path: &'a str,
        property: &'a str,
        value: &'a str,
    },
    AddFd {},
    RemoveFd {
        fdset_id: u64,
    },
    XenSaveDevicesState {
        filename: &'a str,
        live: bool,
    },
}

#[derive(Serialize)]
struct Envelope<'a> {
    execute: &'static str,
    arguments: Request<'a>,
    id: &'a str,
}

impl Request<'_> {
    fn name(self) -> &'static str {
        match self {
            Self::QmpCapabilities {} => "qmp_capabilities",
            Self::QueryStatus {} => "query-status",
            Self::Stop {} => "stop",
            Self::Cont {} => "cont",
            Self::BlockResize { .. } => "block_resize",
            Self::QueryBlock {} => "query-block",
            Self::BlockdevAdd { .. } => "blockdev-add",
            Self::QomSet { .. } => "qom-set",
            Self::AddFd {} => "add-fd",
            Self::RemoveFd { .. } => "remove-fd",
            Self::XenSaveDevicesState { .. } => "xen-save-devices-state",
        }
    }

    fn to_line(self, id: &str) -> Result<String> {
        let envelope = Envelope { execute: self.name(), arguments: self, id };
        Ok(serde_json::to_string(&envelope).context(ERROR_CONTEXT)? + "\n")
    }
}

pub struct Qmp(BufReader<UnixStream>);

impl Qmp {
    pub async fn connect(path: &Path) -> Result<Self> {
        let mut qmp = Self(BufReader::new(socket::connect(path).await.context(ERROR_CONTEXT)?));
        qmp.run(Request::QmpCapabilities {}).await?;
        Ok(qmp)
    }

    pub async fn run(&mut self, request: Request<'_>) -> Result<Value> {
        self.execute(request, None).await
    }

    /// Passes a file to QEMU, and returns the number under which it is in /dev/fdset.
    pub async fn add_fd(&mut self, file: &File) -> Result<u64> {
        let added = self.execute(Request::AddFd {}, Some(file)).await?;
        added["fdset-id"].as_u64().ok_or("add-fd returned no set").context(ERROR_CONTEXT)
    }

    /// Returns the state of the CPUs and devices, without RAM, in the form that `-incoming` loads.
    pub async fn device_state(&mut self) -> Result<Vec<u8>> {
        let mut state = File::from(memfd_create("state", MemfdFlags::CLOEXEC).context(ERROR_CONTEXT)?);
        // QEMU takes a descriptor from a set only if its access mode is the one that it wants.
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&state));
        let writer = File::options().write(true).open(path).context(ERROR_CONTEXT)?;
        let fdset_id = self.add_fd(&writer).await?;
        let filename = format!("/dev/fdset/{fdset_id}");
        let saved = self.run(Request::XenSaveDevicesState { filename: &filename, live: false }).await;
        self.run(Request::RemoveFd { fdset_id }).await?;
        saved?;
        state.rewind().and_then(|()| read_state(state)).context("reading QEMU's state")
    }

    async fn execute(&mut self, request: Request<'_>, file: Option<&File>) -> Result<Value> {
        // The id distinguishes our reply from events, and from replies meant for a supervisor that died.
        let id = ids::new();
        self.send(&request.to_line(&id)?, file).await?;
        loop {
            let mut line = Vec::new();
            (&mut self.0).take(MAX_REPLY_BYTES).read_until(b'\n', &mut line).await.context(ERROR_CONTEXT)?;
            let mut reply: Value = serde_json::from_slice(&line).context(ERROR_CONTEXT)?;
            if reply["id"] != id {
                continue;
            }
            return match reply["error"]["desc"].as_str() {
                Some(reason) => {
                    Err(error!(Other, "QEMU refused {}: {}", request.name(), text::line(reason.as_bytes())))
                }
                None => Ok(reply["return"].take()),
            };
        }
    }

    async fn send(&mut self, line: &str, file: Option<&File>) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let fds: Vec<_> = file.iter().map(AsFd::as_fd).collect();
        let stream = self.0.get_ref();
        let send = || {
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !fds.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(&fds));
            }
            // A Unix socket takes a message this short whole, or not at all.
            Ok(sendmsg(stream, &[IoSlice::new(line.as_bytes())], &mut control, SendFlags::NOSIGNAL)?)
        };
        stream.async_io(tokio::io::Interest::WRITABLE, send).await.map(drop).context(ERROR_CONTEXT)
    }
}

#[test]
fn requests_have_qmps_names_and_arguments() {
    let save = Request::XenSaveDevicesState { filename: "/dev/fdset/3", live: false };
    for (request, name, arguments) in [
        (Request::QmpCapabilities {}, "qmp_capabilities", "{}"),
        (Request::QueryStatus {}, "query-status", "{}"),
        (Request::Stop {}, "stop", "{}"),
        (Request::Cont {}, "cont", "{}"),
        (Request::AddFd {}, "add-fd", "{}"),
        (Request::RemoveFd { fdset_id: 3 }, "remove-fd", r#"{"fdset-id":3}"#),
        (save, "xen-save-devices-state", r#"{"filename":"/dev/fdset/3","live":false}"#),
    ] {
        let expected = format!(r#"{{"execute":"{name}","arguments":{arguments},"id":"a"}}"#);
        assert_eq!(request.to_line("a").unwrap(), expected + "\n");
    }
}
