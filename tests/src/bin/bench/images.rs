//! From an image in a registry to a root file system, beside skopeo, umoci and `mke2fs -d`; and a build's steps.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter};
use std::process::Stdio;
use std::time::{Duration, Instant};

use airlock_tests::images::{Layout, Registry, skopeo_copy, standalone};
use airlock_tests::{Cmd, Folder, Home, binary};

use crate::driver::Driver;
use crate::report::{self, timed};

const MB: usize = 1_000_000;
/// Both sizes have these, as a distribution would. The rest is in a few large files.
const SMALL_FILES: usize = 10_000;
const SMALL_SIZE: usize = 10_000;
const LARGE_FILES: usize = 4;
const ROUNDS: usize = 3;
const STEPS: usize = 20;
const STEP_ROUNDS: usize = 5;

pub fn small() {
    compare(300 * MB);
}

pub fn large() {
    compare(3000 * MB);
}

/// What each further `RUN true` adds to a build on `base`. Builds and creates take turns, so that a drift in the
/// host's speed affects both.
pub fn steps() {
    let home = Home::fresh();
    let driver = Driver::new(&home);
    driver.create_and_exec();
    let context = Folder::with("");
    // The first step pays for the boot, and the last only marks the end of the one before it.
    fs::write(context.join("Dockerfile"), format!("FROM base\n{}", "RUN true\n".repeat(STEPS + 2))).unwrap();
    let mut creates = Vec::new();
    let rounds = [(); STEP_ROUNDS].map(|()| {
        creates.extend((0..STEPS / 4).map(|_| driver.create_and_exec()[0]));
        let starts = step_starts(context.inside(home.airlock("template build steps . --no-cache")));
        assert_eq!(starts.len(), STEPS + 2);
        [starts[1] - starts[0], (starts[STEPS + 1] - starts[1]) / STEPS as u32]
    });
    report::times("a build's first RUN true, with its boot", rounds.iter().map(|round| round[0]));
    let step = report::times(
        &format!("each further RUN true, as a mean of {STEPS}"),
        rounds.iter().map(|round| round[1]),
    );
    let create = report::times("create with no pool", creates);
    report::at_most("a RUN true, to a create with no pool", step / create, 2.0);
}

/// When the build announced each of its steps.
fn step_starts(mut build: Cmd) -> Vec<Instant> {
    let mut running = build.command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(running.stderr.take().unwrap()).lines().map(Result::unwrap);
    let starts = lines.filter(|line| line.ends_with("RUN true")).map(|_| Instant::now()).collect();
    assert!(running.wait().unwrap().success());
    starts
}

/// Pushes an image whose files are pieces of a real program, so that they compress as real files do.
fn push(registry: &Registry, bytes: usize) -> String {
    let work = Folder::with("");
    let program = fs::read(binary()).unwrap();
    let mut layout = Layout::new(work.join("layout"));
    let large = (bytes - SMALL_FILES * SMALL_SIZE) / LARGE_FILES;
    let layer = |(layer, (count, size)): (usize, (usize, usize))| {
        let path = work.join("tar");
        let contents = program.repeat(size / program.len() + 2);
        let mut tar = tar::Builder::new(BufWriter::new(File::create(&path).unwrap()));
        for file in 0..count {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_size(size as u64);
            let start = file * SMALL_SIZE % program.len();
            tar.append_data(&mut header, format!("{layer}/{}/{file}", file / 50), &contents[start..][..size])
                .unwrap();
        }
        tar.into_inner().unwrap().into_inner().unwrap();
        layout.layer("gzip", || File::open(&path).unwrap())
    };
    let shapes = [(SMALL_FILES, SMALL_SIZE)].into_iter().chain([(1, large); LARGE_FILES]);
    let layers: Vec<_> = shapes.enumerate().map(layer).collect();
    let packed: u64 = layers.iter().map(|layer| layer.0["size"].as_u64().unwrap()).sum();
    report::figure(
        &format!("{} MB of files, in {} gzipped layers", bytes / MB, layers.len()),
        "MB",
        packed as f64 / 1e6,
    );
    registry.push("", &layout.tag("v1", layout.image("amd64", &layers, serde_json::json!({}))), "bench:1")
}

/// The time until the image `root` is on the disk, and the most memory that any of the commands held.
fn measure(root: &str, commands: impl FnOnce(&Folder) -> Vec<Cmd>) -> (Duration, u64) {
    let work = Folder::with("sync");
    let peak_kib = |Cmd { command, .. }| {
        let mut time = Cmd::new("time").words("-o peak -f %M").arg(command.get_program());
        time.command.args(command.get_args());
        work.inside(time).ok();
        work.sh("cat peak").parse::<u64>().unwrap()
    };
    timed(|| {
        let peak = commands(&work).into_iter().map(peak_kib).max().unwrap();
        File::open(work.join(root)).unwrap().sync_all().unwrap();
        peak
    })
}

fn compare(bytes: usize) {
    if airlock_tests::on_path("docker-registry").is_none() {
        return report::skipped("images", "they need docker-registry, skopeo and umoci");
    }
    let home = Home::fresh();
    let registry = Registry::real(false);
    let image = push(&registry, bytes);
    let ours = |work: &Folder| vec![standalone(&home, &work.join("out")).arg("--image").arg(&image)];
    let theirs = |_: &Folder| {
        let rootless = if airlock_tests::is_root() { "" } else { "--rootless" };
        vec![
            skopeo_copy("--src-tls-verify=false", &format!("docker://{image}"), "oci:image:1"),
            Cmd::new("umoci").words(&format!("unpack {rootless} --image image:1 bundle")),
            Cmd::new("mke2fs")
                .words(&format!("-q -t ext4 -d bundle/rootfs root.ext4 {}M", bytes * 3 / 2 / MB)),
        ]
    };
    let rounds = [(); ROUNDS].map(|()| [measure("out/root.erofs", ours), measure("root.ext4", theirs)]);
    let [ours, theirs] = [(0, "airlock-rootfs"), (1, "skopeo, umoci and mke2fs -d")].map(|(side, name)| {
        let name = format!("{} MB by {name}", bytes / MB);
        report::samples(
            &format!("{name}: peak memory"),
            "MiB",
            rounds.iter().map(|round| round[side].1 as f64 / 1024.0),
        );
        report::times(&name, rounds.iter().map(|round| round[side].0))
    });
    report::at_least(&format!("the builder's speed at {} MB, to theirs", bytes / MB), theirs / ours, 1.5);
}
