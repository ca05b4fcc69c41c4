//! Many sandboxes: a wide fork, and what idle ones cost.

use std::time::Duration;

use airlock_tests::{Home, on_firecracker};

use crate::bare::Bare;
use crate::driver::{Driver, exec};
use crate::report::{at_most, figure, timed, times};
use crate::rounds;

const CHILDREN: u32 = 16;
const FEW: usize = 10;
const MANY: usize = 100;

fn roomy_home() -> Home {
    let home = Home::fresh();
    home.configure("limits.memory = '1T'");
    home
}

pub fn forks() {
    let home = roomy_home();
    let driver = Driver::new(&home);
    let Driver { client, runtime } = &driver;
    let source = driver.create();
    let to_last_exec = |making: Vec<_>| {
        let tasks: tokio::task::JoinSet<airlock_client::Sandbox> = making.into_iter().collect();
        tasks.join_all()
    };
    let round = |_| {
        driver.exec(&source);
        let forking = async {
            let children = source.fork(CHILDREN).await.unwrap().into_iter();
            to_last_exec(children.map(|child| first_exec(client.clone(), Some(child))).collect()).await
        };
        let creating =
            async { to_last_exec((0..CHILDREN).map(|_| first_exec(client.clone(), None)).collect()).await };
        let (forked, children) = timed(|| runtime.block_on(forking));
        children.iter().for_each(|child| driver.remove(child));
        let (checkpointed, checkpoint) = timed(|| runtime.block_on(source.checkpoint()).unwrap());
        runtime.block_on(client.remove_checkpoint(&checkpoint)).unwrap();
        let (created, sandboxes) = timed(|| runtime.block_on(creating));
        sandboxes.iter().for_each(|sandbox| driver.remove(sandbox));
        [forked, checkpointed, created]
    };
    let rounds: Vec<_> = (0..3).map(round).collect();
    let measures = [
        "16 forks, to the last first exec",
        "one checkpoint",
        "16 creates at once with no pool, to the last first exec",
    ];
    let [forked, checkpointed, created] =
        [0, 1, 2].map(|at| times(measures[at], rounds.iter().map(|round| round[at])));
    at_most("16 forks, to a checkpoint and 16 creates", forked / (checkpointed + created), 1.5);
}

/// In a new sandbox, unless one is given.
async fn first_exec(
    client: airlock_client::Client,
    given: Option<airlock_client::Sandbox>,
) -> airlock_client::Sandbox {
    let sandbox = match given {
        Some(sandbox) => sandbox,
        None => client.create(Default::default()).await.unwrap(),
    };
    exec(&sandbox).await;
    sandbox
}

fn pss_mib(pids: impl IntoIterator<Item = u32>) -> f64 {
    let kib = |pid| {
        let totals = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
        totals
            .lines()
            .find_map(|line| line.strip_prefix("Pss:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok())
            .unwrap()
    };
    pids.into_iter().map(kib).sum::<f64>() / 1024.0
}

/// Long enough for a guest to report its free pages.
fn settle() {
    std::thread::sleep(Duration::from_secs(3));
}

pub fn idle() {
    let home = roomy_home();
    let driver = Driver::new(&home);
    let supervisor = home.supervisor_pid();
    let mut idle = Vec::new();
    let [few, many] = [FEW, MANY].map(|count| {
        while idle.len() < count {
            idle.push(driver.create());
            driver.exec(idle.last().unwrap());
        }
        settle();
        let memory = [pss_mib(home.vmm_pids()), pss_mib([supervisor])];
        let creates = (0..rounds().min(30)).map(|_| driver.create_and_exec()[1]);
        let create = times(&format!("create and first exec with no pool, beside {count} idle"), creates);
        let exec = times(&format!("exec, beside {count} idle"), driver.execs(&idle[count - 1], rounds()));
        [memory[0], memory[1], create, exec]
    });
    idle.iter().for_each(|sandbox| driver.remove(sandbox));
    let [vmm, supervisor] = [0, 1].map(|at| (many[at] - few[at]) / (MANY - FEW) as f64);
    let ours =
        figure("PSS that each further idle sandbox adds, with the supervisor's", "MiB", vmm + supervisor);

    let bare = Bare::like_a_sandbox_of(&home);
    let mut vms = Vec::new();
    let [fewer, more] = [FEW, 2 * FEW].map(|count| {
        vms.resize_with(count, || bare.restore_and_exec().1);
        settle();
        pss_mib(vms.iter().map(|vm| vm.process.pid()))
    });
    let floor = figure("PSS that each further bare VMM adds", "MiB", (more - fewer) / FEW as f64);
    if on_firecracker() {
        at_most("an idle sandbox's MiB", ours, 8.0);
    } else {
        at_most("an idle sandbox's memory, to the bare VMM's", ours / floor, 1.25);
    }
    at_most("the supervisor's MiB for each sandbox", supervisor, 1.0);
    at_most("create and first exec beside 100, to beside 10", many[2] / few[2], 1.5);
    at_most("exec beside 100, to beside 10", many[3] / few[3], 1.5);
}
