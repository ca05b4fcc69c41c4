use serde_json::Value;

use crate::{Cmd, Home, eventually};

/// A sandbox that is removed when dropped.
pub struct Sandbox {
    pub home: Home,
    pub id: String,
}

impl Sandbox {
    /// Creates a sandbox in the shared home.
    #[track_caller]
    pub fn create(flags: &str) -> Self {
        Self::create_in(&Home::shared(), flags)
    }

    #[track_caller]
    pub fn create_in(home: &Home, flags: &str) -> Self {
        Self { home: home.clone(), id: home.airlock("create").words(flags).ok() }
    }

    /// `airlock WORDS ID`
    pub fn airlock(&self, words: &str) -> Cmd {
        self.home.airlock(words).arg(&self.id)
    }

    /// `airlock exec FLAGS ID -- sh -c SCRIPT`
    pub fn exec(&self, flags: &str, script: &str) -> Cmd {
        self.airlock(&format!("exec {flags}")).words("-- sh -c").arg(script)
    }

    /// Asserts that the script succeeds, and returns its stdout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.exec("", script).ok()
    }

    pub fn python(&self, flags: &str, program: &str) -> Cmd {
        self.airlock(&format!("exec {flags}")).words("-- python3 -c").arg(program)
    }

    /// Writes and syncs a file whose every MiB differs, and prints the CRC of a sample of its pages.
    pub fn write_file(&self, path: &str, mib: u64) -> Cmd {
        let program = "
import os, sys, zlib
file, block, crc = open(sys.argv[1], 'wb'), bytearray(os.urandom(1 << 20)), 0
for number in range(int(sys.argv[2])):
    block[:4] = number.to_bytes(4)
    crc = zlib.crc32(block[::4099], crc)
    file.write(block)
file.flush()
os.fsync(file.fileno())
print(crc)";
        self.python("", program).arg(path).arg(mib.to_string()).within_minutes(30)
    }

    /// Returns what `write_file` printed, from the disk itself.
    #[track_caller]
    pub fn file_crc(&self, path: &str) -> String {
        let program = "
import mmap, os, sys, zlib
file, block, crc = os.open(sys.argv[1], os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 1 << 20), 0
while os.readv(file, [block]):
    crc = zlib.crc32(block[::4099], crc)
print(crc)";
        self.python("", program).arg(path).ok()
    }

    /// `airlock cp WORDS`, where `@` stands for `ID:`.
    pub fn cp(&self, words: &str) -> Cmd {
        self.home.airlock("cp").words(&words.replace('@', &format!("{}:", self.id)))
    }

    /// The row of `ps -a` for a process.
    #[track_caller]
    pub fn process(&self, id: &str) -> Value {
        let rows = self.airlock("ps -a --json").json();
        rows.as_array().unwrap().iter().find(|row| row["id"] == id).expect("the process is listed").clone()
    }

    /// Waits for a process to end, and returns its row.
    #[track_caller]
    pub fn ended(&self, id: &str) -> Value {
        eventually("the process's end", || self.process(id)["state"] != "running");
        self.process(id)
    }

    /// Waits until the script succeeds.
    #[track_caller]
    pub fn until(&self, script: &str) {
        eventually(script, || self.exec("", script).run().code == 0);
    }

    /// Opens the same sandbox through the Rust client.
    pub async fn client(&self) -> airlock_client::Sandbox {
        self.home.client().await.sandbox(&self.id).await.unwrap()
    }

    #[track_caller]
    pub fn inspect(&self) -> Value {
        self.airlock("inspect --json").json()
    }

    pub fn vmm_pid(&self) -> u32 {
        self.inspect()["vmm_pid"].as_u64().unwrap() as u32
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.airlock("rm").run();
    }
}
