//! Creates: beside a cold boot, from the pool, and beside a VMM that nothing supervises.

use std::time::Instant;

use airlock_tests::{Cmd, Home, Sandbox, on_firecracker};

use crate::bare::Bare;
use crate::driver::Driver;
use crate::report::{at_least, at_most, figure, samples, skipped, timed, times};
use crate::{cpus, is_native, rounds};

const SPACE_MS: f64 = 60.0;
/// Each client makes this many in one turn.
const SUSTAINED_CREATES: usize = 10;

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
    // The last miss would otherwise count too, and the pool would keep two spares.
    home.airlock("gc").ok();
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
}

/// As many clients as CPUs each do `work` for each of their inputs, without a rest. Returns the rate.
fn sustain<T: Send>(inputs: impl Fn() -> T, work: impl Fn(T) + Sync) -> f64 {
    let inputs: Vec<T> = (0..cpus()).map(|_| inputs()).collect();
    let start = Instant::now();
    std::thread::scope(|scope| inputs.into_iter().for_each(|input| drop(scope.spawn(|| work(input)))));
    (cpus() * SUSTAINED_CREATES) as f64 / start.elapsed().as_secs_f64()
}

pub fn sustained() {
    let unpooled = Home::fresh();
    let pooled = Home::pooled();
    let bare = Bare::like_a_sandbox_of(&unpooled);
    let create = |home: &Home| {
        let work = |driver: Driver| (0..SUSTAINED_CREATES).for_each(|_| _ = driver.create_and_exec());
        let rate = sustain(|| Driver::new(home), work);
        // This drains the pool, and leaves no work for the next turn.
        home.airlock("gc").ok();
        rate
    };
    let restore = || {
        let folders = || Vec::from_iter((0..SUSTAINED_CREATES).map(|_| bare.folder()));
        sustain(folders, |folders| {
            folders.into_iter().for_each(|folder| drop(bare.restore_and_exec_in(folder)))
        })
    };
    pooled.airlock("run -- true").ok();
    pooled.airlock("gc").ok();
    let rounds = [(); 5].map(|()| [create(&pooled), restore(), create(&unpooled)]);
    let measures = [
        "creates, execs and removals, with the pool drained",
        "the bare VMM's restores, execs and ends",
        "creates, execs and removals, with no pool",
    ];
    let [drained, floor, _] = [0, 1, 2].map(|at| samples(measures[at], "/s", rounds.map(|round| round[at])));
    let [hits, misses] = pooled.hits_and_misses();
    figure("hit rate, with the pool drained", "%", 100.0 * hits as f64 / (hits + misses) as f64);
    at_least("creates with the pool drained, to the bare VMM's", drained / floor, 0.9);
}

/// What all creates share must not keep a large host from 500 a second.
pub fn parts() {
    let program = std::env::current_exe().unwrap().with_file_name("bench-parts");
    if on_firecracker() || !program.exists() {
        return skipped("the parts of a create", "they run under `scripts/bench`");
    }
    let home = Home::fresh();
    home.configure("limits.memory = '1T'\n[quota.default]\nsandboxes = 1000\nmemory = '1T'\ndisk = '10T'");
    home.airlock("run -- true").ok();
    home.airlock("shutdown").ok();
    for line in Cmd::new(program).arg(home.path()).ok().lines() {
        let (part, rate) = line.split_once('\t').unwrap();
        let rate = rate.parse().unwrap();
        // The VMMs' own work grows with the CPUs, and is not shared.
        if part.ends_with("VMM") {
            figure(part, "/s", rate);
        } else {
            at_least(&format!("{part}, a second"), rate, 500.0);
        }
    }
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
