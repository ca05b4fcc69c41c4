//! The warm pool. The shared home has one too, so most other tests run in pooled sandboxes.

use std::collections::HashSet;

use airlock_tests::{Home, Sandbox, eventually, signal, status_field};
use rustix::process::Signal;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(pooled_sandboxes_are_new_and_their_own).short(),
        test!(a_bad_spare_costs_no_error),
        test!(the_pool_follows_demand_under_its_cap_and_shrinks_to_nothing),
        test!(a_template_that_the_config_keeps_warm_serves_the_first_create),
    ]
}

fn pooled_sandboxes_are_new_and_their_own() {
    let home = Home::pooled();
    let mut sandboxes = vec![Sandbox::create_in(&home, "")];
    for index in 0..3 {
        home.await_spares(1);
        let spares = home.vmm_pids();
        let sandbox = Sandbox::create_in(&home, &format!("-e INDEX={index}"));
        assert!(spares.contains(&sandbox.vmm_pid()));
        assert_eq!(sandbox.airlock("ps -a --json").ok(), "[]");
        assert_eq!(
            sandbox.sh("echo $INDEX $(hostname) $(ls /mark* 2>/dev/null)"),
            format!("{index} {}", sandbox.id)
        );
        sandbox.sh("touch /mark; grep -q $(hostname) /etc/hosts");
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let guest = sandbox.sh("date +%s");
        assert!(guest.parse::<u64>().unwrap() + 2 >= now, "the clock is behind");
        sandbox.exec("", "curl -sS http://denied.test/").fails(6, "");
        assert!(sandbox.airlock("egress log").ok().contains("denied.test"));
        sandboxes.push(sandbox);
    }
    assert_eq!(home.hits_and_misses(), [3, 1]);
    let script = "cat /etc/machine-id; head -c 16 /dev/urandom | base64";
    let drawn: Vec<String> = sandboxes.iter().map(|sandbox| sandbox.sh(script)).collect();
    assert_eq!(drawn.iter().flat_map(|lines| lines.lines()).collect::<HashSet<_>>().len(), 8, "{drawn:?}");
    let uids: HashSet<_> = sandboxes.iter().map(|sandbox| status_field(sandbox.vmm_pid(), "Uid")).collect();
    assert!(uids.len() == 4 || !airlock_tests::is_root());

    let last = sandboxes.pop().unwrap();
    let [child] = last.fork();
    assert_eq!(child.sh("ls /mark; hostname"), format!("/mark\n{}", child.id));
}

fn a_bad_spare_costs_no_error() {
    let home = Home::pooled();
    drop(Sandbox::create_in(&home, ""));
    for harm in [Signal::KILL, Signal::STOP] {
        home.await_spares(1);
        eventually("the last sandbox's end", || home.vmm_pids().len() == 1);
        signal(home.vmm_pids()[0], harm);
        assert_eq!(Sandbox::create_in(&home, "").sh("echo hi"), "hi");
    }
    assert_eq!(home.hits_and_misses(), [0, 3]);
    home.await_spares(1);
    home.kill_supervisor();
    home.assert_no_orphans("after a supervisor with a spare died");
    assert_eq!(home.entries("spares"), [""; 0]);
}

fn the_pool_follows_demand_under_its_cap_and_shrinks_to_nothing() {
    let home = Home::fresh();
    home.configure("[pool]\nspares = 2");
    let creates = [(); 4].map(|()| home.airlock("run -- true").start());
    creates.into_iter().for_each(|create| drop(create.finish().ok()));
    home.await_spares(2);

    let both = home.metric("pool_memory_bytes");
    home.configure(&format!("[pool]\nmemory = {}", both - 1.0));
    home.await_spares(1);
    home.configure("[pool]\nidle = '1s'");
    eventually("an empty pool", || home.entries("spares").is_empty());
    home.assert_no_orphans("with the pool idle");
}

fn a_template_that_the_config_keeps_warm_serves_the_first_create() {
    let home = Home::fresh();
    home.configure("[pool]\nidle = '1s'\nwarm = { base = 3, mistyped = 1 }");
    home.await_spares(3);
    assert_eq!(home.airlock("run -- echo hi").ok(), "hi");
    assert_eq!(home.hits_and_misses(), [1, 0]);
    let log = std::fs::read_to_string(home.path().join("supervisor.log")).unwrap();
    assert!(
        log.lines().any(|line| line.contains("warm can't be kept") && line.contains("mistyped")),
        "{log}"
    );

    home.airlock("gc").ok();
    home.await_spares(3);
    home.configure("[pool]");
    home.await_spares(0);
}
