//! A command's bytes and result arrive whole, whatever it does to its guest.

use airlock_client::{Command, Exit};
use airlock_tests::{Sandbox, block_on, eventually};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(exit_never_overtakes_output).slow(),
        test!(bytes_pass_unchanged).short(),
        test!(a_background_child_lives_on_and_is_not_waited_for),
        test!(a_timeout_keeps_the_output_and_ends_the_whole_tree),
        test!(stdin_ends_at_once_if_none_is_given),
        test!(large_input_is_read_whole_or_left_without_a_hang),
        test!(a_stopped_reader_holds_back_only_its_own_process),
        test!(a_slow_reader_loses_nothing),
        test!(exhausted_memory_is_named_and_the_agent_lives),
        test!(the_agent_outlives_a_fork_bomb),
        test!(the_agent_outlives_a_kill_of_everything),
    ]
}

fn exit_never_overtakes_output() {
    let sandbox = Sandbox::create("");
    // In batches, since each has a deadline of its own.
    for _ in 0..10 {
        block_on(async {
            let client = sandbox.client().await;
            for _ in 0..100 {
                let output = client.run(Command::new(["echo", "hi"])).await.unwrap();
                assert_eq!((output.exit, &output.stdout[..]), (Exit::Code(0), &b"hi\n"[..]));
            }
        });
    }
}

fn bytes_pass_unchanged() {
    let sandbox = Sandbox::create("");
    assert_eq!(sandbox.sh(r"printf '\342'; sleep 0.3; printf '\202\254'"), "€");
    assert_eq!(sandbox.exec("", r"printf '\377\376\0\r\n'").run().stdout, b"\xff\xfe\0\r\n");
    let every_byte: Vec<u8> = (0..=255).collect();
    assert_eq!(sandbox.exec("-i", "cat").input(every_byte.clone()).run().stdout, every_byte);
}

fn a_background_child_lives_on_and_is_not_waited_for() {
    let sandbox = Sandbox::create("");
    assert_eq!(sandbox.sh("sleep 60 & echo up"), "up");
    sandbox.until("pgrep -x sleep");
}

fn a_timeout_keeps_the_output_and_ends_the_whole_tree() {
    let sandbox = Sandbox::create("");
    // A cold shell might not print within the timeout.
    sandbox.sh("setsid sleep 0");
    for script in ["printf part; sleep 60; echo late", "printf part; setsid sleep 60 & sleep 60; echo late"] {
        assert_eq!(sandbox.exec("--timeout 2s", script).fails(124, "timed out").text(), "part");
        sandbox.airlock("exec").words("-- pgrep -x sleep|sh|setsid").fails(1, "");
    }
}

fn stdin_ends_at_once_if_none_is_given() {
    let sandbox = Sandbox::create("");
    let mut cat = sandbox.airlock("exec").arg("cat").start();
    eventually("cat's end, with our own stdin still open", || !cat.is_running());
    assert_eq!(cat.finish().ok(), "");
}

fn large_input_is_read_whole_or_left_without_a_hang() {
    let sandbox = Sandbox::create("");
    assert_eq!(sandbox.exec("-i", "wc -c").input(vec![b'x'; 48 << 20]).ok(), "50331648");
    assert_eq!(sandbox.exec("-i", "head -c1").input(vec![b'x'; 48 << 20]).ok(), "x");
}

/// How much the process had written when it stopped getting further.
fn written_at_stall(sandbox: &Sandbox, pid: &str) -> u64 {
    let mut last = 0;
    eventually("a stall", || {
        let now = sandbox.sh(&format!("sed -n 's/^wchar: //p' /proc/{pid}/io")).parse().unwrap();
        std::mem::replace(&mut last, now) == now && now >= 512 << 10
    });
    last
}

fn a_stopped_reader_holds_back_only_its_own_process() {
    let sandbox = Sandbox::create("");
    let mut yes = sandbox.exec("", "echo $$; exec yes").start();
    let pid = yes.line();
    written_at_stall(&sandbox, &pid);
    assert_eq!(sandbox.sh("head -c 4M /dev/zero").len(), 4 << 20);
    sandbox.airlock("stats").ok();
    // Guest and host together can't hold more than was written.
    let written = written_at_stall(&sandbox, &pid);
    assert!(written < 2 << 20, "{written}");
    sandbox.airlock("kill").arg(&pid).ok();
    yes.finish().fails(137, "");
}

fn a_slow_reader_loses_nothing() {
    let sandbox = Sandbox::create("");
    let mut seq = sandbox.exec("", "echo $$; exec seq 500000").start();
    written_at_stall(&sandbox, &seq.line());
    assert!(seq.finish().ok().lines().eq((1..=500_000).map(|number| number.to_string())));
}

/// Ends when the first child is killed. The others live on, and keep the memory full. Its code is locked
/// in memory, since nested emulation can take many minutes to evict and reread that before the kernel kills.
const MANY_SMALL: &str = r#"
import ctypes, os, time
assert ctypes.CDLL(None).mlockall(1) == 0
for _ in range(150):
    if not os.fork():
        held = b"x" * (4 << 20)
        time.sleep(3600)
os.wait()
"#;

fn exhausted_memory_is_named_and_the_agent_lives() {
    let sandbox = Sandbox::create("");
    let stderr = sandbox.python("", MANY_SMALL).run().stderr;
    assert!(stderr.contains("ran out of memory"), "{stderr}");
    assert_eq!(sandbox.sh("echo alive"), "alive");

    let hog = sandbox.exec("-d", "exec tail /dev/zero").ok();
    sandbox.airlock("attach --no-stdin").arg(&hog).fails(137, "ran out of memory");
    assert_eq!(sandbox.process(&hog)["state"], "out_of_memory");
}

fn the_agent_outlives_a_fork_bomb() {
    let sandbox = Sandbox::create("");
    let bomb = sandbox.airlock("exec -d").words("-- bash -c").arg("f() { f | f & }; f; exec sleep 3600").ok();
    // It may run into either limit first.
    let is_at_a_limit = "grep -qE '^(max|oom_kill) [1-9]' */pids.events */memory.events";
    sandbox.sh(&format!("cd /sys/fs/cgroup; until {is_at_a_limit}; do sleep 2; done"));
    assert_eq!(sandbox.sh("echo alive"), "alive");
    sandbox.airlock("kill").arg(&bomb).ok();
    sandbox.until("! pgrep -x bash");
}

fn the_agent_outlives_a_kill_of_everything() {
    let sandbox = Sandbox::create("");
    let bystander = sandbox.exec("-d", "exec sleep 3600").ok();
    sandbox.sh("kill -9 -1");
    assert_eq!(sandbox.sh("echo alive"), "alive");
    assert_eq!(sandbox.ended(&bystander)["state"], "signaled");
}
