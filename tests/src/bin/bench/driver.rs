//! Drives a supervisor through the Rust client, so that no figure includes starting a CLI.

use std::time::Duration;

use airlock_client::{Client, Command, Exit, Sandbox, SandboxOptions};
use airlock_tests::Home;
use tokio::runtime::Runtime;

use crate::report::timed;

pub struct Driver {
    pub client: Client,
    pub runtime: Runtime,
}

pub fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

pub async fn exec(sandbox: &Sandbox) {
    assert_eq!(sandbox.run(Command::new(["true"])).await.unwrap().exit, Exit::Code(0));
}

impl Driver {
    pub fn new(home: &Home) -> Self {
        let runtime = runtime();
        Self { client: runtime.block_on(home.client()), runtime }
    }

    pub fn create(&self) -> Sandbox {
        self.runtime.block_on(self.client.create(SandboxOptions::default())).unwrap()
    }

    pub fn exec(&self, sandbox: &Sandbox) -> Duration {
        timed(|| self.runtime.block_on(exec(sandbox))).0
    }

    /// After a few that are not counted.
    pub fn execs(&self, sandbox: &Sandbox, count: usize) -> Vec<Duration> {
        (0..count + 5).map(|_| self.exec(sandbox)).skip(5).collect()
    }

    pub fn remove(&self, sandbox: &Sandbox) {
        self.runtime.block_on(sandbox.remove()).unwrap();
    }

    /// The time to a new sandbox, and to its first command's result. Its removal is not counted.
    pub fn create_and_exec(&self) -> [Duration; 2] {
        let (created, sandbox) = timed(|| self.create());
        let ran = self.exec(&sandbox);
        self.remove(&sandbox);
        [created, created + ran]
    }
}
