//! Dockerfiles: their steps in VMs, their cache, and their failures.

use std::fs;

use airlock_tests::images::{Layer, Layout};
use airlock_tests::{Cmd, Folder, Home, Sandbox, eventually};
use serde_json::{Value, json};

use super::{VM_STARTED, logged};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(stages_build_and_only_changed_steps_run_again).needs_busybox(),
        test!(onbuild_steps_and_arguments_reach_a_build_on_a_template).needs_busybox().slow(),
        test!(a_build_ends_with_its_client_or_a_shutdown).needs_busybox(),
        test!(mistakes_are_refused_with_their_line_before_any_vm),
    ]
}

/// A context, with the image `oci:image` in it.
fn context(script: &str) -> Folder {
    let context = Folder::with(script);
    let files = Layer::default()
        .file("old/gone", 0o644, "")
        .file("old/remade/inner", 0o644, "")
        .file("old/moved/inner", 0o644, "")
        .xattr("user.k", b"v")
        .file("old/linked", 0o644, "")
        .symlink("etc/resolv.conf", "../run/resolv.conf");
    Layout::new(context.join("image")).add(
        "v1",
        &[Layer::of_busybox(), files],
        json!({"Env": ["FROM_IMAGE=1"]}),
    );
    context
}

pub fn build(home: &Home, context: &Folder, dockerfile: &str) -> Cmd {
    fs::write(context.join("Dockerfile"), dockerfile).unwrap();
    context.inside(home.airlock("template build app . --json"))
}

fn steps(built: &Value) -> (u64, u64) {
    (built["steps_run"].as_u64().unwrap(), built["steps_cached"].as_u64().unwrap())
}

const STAGES: &str = r#"ARG IMAGE=oci:image
FROM $IMAGE AS tools
ARG GREETING=unused
COPY src /src
RUN <<EOF
#!/bin/sh -e
echo "$GREETING $FROM_IMAGE" $(ls /src) >/made
cd /old
rm -r gone remade
mkdir remade
mv moved renamed
ln linked second
mknod null c 1 3
chown 7:8 linked
chmod 4711 linked
sleep 600 &
EOF

FROM scratch AS unneeded
RUN false

FROM scratch
COPY --from=tools / /copy/
COPY --from=tools /bin /bin
COPY --from=tools /etc/passwd /etc/
ENV A=1
USER app
WORKDIR /w
SHELL ["/bin/sh", "-ec"]
CMD ["cat", "last"]
"#;

fn stages_build_and_only_changed_steps_run_again() {
    let home = Home::fresh();
    let context = context("mkdir src; touch src/a src/b.log; echo '**/*.log' >.dockerignore");
    let ending_with =
        |step: &str| build(&home, &context, &format!("{STAGES}{step}\n")).words("--build-arg GREETING=hi");
    let last = "RUN cat <<EOF >last\n$A $(id -u) $(pwd)\nEOF";
    let first = ending_with(last).json();
    assert_eq!(steps(&first), (6, 0));
    let old = Sandbox::create_in(&home, "--template app");
    assert_eq!(old.sh("cat last /copy/made; echo $A $GREETING $FROM_IMAGE"), "1 1234 /w\nhi 1 a\n1");
    assert_eq!(
        old.sh(
            "cd /copy/old; find . ! -name . | sort | xargs; stat -c '%h %a %u:%g' second; stat -c %t:%T null"
        ),
        "./linked ./null ./remade ./renamed ./renamed/inner ./second\n2 4711 7:8\n1:3"
    );
    let xattrs =
        airlock_tests::block_on(async { old.client().await.files().xattrs("/copy/old/second").await });
    assert_eq!(Vec::from_iter(xattrs.unwrap()), [("user.k".into(), b"v".into())]);
    // Nothing of the agent's is in the layer.
    assert_eq!(
        old.sh("ls /copy /copy/etc | xargs"),
        "/copy: bin etc made old src /copy/etc: passwd resolv.conf"
    );
    assert_eq!(old.sh("readlink /copy/etc/resolv.conf"), "../run/resolv.conf");
    let checkpoint = old.checkpoint("");

    // Neither times, nor ignored files, nor how the file was saved, nor `gc` make a difference.
    context.sh("touch src/a; echo more >src/b.log");
    home.airlock("gc").ok();
    let untidy =
        format!("\u{feff}{STAGES}{last}").replace("COPY ", "copy \\\n # why\n ").replace('\n', "\r\n");
    let again = build(&home, &context, &untidy).words("--build-arg GREETING=hi").json();
    assert_eq!((steps(&again), &again["image"], logged(&home, VM_STARTED)), ((0, 6), &first["image"], 2));

    let failed = ending_with("RUN echo out; printf 'err\\033' >&2; exit 3")
        .fails(125, "line 31: RUN exited with code 3");
    assert!(failed.stderr.contains("  | out\n") && failed.stderr.contains("err\\u{1b}"), "{}", failed.stderr);
    assert_eq!(home.airlock("run --template app").ok(), "1 1234 /w");

    let changed = ending_with("RUN echo changed >last").json();
    assert_eq!((steps(&changed), logged(&home, VM_STARTED)), ((1, 5), 5));
    assert_eq!(home.airlock("run --template app").ok(), "changed");
    assert_eq!(home.airlock("template ls --json").json()[0]["image"], changed["image"]);

    // What came from the old build outlasts it, and the name too.
    home.airlock("template rm app").ok();
    home.airlock("gc").ok();
    let [child] = checkpoint.fork();
    for sandbox in [&old, &child] {
        assert_eq!(sandbox.sh("cat last /copy/made; id -u"), "1 1234 /w\nhi 1 a\n1234");
    }
    assert_eq!(Cmd::new("find").arg(home.path().join("cache")).words("-type f").ok(), "");
    assert_eq!(home.entries("images").len(), 2);
}

