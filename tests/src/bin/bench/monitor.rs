//! QEMU's monitor, for what the peers do without a supervisor.

use std::fs::File;
use std::io::{BufRead, BufReader, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    pub fn at(folder: &Path) -> Self {
        let mut monitor = Self(BufReader::new(crate::bare::connect_blocking(folder, "qmp.sock")));
        monitor.run("qmp_capabilities", json!({}));
        monitor
    }

    pub fn run(&mut self, command: &str, arguments: Value) -> Value {
        let request = json!({"execute": command, "arguments": arguments}).to_string();
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        self.reply()
    }

    /// Skips the greeting and the events.
    fn reply(&mut self) -> Value {
        let mut messages =
            (&mut self.0).lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let reply =
            messages.find(|message| message.get("return").or(message.get("error")).is_some()).unwrap();
        reply.get("return").unwrap_or_else(|| panic!("{reply}")).clone()
    }

    pub fn migrate_to(&mut self, file: &File) {
        let request = json!({"execute": "getfd", "arguments": {"fdname": "state"}}).to_string();
        let files = [file.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(self.0.get_ref(), &[IoSlice::new(request.as_bytes())], &mut control, SendFlags::empty())
            .unwrap();
        self.reply();
        self.run("migrate", json!({"uri": "fd:state"}));
        loop {
            match self.run("query-migrate", json!({}))["status"].as_str() {
                Some("completed") => return,
                Some("failed") => panic!("QEMU could not save the guest"),
                _ => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }
}
