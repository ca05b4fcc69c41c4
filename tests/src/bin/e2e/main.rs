//! End-to-end tests: the real binary, and real VMs on the back end that `AIRLOCK_BACKEND` names.
//!
//! `AIRLOCK_TEST_LANE` picks the tests: those that are `in_lane` of that name, or by default all others. Of those,
//! `plain` leaves out the slow ones, and `short` takes only a few.

mod agents;
mod api;
mod background;
mod block_store;
mod chaos;
mod checkpoints;
mod confinement;
mod console;
mod copy;
mod crashes;
mod damage;
mod e2b;
mod egress;
mod errors;
mod exports;
mod faults;
mod files;
mod forks;
mod full_disk;
mod history;
mod hosts;
mod limits;
mod links;
mod machine;
mod mcp;
mod operations;
mod pauses;
mod pool;
mod ports;
mod processes;
mod recovery;
mod rewind;
mod run;
mod sandboxes;
mod soak;
mod storage;
mod templates;
mod tenants;
mod terminal;
mod volumes;
mod vsock;
mod workspaces;

use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;

use airlock_tests::images::busybox;
use airlock_tests::{Home, backend, is_root};
use libtest_mimic::{Arguments, Trial};

pub struct Test {
    name: String,
    run: fn(),
    short: bool,
    slow: bool,
    /// This is empty unless the test is too long for the usual lanes.
    lane: &'static str,
    skip: Option<&'static str>,
}

impl Test {
    /// Adds the test to the short part of the Firecracker lane, which plain `scripts/test` runs.
    fn short(self) -> Self {
        Self { short: true, ..self }
    }

    /// Leaves the test out of plain `scripts/test`, which must stay under 45 minutes. The whole lanes still run it.
    fn slow(self) -> Self {
        Self { slow: true, ..self }
    }

    /// Runs the test only in that lane.
    fn in_lane(self, lane: &'static str) -> Self {
        Self { lane, ..self }
    }

    fn skip_if(self, condition: bool, reason: &'static str) -> Self {
        Self { skip: self.skip.or(condition.then_some(reason)), ..self }
    }

    fn needs_root(self) -> Self {
        self.skip_if(!is_root(), "needs root")
    }

    fn needs_busybox(self) -> Self {
        self.skip_if(busybox().is_none(), "needs a static busybox")
    }
}

#[macro_export]
macro_rules! test {
    ($function:ident) => {{
        let name = concat!(module_path!(), "::", stringify!($function)).trim_start_matches("e2e::").into();
        $crate::Test { name, run: $function, short: false, slow: false, lane: "", skip: None }
    }};
}

/// How long each test that passed took.
static SECONDS: Mutex<Vec<(u64, String)>> = Mutex::new(Vec::new());

/// These are the candidates for [`Test::slow`].
fn print_slow_tests() {
    let mut all = SECONDS.lock().unwrap();
    all.sort();
    for (seconds, name) in all.iter().rev().take_while(|(seconds, _)| *seconds >= 15) {
        println!("{seconds:5} s  {name}");
    }
}

fn main() -> ExitCode {
    let lane = std::env::var("AIRLOCK_TEST_LANE").unwrap_or_default();
    let modules = [
        // The longest test is among these, so they start first.
        hosts::tests(),
        machine::tests(),
        run::tests(),
        sandboxes::tests(),
        processes::tests(),
        background::tests(),
        terminal::tests(),
        files::tests(),
        copy::tests(),
        ports::tests(),
        api::tests(),
        soak::tests(),
        errors::tests(),
        confinement::tests(),
        links::tests(),
        vsock::tests(),
        templates::tests(),
        pauses::tests(),
        checkpoints::tests(),
        forks::tests(),
        exports::tests(),
        storage::tests(),
        block_store::tests(),
        damage::tests(),
        full_disk::tests(),
        recovery::tests(),
        crashes::tests(),
        egress::tests(),
        history::tests(),
        rewind::tests(),
        agents::tests(),
        workspaces::tests(),
        volumes::tests(),
        e2b::tests(),
        console::tests(),
        mcp::tests(),
        pool::tests(),
        limits::tests(),
        tenants::tests(),
        faults::tests(),
        operations::tests(),
        chaos::tests(),
    ];
    let tests = modules.into_iter().flatten().filter(|test| match &*lane {
        "short" => test.short,
        "plain" => test.lane.is_empty() && !test.slow,
        lane => test.lane == lane,
    });
    let trials = tests.map(|Test { name, run, skip, .. }| {
        let name = skip.map_or(name.clone(), |reason| format!("{name} (skipped: {reason})"));
        let trial = Trial::test(name.clone(), move || {
            let start = Instant::now();
            run();
            SECONDS.lock().unwrap().push((start.elapsed().as_secs(), name));
            Ok(())
        });
        trial.with_ignored_flag(skip.is_some())
    });
    let outcome = libtest_mimic::run(&Arguments::from_args(), trials.collect());
    Home::close_shared();
    print_slow_tests();
    println!(
        "{}: {} passed, {} failed, {} skipped",
        backend(),
        outcome.num_passed,
        outcome.num_failed,
        outcome.num_ignored
    );
    outcome.exit_code()
}