const CHILD: &str = r#"FROM parent
ENV V=1
ARG V=2 FILE=dir/name.tar.gz
COPY --parents --exclude=**/*.md --chmod=u+x,go= src/./**/*.* /o/
ENV STEM=${FILE%%.*} NAME=${FILE##*/}
RUN echo $V >/v"#;

fn onbuild_steps_and_arguments_reach_a_build_on_a_template() {
    let home = Home::fresh();
    let context = Folder::with("mkdir -p src/a; touch src/a/run.sh src/a/skip.md; echo parent >note");
    let triggers = json!({"OnBuild": ["COPY note /from-image", "ENV SEEN=${SEEN}image"]});
    Layout::new(context.join("image")).add("v1", &[Layer::of_busybox()], triggers);
    let parent = "FROM oci:image\nONBUILD COPY note /from-template\nONBUILD RUN echo $SEEN >/seen";
    fs::write(context.join("Dockerfile"), parent).unwrap();
    context.inside(home.airlock("template build parent .")).ok();

    context.sh("echo child >note");
    build(&home, &context, CHILD).ok();
    let sandbox = Sandbox::create_in(&home, "--template app");
    assert_eq!(sandbox.sh("cat /from-image /from-template /seen"), "parent\nchild\nimage");
    assert_eq!(sandbox.sh("cat /v; echo $V $STEM $NAME"), "2\n1 dir/name name.tar.gz");
    assert_eq!(sandbox.sh("stat -c '%n %a' /o/*/*"), "/o/a/run.sh 700");
}

fn a_build_ends_with_its_client_or_a_shutdown() {
    let home = Home::fresh();
    let context = context("");
    let endless = || build(&home, &context, "FROM oci:image\nRUN sleep 9999");
    let under_way = || {
        let running = endless().start();
        eventually("the step's VM", || !home.vmm_pids().is_empty());
        running
    };
    let client = under_way();
    home.airlock("gc").fails(125, "is being built");
    drop(client);
    eventually("the build's end", || home.vmm_pids().is_empty() && home.entries("scratch").is_empty());

    let client = under_way();
    home.airlock("shutdown").ok();
    client.finish().fails(125, "");
    assert!(home.vmm_pids().is_empty());
    endless().words("--timeout 1s").fails(125, "line 2: RUN did not end within 1s");
    assert_eq!(home.airlock("template ls -q").ok(), "");
}

fn mistakes_are_refused_with_their_line_before_any_vm() {
    let home = Home::fresh();
    let context = Folder::with("touch a; truncate -s 501K big");
    context.inside(home.airlock("template build app .")).fails(125, "name the Dockerfile with -f");
    context.inside(home.airlock("template build app a")).fails(125, "is not a folder");
    let triggers = json!({"OnBuild": ["COPY --from=oci:prying / /"]});
    Layout::new(context.join("prying")).add("v1", &[Layer::default()], triggers);
    let costly = format!("FROM scratch\nENV A={}\nENV B=${{A#$A}}", "?".repeat(9999));
    let cases = [
        ("FROM oci:prying", "can read only the context and this file's stages"),
        (&*costly, "steps of matching patterns"),
        ("FROM base\nRUN true\n\nRUN --mount=type=nfs true", "line 4: --mount: type takes"),
        ("FROM scratch\nRUN --mount=type=ssh,required true", "line 2: --mount: a build has no SSH agent"),
        ("FROM scratch\nRUN --mount=src=absent,dst=/a true", "line 2: \"absent\" is not there to mount"),
        ("FROM scratch\nADD git@example.test:a/b.git /", "line 2: ADD of a git repository"),
        ("FROM scratch\nADD --checksum=md5:1 a /", "line 2: --checksum takes sha256:"),
        ("FROM --platform=linux/arm64 scratch", "line 1: sandboxes run linux/amd64 only"),
        ("FROM scratch\nCOPY absent /", "line 2: \"absent\" is not there"),
        ("FROM scratch\nCOPY --chown=ghost a /\nCOPY --chmod=9 a /", "/etc/passwd has no \"ghost\", so root"),
        ("FROM scratch\nCOPY --from=b a /\nFROM scratch AS b\nCOPY --from=0 a /", "line 2: --from must name"),
        ("# empty", "there is no FROM"),
    ];
    for (dockerfile, why) in cases {
        build(&home, &context, dockerfile).fails(125, why);
    }
    build(&home, &context, "FROM scratch").words("--target b").fails(125, "no stage is named \"b\"");
    build(&home, &context, "FROM scratch").words("--secret ABSENT").fails(125, "ABSENT");
    let secrets = [
        ("src=a", "give id=NAME,src=FILE"),
        ("id=k,src=absent", "--build-secret id=k: reading absent"),
        ("id=k,env=AIRLOCK_TEST_UNSET", "AIRLOCK_TEST_UNSET is not set"),
        ("id=big", "over the limit of 500 KiB"),
    ];
    for (flag, why) in secrets {
        build(&home, &context, "FROM scratch").arg("--build-secret").arg(flag).fails(125, why);
    }
    assert_eq!(logged(&home, VM_STARTED), 0);
}
