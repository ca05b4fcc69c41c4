//! `RUN --mount` and `RUN --network`, as a step's VM carries them out.

use airlock_tests::{Cmd, Folder, Home, Sandbox, eventually};

use super::dockerfiles::build;
use super::steps::context;
use super::{VM_STARTED, logged};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(each_kind_of_mount_is_in_its_step_and_in_no_layer).needs_busybox().short(),
        test!(a_cache_outlasts_builds_within_its_bounds).needs_busybox().slow(),
        test!(builds_take_turns_at_a_locked_cache_and_a_killed_one_leaves_no_trace).needs_busybox().slow(),
        test!(a_secret_ends_with_its_step_and_mistakes_are_named).needs_busybox().slow(),
    ]
}

/// Nothing but the secret's own file and variable holds these whole.
const KEY: [&str; 2] = ["first-line-of-key", "second-line-of-key"];
const TOKEN: &str = "value-of-the-token";

fn with_secrets(build: Cmd, context: &Folder) -> Cmd {
    std::fs::write(context.join(".key"), KEY.join("\n")).unwrap();
    std::fs::write(context.join(".dockerignore"), ".key").unwrap();
    build.words("--build-secret id=key,src=.key --build-secret id=token,env=TOKEN").env("TOKEN", TOKEN)
}

/// Searches what builds keep or log, except for the caches, whose holes are too long to read.
fn assert_no_secret_is_kept(home: &Home) {
    let search =
        Cmd::new("grep").words("-rlsF -D skip --exclude=mount-* --exclude-dir=boots --exclude-dir=images");
    let search = [KEY[0], KEY[1], TOKEN].iter().fold(search, |search, value| search.arg("-e").arg(value));
    assert_eq!(search.arg(home.path()).run().text(), "");
}

fn caches(home: &Home) -> usize {
    Cmd::new("find").arg(home.path().join("cache")).words("-name mount-*").ok().lines().count()
}

const ALL_KINDS: &str = r#"FROM oci:image AS tools
RUN mkdir -p /out/seed && echo built >/out/tool && ln /out/tool /out/link && echo seeded >/out/seed/old

FROM oci:image
RUN mkdir /kept && echo under >/kept/file
RUN --mount=source=src,target=/src --mount=source=src/a,target=/kept/deep/a \
    --mount=from=tools,source=/out,target=/rw,rw --mount=type=tmpfs,target=/src/tmp,size=1m \
    --mount=type=cache,target=/home/.cache/pip,uid=1234,gid=5,mode=0750 \
    --mount=type=cache,target=/seeded,from=tools,source=/out/seed <<EOF
set -ex
cat /src/a /kept/deep/a /rw/link /seeded/old >/seen
stat -c '%a %u:%g' /home/.cache/pip >>/seen
if touch /src/new || busybox dd if=/dev/zero of=/src/tmp/large bs=1M count=2; then exit 1; fi
test -s /src/tmp/large
rm /rw/tool
echo cached >/home/.cache/pip/wheel
echo more >>/seeded/old
touch /home/own
EOF
RUN --network=none --mount=type=cache,id=/home/.cache/pip,target=/kept,uid=1234,gid=5,mode=0750,ro \
    --mount=type=cache,target=/seeded,from=tools,source=/out/seed --mount=from=tools,source=/out,target=/rw \
    cat /kept/wheel /seeded/old /rw/tool >>/seen && ! touch /kept/new && ls /sys/class/net >>/seen
