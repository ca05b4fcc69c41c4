//! Creates: beside a cold boot, from the pool, and beside a VMM that nothing supervises.

use std::time::{Duration, Instant};

use airlock_tests::{Home, Sandbox};

use crate::bare::Bare;
use crate::driver::Driver;
use crate::report::{at_most, figure, skipped, timed, times};
use crate::{cpus, is_native, rounds};

const SPACE_MS: f64 = 60.0;

pub fn beside_a_cold_boot() {
    let home = Home::fresh();
    let checkpoint = Sandbox::create_in(&home, "").checkpoint("");
    let boot_exec_and_remove = || {
        let booted = Sandbox { home: home.clone(), id: checkpoint.airlock("fork --cold").ok() };
        booted.airlock("exec").arg("true").ok();
    };
    let cold = times("cold boot, exec and remove, by the CLI", (0..3).map(|_| timed(boot_exec_and_remove).0));
    let run = || timed(|| home.airlock("run -- true").ok()).0;
    times("airlock run -- true, with no pool", (0..11).map(|_| run()));
    home.configure("[pool]");
    run();
    let pooled = (0..11).map(|_| {
        home.await_spares(1);
        run()
    });
    let pooled = times("airlock run -- true", pooled);
    at_most("a second run, to a cold boot", pooled / cold, 0.1);
}

pub fn from_the_pool() {
    let home = Home::pooled();
    let driver = Driver::new(&home);
    let running = driver.create();
    driver.execs(&running, 0);
    // The two are interleaved, so that a drift in the host's speed affects both, and each follows a rest.
    let round = |_| {
        home.await_spares(1);
        let exec = driver.exec(&running);
        (exec, driver.create_and_exec())
    };
    let rounds: Vec<_> = (0..rounds()).map(round).collect();
    let exec = times("exec in a running sandbox", rounds.iter().map(|round| round.0));
    let create = times("create from the pool (SPACE claims 60 ms)", rounds.iter().map(|round| round.1[0]));
    let both = times("create from the pool, and first exec", rounds.iter().map(|round| round.1[1]));
    let [hits, misses] = home.hits_and_misses();
    figure("hit rate, with a rest between creates", "%", 100.0 * hits as f64 / (hits + misses) as f64);
    let refill = home.metric("pool_refill_cpu_seconds_sum") / home.metric("pool_refill_cpu_seconds_count");
    figure("CPU for a refill", "ms", refill * 1000.0);
    at_most("create and first exec, to an exec", both / exec, 2.0);
    at_most("create, to an exec", create / exec, 1.0);
    if is_native() {
        at_most("create and first exec, in ms, beside SPACE's", both, SPACE_MS);
    } else {
        skipped("the comparison with SPACE's 60 ms", "it needs KVM");
    }
    driver.remove(&running);
    sustain(&home, "with the pool drained");
    home.configure("");
    home.await_spares(0);
    sustain(&home, "with no pool");
}

/// As many clients as CPUs create, exec and remove without a rest.
fn sustain(home: &Home, how: &str) {
    let before = home.hits_and_misses();
    let start = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..cpus() {
            scope.spawn(|| {
                let driver = Driver::new(home);
                while start.elapsed() < Duration::from_secs(15) {
                    driver.create_and_exec();
                }
            });
        }
    });
    let seconds = start.elapsed().as_secs_f64();
    let after = home.hits_and_misses();
    let [hits, misses] = [0, 1].map(|at| (after[at] - before[at]) as f64);
    figure(
        &format!("creates, each with an exec and a removal, {how}"),
        "a second",
        (hits + misses) / seconds,
    );
    figure(&format!("hit rate, {how}"), "%", 100.0 * hits / (hits + misses));
}

pub fn beside_the_bare_vmm() {
    let home = Home::fresh();
    let driver = Driver::new(&home);
    let bare = Bare::like_a_sandbox_of(&home);
    let rounds: Vec<_> =
        (0..rounds()).map(|_| [driver.create_and_exec()[1], bare.restore_and_exec().0]).collect();
    let ours = times("create and first exec, with no pool", rounds.iter().map(|round| round[0]));
    let floor = times("the bare VMM's restore, and the same exec", rounds.iter().map(|round| round[1]));
    at_most("create and first exec, to the bare VMM's", ours / floor, 1.25);
}
