//! A Python process in a guest that holds a count and a random token, and nowhere but in its memory.

use crate::Sandbox;

const PROGRAM: &str = "
import os
token, count = os.urandom(16).hex(), 0
while True:
    with open('/dev/shm/ask') as ask:
        count += int(ask.read())
    with open('/dev/shm/answer', 'w') as answer:
        print(token, count, file=answer)
";

pub struct Counter {
    token: String,
}

impl Counter {
    /// Starts the process, with a count of 0.
    #[track_caller]
    pub fn start(sandbox: &Sandbox) -> Self {
        sandbox.sh("mkfifo /dev/shm/ask /dev/shm/answer");
        sandbox.python("-d", PROGRAM).ok();
        Self { token: ask(sandbox, 0).0 }
    }

    /// Returns the new count. The process in `sandbox` must be the one that was started, or a copy of it.
    #[track_caller]
    pub fn add(&self, sandbox: &Sandbox, amount: usize) -> usize {
        let (token, count) = ask(sandbox, amount);
        assert_eq!(token, self.token);
        count
    }
}

#[track_caller]
fn ask(sandbox: &Sandbox, amount: usize) -> (String, usize) {
    let script = format!("cd /dev/shm; test -p ask && echo {amount} >ask && read all <answer && echo $all");
    let answer = sandbox.exec("--timeout 2m", &script).ok();
    let (token, count) = answer.split_once(' ').unwrap();
    (token.into(), count.parse().unwrap())
}
