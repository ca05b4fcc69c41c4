//! Builds behind the gateway.

use airlock_tests::network::{Network, TOKEN};
use airlock_tests::{Cmd, Folder, Sandbox};

use super::dockerfiles::build;
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![test!(a_build_reaches_only_what_is_allowed_and_keeps_no_secret)]
}

const CA: &str = "/usr/local/share/ca-certificates/airlock.crt";

fn a_build_reaches_only_what_is_allowed_and_keeps_no_secret() {
    let network = Network::start();
    let context = Folder::with("");
    network.secret("KEY", "--host api.test:$TLS", TOKEN);
    let dockerfile = network.fill(&format!(
        "FROM base AS step
        RUN curl -sS http://open.test:$PLAIN/ >/got && curl -sS https://api.test:$TLS/ >>/got \\
            && env >>/got && update-ca-certificates
        FROM step
        COPY --from=step /etc/ssl/certs /certs
        ENV CA={CA}"
    ));
    let build = |flags| network.with(build(&network.home, &context, &dockerfile), flags);
    build("--secret KEY").fails(125, "the gateway blocked open.test");
    let start = network.fill("curl -sS https://api.test:$TLS/ >/draft && mv /draft /started");
    let warm =
        build("--secret KEY --allow open.test:$PLAIN --ready test -e /started").arg("--start").arg(start);
    let image = warm.json()["image"].as_str().unwrap().to_owned();
    let sent = format!("Bearer {TOKEN}");
    assert_eq!(network.web.take_headers("authorization"), ["", &sent, &sent]);

    let sandbox = Sandbox::create_in(&network.home, "--template app");
    let got = sandbox.sh("cat /started /got");
    assert!(got.starts_with("hello\nhello\nhello\n") && got.contains("KEY="), "{got}");
    let traces = "ls -l /certs | grep airlock; grep -cF $(sed -n 2p $CA) /certs/ca-certificates.crt /etc/ssl/certs/*.crt";
    assert_eq!(sandbox.sh(traces), "/certs/ca-certificates.crt:0\n/etc/ssl/certs/ca-certificates.crt:1");
    // The build's rules are not its sandboxes'.
    sandbox.exec("", &network.fill("curl -sS http://open.test:$PLAIN/")).fails(6, "");
    let root = network.home.path().join("images").join(image).join("root.erofs");
    Cmd::new("grep").words("-qF").arg(TOKEN).arg(root).fails(1, "");
}
