//! Ordinary tools work with no proxy settings, and trust the gateway with no set-up.

use airlock_tests::network::{Network, TOKEN};
use airlock_tests::{on_path, work_folder};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(apt_pip_and_git_work_when_allowed_and_fail_when_not).slow(),
        test!(requests_and_httpx_trust_the_gateway)
            .slow()
            .skip_if(!work_folder().join("wheels").exists(), "needs the wheels that scripts/test downloads"),
        test!(node_trusts_the_gateway).skip_if(on_path("node").is_none(), "needs node on the host"),
    ]
}

/// A Debian repository, a Python index and a git repository.
const PUBLISH: &str = r#"
set -e
mkdir -p deb/DEBIAN deb/usr/share apt wheel/greeting-1.dist-info repo
chmod 755 deb/DEBIAN
echo from-apt >deb/usr/share/greeting
printf '%s\n' 'Package: greeting' 'Version: 1' 'Architecture: all' 'Maintainer: Tests <tests@example.com>' \
    'Description: A greeting' >deb/DEBIAN/control
dpkg-deb --root-owner-group -Zgzip --build deb apt/greeting.deb
{
    cat deb/DEBIAN/control
    echo "Filename: ./greeting.deb"
    echo "Size: $(wc -c <apt/greeting.deb)"
    echo "SHA256: $(sha256sum <apt/greeting.deb | cut -d' ' -f1)"
} >apt/Packages

cd wheel
echo '# from-pip' >greeting.py
printf '%s\n' 'Metadata-Version: 2.1' 'Name: greeting' 'Version: 1' >greeting-1.dist-info/METADATA
printf '%s\n' 'Wheel-Version: 1.0' 'Root-Is-Purelib: true' 'Tag: py3-none-any' >greeting-1.dist-info/WHEEL
touch greeting-1.dist-info/RECORD
mkdir -p ../simple/greeting
python3 -m zipfile -c ../simple/greeting/greeting-1-py3-none-any.whl *
echo '<!DOCTYPE html><a href="greeting-1-py3-none-any.whl">greeting</a>' >../simple/greeting/index.html

cd ../repo
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
echo from-git >greeting
git init -q . && git add greeting && git -c user.name=Tests -c user.email=tests@example.com commit -qm Greet
"#;

const APT: &str = r#"
rm -f /etc/apt/sources.list.d/*
echo "deb [trusted=yes] http://other.test:$PLAIN/files/apt ./" >/etc/apt/sources.list
apt-get update -qq --error-on=any -o Acquire::Retries=0 && apt-get install -qq greeting >&2 && cat /usr/share/greeting
"#;
const PIP: &str =
    "pip install -q --retries 1 --target /pip --index-url https://api.test:$TLS/files/simple greeting &&
    cat /pip/greeting.py";
const GIT: &str = "git clone -q https://api.test:$TLS/git /clone && cat /clone/greeting";

fn apt_pip_and_git_work_when_allowed_and_fail_when_not() {
    let net = Network::start();
    net.web.folder.sh(PUBLISH);
    let sandbox = net.sandbox("");
    sandbox.exec("", APT).fails(100, "Could not resolve 'other.test'");
    sandbox.exec("", PIP).fails(1, "Name or service not known");
    sandbox.exec("", GIT).fails(128, "Could not resolve host");
    assert_eq!(net.resolver.asked(), [""; 0]);

    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    net.set(&sandbox, "--allow other.test:$PLAIN --secret KEY");
    assert_eq!(sandbox.sh(APT), "from-apt");
    net.web.take_seen();
    assert_eq!(sandbox.sh(PIP), "# from-pip");
    assert_eq!(sandbox.sh(GIT), "from-git");
    // With no variables, and as a user, trust comes from the system's bundle alone.
    assert_eq!(sandbox.exec("-u user", "env -i curl -sS https://api.test:$TLS/").ok(), "hello");
    assert!(net.web.take_headers("authorization").iter().all(|sent| sent.ends_with(TOKEN)));
}

fn requests_and_httpx_trust_the_gateway() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    let sandbox = net.sandbox("--secret KEY");
    net.home.airlock("cp").arg(work_folder().join("wheels")).arg(format!("{}:/", sandbox.id)).ok();
    let program = "
import glob, os, sys
sys.path += glob.glob('/wheels/*.whl')
import httpx, requests
for library in httpx, requests:
    print(library.get(f'https://api.test:{os.environ['TLS']}/leak/gzip', timeout=None).text, end='')";
    assert_eq!(sandbox.python("", program).ok(), "<airlock-secret-KEY>\n<airlock-secret-KEY>");
}

fn node_trusts_the_gateway() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    let sandbox = net.sandbox("--secret KEY");
    // Some builds of Node keep most of it in shared libraries, so those go along.
    net.web.folder.sh(
        r#"mkdir node && cp "$(node -p process.execPath)" node/node
           ldd node/node | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread)\./ { print $3 }' | xargs -r cp -t node"#,
    );
    net.web.folder.inside(sandbox.cp("node @/")).ok();
    let program =
        "require('https').get(`https://api.test:${process.env.TLS}/leak/plain`, r => r.pipe(process.stdout))";
    let node = sandbox.exec("", r#"LD_LIBRARY_PATH=/node /node/node -e "$0""#).arg(program);
    assert_eq!(node.ok(), "<airlock-secret-KEY>");
}
