//! Points at which a test can make the supervisor die, as `kill -9` would. docs/testing.md says how.

use std::sync::LazyLock;

use rustix::process::{Signal, getpid, kill_process};

pub fn point(name: &str) {
    static CHOSEN: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("AIRLOCK_CRASH_AT").ok());
    if CHOSEN.as_deref() == Some(name) {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}
