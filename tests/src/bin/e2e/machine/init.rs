//! An image's own init, and the programs that it starts.

use airlock_tests::network::{Network, TOKEN};
use airlock_tests::{Folder, Home, Sandbox, block_on, eventually};

use super::{LANE, debian_context, example, named, on_host};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(systemd_runs_units_and_every_runtime_trusts_the_gateway).in_lane(LANE),
        test!(any_init_is_pid_1_of_the_commands),
    ]
}

const UNIT: &str = "[Service]
ExecStart=/bin/sh -c 'echo $$FROM_IMAGE $$KEY | tee /tmp/from-unit; exec sleep 3600'
[Install]
WantedBy=multi-user.target
";

/// Each run prints the reply, and whether it had the placeholder.
const CALL: &str = "#!/usr/bin/node
require('https').get('https://api.test:$TLS/', r => r.on('data', d => console.log(`${d}`.trim(), 'KEY' in process.env)))
";

fn systemd_runs_units_and_every_runtime_trusts_the_gateway() {
    let net = Network::start();
    assert!(on_host(&net.home, &debian_context(), example("Services")).ok().ends_with("\nactive"));
    let sandbox = named(&net.home, "server");
    assert_eq!(sandbox.sh("cat /proc/1/comm; systemctl is-system-running"), "systemd\nrunning");
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    net.set(&sandbox, "--secret KEY");

    sandbox
        .exec("-i", "cat >/etc/systemd/system/own.service && systemctl -q enable --now own")
        .input(UNIT)
        .ok();
    let expected = sandbox.sh("echo yes $KEY");
    sandbox.until("journalctl -u own | grep yes");
    // The agent sees the /tmp that systemd has mounted.
    let read = block_on(async { sandbox.client().await.files().read("/tmp/from-unit").await });
    assert_eq!(String::from_utf8(read.unwrap()).unwrap().trim(), expected);
    runtimes_trust_the_gateway(&net, &sandbox);

    let [child] = sandbox.fork();
    assert_eq!(child.sh("systemctl is-active own; hostname"), format!("active\n{}", child.id));
    assert_ne!(child.sh("cat /etc/machine-id"), sandbox.sh("cat /etc/machine-id"));
    child.exec("", "sync; systemctl poweroff").run();
    eventually("the VM's end", || child.state() == "lost");
    child.airlock("resume --cold").ok();
    child.until("systemctl is-active own && test -s /tmp/from-unit");
    assert_eq!(child.sh("cat /tmp/from-unit"), expected);
}

fn runtimes_trust_the_gateway(net: &Network, sandbox: &Sandbox) {
    sandbox.exec("-i", "cat >/call && chmod +x /call").input(net.fill(CALL)).ok();
    sandbox.exec("-i", "cat >/own.pem").input(net.web.authority.clone()).ok();
    sandbox.sh("echo '* * * * * root flock -n /call sh -c \"/call >/draft && mv /draft /from-cron\"' >/etc/cron.d/call");
    assert_eq!(sandbox.sh("sudo /call"), "hello true");
    assert_eq!(sandbox.airlock("ssh").arg("/call").ok(), "hello true");
    assert_eq!(sandbox.exec("-e NODE_EXTRA_CA_CERTS=/own.pem", "/call").ok(), "hello true");
    sandbox.until("grep 'hello true' /from-cron && rm /etc/cron.d/call");

    let deno = net.fill("DENO_NO_UPDATE_CHECK=1 deno eval \"console.log(await (await fetch('https://api.test:$TLS/')).text())\"");
    assert_eq!(sandbox.sh(&deno).trim_end(), "hello");
    // keytool is the one program of a bare Java that fetches a URL. It then fails, since the reply is no CRL.
    let java =
        sandbox.exec("", &net.fill("keytool -printcrl -file https://api.test:$TLS/for-java")).run().text();
    assert!(net.web.take_seen().iter().any(|seen| seen.path == "/for-java"), "{java}");
}

fn any_init_is_pid_1_of_the_commands() {
    let home = Home::fresh();
    let context = Folder::with(
        "printf '%s\\n' '#!/bin/sh' 'echo booted >>/boots' 'exec sleep 3600' >init; chmod +x init",
    );
    let build = |dockerfile: &str| {
        std::fs::write(context.join("Dockerfile"), dockerfile).unwrap();
        context.inside(home.airlock("template build app . --init --ready").arg("test -e /boots"))
    };
    build("FROM base").fails(125, "/sbin/init is missing");
    build("FROM base\nCOPY init /sbin/").ok();
    let sandbox = Sandbox::create_in(&home, "--template app");
    assert_eq!(sandbox.sh("cat /proc/1/comm"), "sleep");
    let process = sandbox.exec("-d", "echo $$ >/pid; exec sleep 3600").ok();
    sandbox.until("test -s /pid");
    assert_eq!(sandbox.process(&process)["pid"].to_string(), sandbox.sh("cat /pid"));

    // Its files are still in reach once the init has died.
    sandbox.airlock("kill").arg("init").ok();
    sandbox.ended("init");
    assert_eq!(sandbox.sh("cat /proc/1/comm /boots"), "init\nbooted");
}
