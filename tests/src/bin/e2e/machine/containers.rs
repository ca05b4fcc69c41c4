//! Docker and Podman, with a registry on loopback.

use std::fs;

use airlock_tests::images::{Registry, busybox};
use airlock_tests::network::{Network, TOKEN};
use airlock_tests::{Folder, Home, Sandbox, work_folder};

use super::{LANE, debian_context, example, named, on_host};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(docker_pulls_builds_composes_and_forks).in_lane(LANE).needs_busybox(),
        test!(podman_works_in_any_sandbox).in_lane(LANE).needs_busybox(),
        test!(a_users_template_named_docker_hides_the_built_in_one),
    ]
}

/// Prints a root file system that has busybox and the sandbox's curl, and no certificates.
const ROOT: &str = r#"
    mkdir -p /image/bin /image/tmp && cp /busybox /image/bin/ && chroot /image /bin/busybox --install -s /bin
    cp /usr/bin/curl /image/bin/ && ldd /usr/bin/curl | grep -o '/[^ ]*' | xargs cp --parents -t /image
    tar -C /image -c ."#;

const DOCKERFILE: &str = "FROM $IMAGE
RUN curl -sS https://api.test:$TLS/ >/built
";

const COMPOSE: &str = "services:
  web:
    build: .
    command: sh -c 'mkdir /www && cp /built /www/ && exec httpd -f -h /www'
  caller:
    image: $IMAGE
    command: sh -c 'while sleep 2; do curl -fsS http://web/built https://api.test:$TLS/ >>/tmp/calls; done'
";

fn copy_busybox(sandbox: &Sandbox) {
    sandbox.home.airlock("cp").arg(busybox().unwrap()).arg(format!("{}:/busybox", sandbox.id)).ok();
}

fn docker_pulls_builds_composes_and_forks() {
    let net = Network::start();
    let home = &net.home;
    let registry = Registry::real(true);
    let host = registry.address.replace("127.0.0.1", "registry.test");
    let roots = net.web.authority.clone() + &fs::read_to_string(registry.folder.join("cert.pem")).unwrap();
    fs::write(home.path().join("test-ca.pem"), roots).unwrap();
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    let image = format!("{host}/tools");
    let fill = |text: &str| net.fill(text).replace("$IMAGE", &image);

    let example = example("Docker").replace("registry.example.com", &host);
    let (set_up, run) = example.trim_end().rsplit_once('\n').unwrap();
    let folder = Folder::with("echo sesame >password.txt");
    home.with_kept_images(&work_folder().join(LANE).join("images"), || on_host(home, &folder, set_up).ok());
    let sandbox = named(home, "builder");
    let sh = |sandbox: &Sandbox, script: &str| sandbox.exec("-w /app", &fill(script)).within_minutes(30).ok();
    net.set(&sandbox, "--secret REGISTRY --secret KEY");
    copy_busybox(&sandbox);
    for (name, text) in [("Dockerfile", DOCKERFILE), ("compose.yaml", COMPOSE)] {
        sandbox.exec("-i", &format!("mkdir -p /app && cat >/app/{name}")).input(fill(text)).ok();
    }
    sh(&sandbox, &format!("{ROOT} | docker import - $IMAGE && docker push -q $IMAGE && docker rmi $IMAGE"));
    assert_eq!(on_host(home, &folder, run).fails(0, "Pull complete").text(), "hello");
    assert_eq!(sandbox.exec("-u user", "docker info -f {{.Driver}}").ok(), "overlay2");

    sh(&sandbox, "docker compose up -d --build");
    let goes_on = |sandbox: &Sandbox| {
        let calls = "/proc/$(pgrep -f '^sh -c [w]hile')/root/tmp/calls";
        sandbox.until(&format!("test -e {calls} && : >{calls}"));
        sandbox.until(&format!("test $(grep -c hello {calls}) -ge 4"));
    };
    goes_on(&sandbox);
    assert!(net.web.take_headers("authorization").iter().all(|sent| sent.ends_with(TOKEN)));
    assert_eq!(sh(&sandbox, "docker exec app-web-1 curl -sS https://api.test:$TLS/"), "hello");
    // The cgroup that the agent freezes and bounds is the root of all that the guest sees.
    let cgroup =
        sh(&sandbox, "cat /proc/$(pgrep -x httpd)/cgroup; test $(cat /sys/fs/cgroup/memory.max) -gt 0");
    assert!(cgroup.starts_with("0::/docker/"), "{cgroup}");
    let traces = "grep -rlF $(sed -n 2p /usr/local/share/ca-certificates/airlock.crt) /var/lib/docker/overlay2/*/diff || true";
    assert_eq!(sh(&sandbox, traces), "");

    let [child] = sandbox.fork();
    goes_on(&child);
    goes_on(&sandbox);
    drop(sandbox);
    child.airlock("resize --cold").ok();
    child.until("docker info");
    assert_eq!(sh(&child, "docker run --rm app-web cat /built"), "hello");
}

fn podman_works_in_any_sandbox() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    debian_context().inside(net.home.airlock("template build debian .")).within_minutes(40).ok();
    let sandbox = net.sandbox("--template debian --secret KEY");
    copy_busybox(&sandbox);
    let sh = |script: &str| sandbox.exec("", script).within_minutes(30).ok();
    sh(&format!("{ROOT} | podman import - tools"));
    let dockerfile = net.fill(DOCKERFILE).replace("$IMAGE", "tools");
    sandbox
        .exec("-i", "mkdir /app && cat >/app/Dockerfile && podman build -t built /app")
        .input(dockerfile)
        .ok();
    assert_eq!(
        sh("podman run --rm built sh -c \"cat /built; curl -sS https://api.test:$TLS/\""),
        "hello\nhello"
    );
    assert_eq!(sh("podman info -f {{.Store.GraphDriverName}}"), "overlay");
}

fn a_users_template_named_docker_hides_the_built_in_one() {
    let home = Home::fresh();
    let context = Folder::with("printf '%s\\n' 'FROM base' 'ENV WHOSE=own' >Dockerfile");
    context.inside(home.airlock("template build docker .")).ok();
    assert_eq!(home.airlock("run --template docker -- printenv WHOSE").ok(), "own");
}
