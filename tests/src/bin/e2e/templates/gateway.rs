//! Builds behind the gateway.

use airlock_tests::images::{Layer, Layout};
use airlock_tests::network::{Network, TOKEN};
use airlock_tests::{Cmd, Folder, Sandbox};
use serde_json::json;

use super::dockerfiles::build;
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_build_reaches_only_what_is_allowed_and_keeps_no_secret),
        test!(add_downloads_only_what_is_allowed).needs_busybox(),
    ]
}

const CA: &str = "/usr/local/share/ca-certificates/airlock.crt";

fn a_build_reaches_only_what_is_allowed_and_keeps_no_secret() {
    let network = Network::start();
    let context = Folder::with("");
    network.secret("KEY", "--host api.test:$TLS", TOKEN);
    let dockerfile = network.fill(&format!(
        "FROM base AS step
        RUN curl -sS http://open.test:$PLAIN/ >/got
        RUN --network=none ! curl -sS http://open.test:$PLAIN/
        RUN curl -sS https://api.test:$TLS/ >>/got && env >>/got && update-ca-certificates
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

fn add_downloads_only_what_is_allowed() {
    let network = Network::start();
    let context = Folder::with("");
    Layout::new(context.join("image")).add("v1", &[Layer::of_busybox()], json!({}));
    let site = &network.web.folder;
    // The server doesn't decode its paths.
    site.sh("echo packed >inner; tar -czf a%20b.tgz inner");
    let checksum = Cmd::new("sha256sum").arg(site.join("a%20b.tgz")).ok()[..64].to_owned();
    network.secret("KEY", "--host api.test:$TLS", TOKEN);
    let add = |steps: &str, flags: &str| {
        let dockerfile = network.fill(&format!("FROM oci:image\n{steps}"));
        network.with(build(&network.home, &context, &dockerfile), flags)
    };

    let open = "--allow open.test:$PLAIN";
    let zeros = "0".repeat(64);
    let refusals = [
        ("http://open.test:$PLAIN/a", "", "the gateway blocked open.test:"),
        ("http://open.test:$PLAIN/redirect?http://other.test:$RAW/", open, "the gateway blocked other.test:"),
        ("http://open.test:$PLAIN/redirect?file:///a", open, "not to a host's HTTP server"),
        ("http://open.test:$PLAIN/redirect?", open, "over 10 redirects"),
        ("http://open.test:$PLAIN/status/404", open, "the answer was 404"),
        ("http://open.test:$PLAIN/never", "--allow open.test:$PLAIN --timeout 1s", "did not end within 1s"),
        ("https://api.test:$TLS/b", "--allow GET api.test:$TLS/a", "the gateway blocked GET api.test:"),
        ("https://api.test:$BAD/", "--allow api.test:$BAD", "TLS failed"),
        (&format!("--checksum=sha256:{zeros} http://open.test:$PLAIN/"), open, "checksum is sha256:5891b5b5"),
    ];
    for (source, flags, why) in refusals {
        add(&format!("ADD {source} /"), flags).fails(125, why);
    }
    network.configure("");
    add("ADD http://open.test:$RAW/ /", "--allow open.test:$RAW").fails(125, "not a public address");
    network.configure("private = ['127.0.0.1']");
    network.raw.assert_no_connection();
    network.web.take_seen();

    let steps = format!(
        "ADD --checksum=sha256:{checksum} https://files.api.test:$OLD/files/a%20b.tgz /o/
        ADD --checksum=sha256:{checksum} --unpack https://files.api.test:$OLD/files/a%20b.tgz /o/
        ADD --chmod=644 https://api.test:$TLS/leak/plain /o/leak
        ADD http://me:pw@open.test:$PLAIN/redirect?http://files.api.test:$PLAIN/ /o/moved"
    );
    let flags = "--secret KEY --allow open.test:$PLAIN --allow files.api.test:$PLAIN";
    assert_eq!(add(&steps, &format!("{flags} --allow files.api.test:$OLD")).json()["steps_run"], 4);
    let sent = format!("Bearer {TOKEN}");
    assert_eq!(network.web.take_headers("authorization"), ["", &sent, "Basic bWU6cHc=", ""]);
    // A file with a checksum needs no request, and so no rule. The others are fetched again, and are the same.
    assert_eq!(add(&steps, flags).json()["steps_cached"], 4);
    assert_eq!(network.web.take_seen().len(), 3);

    let sandbox = Sandbox::create_in(&network.home, "--template app");
    assert_eq!(
        sandbox.sh("cd /o; stat -c '%n %a' a* leak moved; cat inner moved"),
        "a b.tgz 600\nleak 644\nmoved 600\npacked\nhello"
    );
    let leak = sandbox.sh("cat /o/leak");
    assert!(leak.starts_with('<') && !leak.contains(TOKEN), "{leak}");
}