USER app
RUN --mount=type=secret,id=key,uid=1234,required --mount=type=secret,id=token,env=TOKEN \
    --mount=type=secret,id=absent \
    echo "<$(cat /run/secrets/key)> <$TOKEN>" $(ls /run/secrets) $(stat -c '%a %u %s' /run/secrets/key) ${#TOKEN}
"#;

fn each_kind_of_mount_is_in_its_step_and_in_no_layer() {
    let home = Home::fresh();
    let context = context("mkdir src; echo source >src/a");
    let dockerfile = format!("{ALL_KINDS}FROM scratch\nCOPY --from=1 / /built/\nCOPY --from=1 /bin /bin\n");
    let built = with_secrets(build(&home, &context, &dockerfile), &context).run();
    assert!(
        built.stderr.contains("  | <****\nairlock:   | ****> <****> key 400 1234 36 18\n"),
        "{}",
        built.stderr
    );
    // One VM ran the steps of both stages, and one was the template's.
    assert_eq!(logged(&home, VM_STARTED), 2, "{}", built.stderr);
    assert_no_secret_is_kept(&home);

    let sandbox = Sandbox::create_in(&home, "--template app");
    assert_eq!(
        sandbox.sh("cat /built/seen | xargs"),
        "source source built seeded 750 1234:5 cached seeded more built lo"
    );
    assert_eq!(
        sandbox.sh("cd /built; find . ! -path './bin/*' | sort | xargs; cat kept/file"),
        ". ./bin ./etc ./etc/passwd ./home ./home/own ./kept ./kept/file ./seen\nunder"
    );

    // A secret's value is no part of a step's key.
    let again = with_secrets(build(&home, &context, &dockerfile), &context).env("TOKEN", "another").json();
    assert_eq!((again["steps_run"].as_u64(), logged(&home, VM_STARTED)), (Some(0), 2));
}

/// The steps end in a failure, so that no template has to boot. Returns the build's output.
fn run_steps(home: &Home, context: &Folder, steps: &[&str], flags: &str) -> String {
    let dockerfile = format!("FROM oci:image\nRUN {} && exit 42\n", steps.join("\nRUN "));
    build(home, context, &dockerfile).words(flags).fails(125, "RUN exited with code 42").stderr
}

fn a_cache_outlasts_builds_within_its_bounds() {
    let home = Home::fresh();
    home.configure("[builds]\ncache_mounts = '50M'");
    let context = context("");
    let on = |id: &str, script: &str| format!("--mount=type=cache,id={id},target=/c {script}");
    let fill = |id: &str, mib: u32| on(id, &format!("busybox dd if=/dev/zero of=/c/data bs=1M count={mib}"));
    let run = |steps: &[String], flags: &str| {
        run_steps(&home, &context, &Vec::from_iter(steps.iter().map(String::as_str)), flags)
    };

    // What a command that then failed has cached is kept.
    run(&[fill("a", 18), fill("b", 18)], "");
    home.airlock("gc").ok();
    let steps = [
        on("b", "test -s /c/data"),
        on("a,ro", "test -s /c/data"),
        fill("c", 18),
        fill("huge", 55),
        on("a,ro", "test -e /c/data"),
        on("b,ro", "test ! -e /c/data"),
        on("huge,ro", "test ! -e /c/data"),
    ];
    let output = run(&steps, "");
    assert!(output.contains("the cache \"huge\" is dropped"), "{output}");
    assert_eq!(caches(&home), 2);

    run(&[on("a", "test ! -e /c/data && touch /c/new"), on("a", "test -e /c/new")], "--no-cache");
    Cmd::new("find")
        .arg(home.path().join("cache"))
        .words("-name mount-* -exec touch -d 2001-01-01 {} +")
        .ok();
    home.airlock("gc").ok();
    assert_eq!(caches(&home), 0);

    let mounts = String::from_iter((1..=6).map(|n| format!("--mount=type=cache,target=/{n} ")));
    let fill_all =
        "for n in 1 2 3 4 5 6; do busybox dd if=/dev/zero of=/$n/a bs=1M count=99; done; busybox sync";
    let greedy = build(&home, &context, &format!("FROM oci:image\nRUN {mounts}{fill_all}; sleep 9999"));
    greedy.words("--disk 128M").fails(125, "to its disk and caches");
}

fn builds_take_turns_at_a_locked_cache_and_a_killed_one_leaves_no_trace() {
    let home = Home::fresh();
    let context = context("");
    let locked = "--mount=type=cache,target=/c,sharing=locked";
    let start = |name: &str, step: &str| {
        std::fs::write(context.join(name), format!("FROM oci:image\nRUN {step}\n")).unwrap();
        context.inside(home.airlock(&format!("template build {name} . -f {name}"))).start()
    };
    run_steps(&home, &context, &[&format!("{locked} echo whole >/c/file")], "");

    let holder = start("holder", &format!("{locked} echo half >/c/file && busybox sync && sleep 9999"));
    eventually("the holder's VM", || !home.vmm_pids().is_empty());
    let waiter = start("waiter", &format!("{locked} cat /c/file && echo half >/c/file && kill -9 $$"));
    eventually("the wait", || logged(&home, "waiting for another build to release the cache") == 1);
    // A step that doesn't ask for the lock gets the cache as it last was.
    run_steps(&home, &context, &["--mount=type=cache,target=/c,ro test $(cat /c/file) = whole"], "");
    drop(holder);
    let killed = waiter.finish().fails(125, "killed by signal 9");
    assert!(killed.stderr.contains("  | whole\n"), "{}", killed.stderr);
    run_steps(&home, &context, &[&format!("{locked} test $(cat /c/file) = whole")], "");
}

fn a_secret_ends_with_its_step_and_mistakes_are_named() {
    let home = Home::fresh();
    let context = context("");
    let fails = |steps: &str, why: &str| {
        let build = build(&home, &context, &format!("FROM oci:image\n{steps}\n"));
        let output = with_secrets(build, &context).fails(125, why).stderr;
        assert!(!output.contains(TOKEN) && !output.contains("-line-of-"), "{output}");
    };
    fails("RUN --mount=type=secret,id=absent,required true", "give it with --build-secret id=absent");
    assert_eq!(logged(&home, VM_STARTED), 0);
    fails("RUN --mount=type=tmpfs,target=/etc/passwd true", "mounting on /etc/passwd: it is a file");

    // The second step gets a VM that never held the secret. Its error names the file that it could not keep.
    let steps = "RUN --mount=type=cache,target=/c --mount=type=secret,id=key,target=/c/key test -s /c/key\n\
        RUN --mount=type=cache,target=/c --mount=type=secret,id=token,env=T test ! -e /c/key && touch /.wh.$T";
    fails(steps, "can't hold \".wh.****\"");
    assert_eq!(logged(&home, VM_STARTED), 3);
    let split = "printf %.4s $T; sleep 1; echo warning >&2; sleep 1; echo ${T#????}; false";
    fails(&format!("RUN --mount=type=secret,id=token,env=T {split}"), "| ****");
    assert_no_secret_is_kept(&home);
}
