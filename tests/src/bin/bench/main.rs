//! Benchmarks, on the back end that `AIRLOCK_BACKEND` names. Arguments pick them by name.

mod bare;
mod create;
mod density;
mod driver;
mod gateway;
mod images;
mod microsandbox;
mod monitor;
mod packages;
mod peer_guest;
mod peers;
mod project;
mod report;
mod scale;
mod snapshots;
mod storage;
mod turns;
mod volumes;
mod workspace;

use std::process::ExitCode;

use airlock_tests::{Home, backend, on_firecracker};

const BENCHMARKS: [(&str, fn()); 24] = [
    ("create-cold", create::beside_a_cold_boot),
    ("create-pool", create::from_the_pool),
    ("create-restore", create::beside_the_bare_vmm),
    ("create-sustained", create::sustained),
    ("create-parts", create::parts),
    ("microsandbox", microsandbox::bench),
    ("peers", peers::bench),
    ("project", project::bench),
    ("gateway", gateway::bench),
    ("gateway-share", gateway::share),
    ("forks", scale::forks),
    ("idle", scale::idle),
    ("density", density::bench),
    ("images-300mb", images::small),
    ("images-3gb", images::large),
    ("images-steps", images::steps),
    ("snapshots-memory", snapshots::memory),
    ("snapshots-disk", storage::disk),
    ("snapshots-rollback", storage::rollback),
    ("snapshots-series", storage::series),
    ("snapshots-io", storage::io),
    ("snapshots-depth", snapshots::depth),
    ("volumes", volumes::bench),
    ("workspace", workspace::bench),
];

fn main() -> ExitCode {
    let (flags, wanted): (Vec<String>, _) = std::env::args().skip(1).partition(|word| word == "--json");
    report::WANTS_JSON.store(!flags.is_empty(), std::sync::atomic::Ordering::Relaxed);
    if let Some(unknown) =
        wanted.iter().find(|wanted| !BENCHMARKS.iter().any(|(name, _)| picks(wanted, name)))
    {
        eprintln!("no benchmark {unknown:?}; there are {:?}", BENCHMARKS.map(|(name, _)| name));
        return ExitCode::from(2);
    }
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let cpu = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": ")).unwrap().1;
    let how = if is_native() { "hardware virtualisation" } else { "emulation" };
    report::line(format_args!("back end: {}, by {how}; host: {} x {cpu}", backend(), cpus()));
    let mut code = ExitCode::SUCCESS;
    for (name, bench) in BENCHMARKS {
        if wanted.is_empty() || wanted.iter().any(|wanted| picks(wanted, name)) {
            report::heading(name);
            if std::panic::catch_unwind(bench).is_err() {
                report::failed(name);
                code = ExitCode::FAILURE;
            }
        }
    }
    Home::close_shared();
    if !flags.is_empty() {
        let all = serde_json::json!({"backend": backend(), "by": how, "cpu": cpu, "cpus": cpus(), "rows": report::rows()});
        println!("{all:#}");
    }
    code
}

/// `snapshots` picks `snapshots-disk` and its like.
fn picks(wanted: &str, name: &str) -> bool {
    name == wanted || name.split('-').next() == Some(wanted)
}

fn cpus() -> usize {
    std::thread::available_parallelism().unwrap().into()
}

/// The lane's outer VM is an Airlock guest, and says so among its kernel's arguments.
fn is_native() -> bool {
    on_firecracker()
        && !std::fs::read_to_string("/proc/cmdline").unwrap().contains(airlock_protocol::TRANSPORT_PARAMETER)
}

/// How many times to measure a create.
fn rounds() -> usize {
    match (is_native(), on_firecracker()) {
        (true, _) => 1000,
        (false, true) => 15,
        (false, false) => 100,
    }
}
