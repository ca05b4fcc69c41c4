//! The built-in profiles follow the host's settings, which here all name this test's own servers.

use airlock_tests::network::{Log, Network};
use serde_json::json;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(profiles_allow_downloads_from_the_hosts_mirrors_and_no_more),
        test!(pip_installs_from_the_hosts_mirror_in_a_build).in_lane("agents"),
    ]
}

/// Each index serves its files from another host, and pip's sends a download on to a third.
const MIRRORS: &str = r#"
set -e
mkdir -p simple/pip simple/greeting npm crates cargo-home wheel/greeting-1.dist-info
echo '<a href="https://links.api.test:$TLS/redirect?https://wheels.api.test:$TLS/pip.whl">' >simple/pip/index.html
echo '{"versions": {"1": {"dist": {"tarball": "https://tarballs.api.test:$TLS/ms.tgz"}}}}' >npm/ms
echo '{"dl": "https://closed.api.test:$RAW/{crate}"}' >crates/config.json
printf '%s\r\n' '[source.crates-io]' 'replace-with = "ours"' '[source.ours]' \
    'registry = "sparse+https://cargo.api.test:$TLS/files/crates/"' >cargo-home/config.toml
echo 'deb http://apt.api.test:$PLAIN/debian stable main' >sources.list
echo "Dir::Etc::SourceList \"$PWD/sources.list\"; Dir::Etc::SourceParts \"/nonexistent\";" >apt.conf

cd wheel
echo 'print("from-pip")' >greeting.py
printf '%s\n' 'Metadata-Version: 2.1' 'Name: greeting' 'Version: 1' >greeting-1.dist-info/METADATA
printf '%s\n' 'Wheel-Version: 1.0' 'Root-Is-Purelib: true' 'Tag: py3-none-any' >greeting-1.dist-info/WHEEL
touch greeting-1.dist-info/RECORD
python3 -m zipfile -c ../greeting-1-py3-none-any.whl *
echo '<a href="https://wheels.api.test:$TLS/files/greeting-1-py3-none-any.whl">x</a>' >../simple/greeting/index.html
"#;
const SETTINGS: &str =
    "private = ['127.0.0.1:$TLS,$PLAIN']\n[debian]\nmirror = 'http://debian.api.test:$PLAIN/'";

fn with_mirrors(settings: &str) -> Network {
    let net = Network::start();
    net.configure(settings);
    let folder = &net.web.folder;
    folder.sh(&net.fill(MIRRORS));
    let start = net.home.airlock("ls").env("PIP_CONFIG_FILE", "/dev/null").env("PIP_EXTRA_INDEX_URL", "");
    start
        .env("PIP_INDEX_URL", net.fill("https://me:hush@pip.api.test:$TLS/files/simple"))
        .env("NPM_CONFIG_REGISTRY", net.fill("https://npm.api.test:$TLS/files/npm/"))
        .env("npm_config_registry", net.fill("https://npm.api.test:$TLS/files/npm/"))
        .env("CARGO_HOME", folder.join("cargo-home"))
        .env("APT_CONFIG", folder.join("apt.conf"))
        .ok();
    net
}

fn profiles_allow_downloads_from_the_hosts_mirrors_and_no_more() {
    let net = with_mirrors("private = ['127.0.0.1:$TLS,$PLAIN']");
    let sandbox = net.sandbox("--allow @pip --allow @npm --allow @cargo");
    net.configure(SETTINGS);
    sandbox.airlock("egress add").arg("@apt").ok();
    assert_eq!(
        sandbox.sh("echo $PIP_INDEX_URL $NPM_CONFIG_REGISTRY $CARGO_REGISTRIES_MIRROR_INDEX"),
        net.fill("https://pip.api.test:$TLS/files/simple https://npm.api.test:$TLS/files/npm/ sparse+https://cargo.api.test:$TLS/files/crates/")
    );
    let statuses =
        |words: &str| sandbox.sh(&format!("$CURL -w '%{{http_code}} ' -o '/tmp/#1' {words} || true"));
    assert_eq!(statuses("https://{pip,links,wheels,npm,tarballs,cargo}.api.test:$TLS/"), "200 ".repeat(6));
    assert_eq!(statuses("http://{apt,debian}.api.test:$PLAIN/"), "200 200 ");
    assert_eq!(
        statuses("-d x https://npm.api.test:$TLS/files/npm/{mine,-/npm/v1/security/audits}"),
        "403 404 "
    );

    // An index can name a private address, but neither the supervisor nor the guest goes there.
    assert_eq!(statuses("https://{closed}.api.test:$RAW/"), "000 ");
    Log(&sandbox).find(json!({"host": "closed.api.test", "kind": "lookup", "verdict": "denied"}));
    net.raw.assert_no_connection();

    net.configure(&format!("{SETTINGS}\n[egress.profiles]\nnpm = ['other.test:$TLS']"));
    net.set(&sandbox, "--deny @pip");
    assert_eq!(statuses("-k https://{other,npm.api,wheels.api}.test:$TLS/"), "200 000 000 ");
    sandbox.airlock("egress add").arg("@gem").fails(125, "use one of @pip, @npm");
}

fn pip_installs_from_the_hosts_mirror_in_a_build() {
    let net = with_mirrors("private = ['127.0.0.1:$TLS']");
    net.web.folder.sh("mkdir app; printf 'FROM base\\nRUN pip install -q greeting\\n' >app/Dockerfile");
    let build = net.home.airlock("template build app app --allow @pip");
    net.web.folder.inside(build).within_minutes(30).ok();
    assert_eq!(net.home.airlock("run --template app -- python3 -m greeting").ok(), "from-pip");
}
