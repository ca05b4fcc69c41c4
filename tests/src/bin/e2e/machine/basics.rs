//! What programs expect of any booted Linux.

use airlock_tests::network::{Network, TOKEN};
use airlock_tests::{Folder, Home, Sandbox, block_on};

use super::{LANE, busybox_sandbox};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(an_image_with_no_tools_gets_modules_devices_and_limits).needs_busybox().short(),
        test!(modules_load_in_a_home_that_has_only_the_kernel)
            .in_lane(LANE)
            .needs_busybox()
            .skip_if(std::env::var_os("AIRLOCK_TEST_NESTED").is_some(), "needs Debian's mirror"),
        test!(a_large_tree_can_be_watched),
        test!(a_cold_boot_clears_run_and_keeps_the_rest),
        test!(variables_reach_login_shells_sudo_and_init_scripts),
        test!(a_users_own_roots_gain_the_gateways_ca),
        test!(a_thrashing_workload_is_killed_and_a_full_cache_is_not).slow(),
    ]
}

fn an_image_with_no_tools_gets_modules_devices_and_limits() {
    let sandbox = busybox_sandbox(&Home::fresh());
    assert_eq!(
        sandbox.sh("busybox ip link add br0 type bridge && ls /sys/class/net/br0/bridge/stp_state"),
        "/sys/class/net/br0/bridge/stp_state"
    );
    let attach = "busybox truncate -s 1M /tmp/file && busybox losetup -f /tmp/file && cat /sys/block/loop0/loop/backing_file";
    assert!(sandbox.sh(attach).ends_with("/tmp/file"));
    assert_eq!(
        sandbox.sh("stat -c %a /dev/fuse /dev/net/tun /dev/ptmx /tmp /run/lock /dev/mqueue | xargs"),
        "666 666 666 1777 1777 1777"
    );
    assert_eq!(sandbox.sh("busybox grep -c ' / overlay ' /etc/mtab; readlink /var/run"), "1\n/run");
    let as_user =
        "busybox nc -l -p 80 & until echo | busybox nc 127.0.0.1 80; do sleep 1; done; wait; ulimit -n";
    assert_eq!(sandbox.exec("-u app", as_user).ok().trim(), "65536");
    assert_eq!(sandbox.sh("cat /proc/sys/vm/max_map_count"), "1048576");
    assert_eq!(sandbox.airlock("diff").ok(), "A /tmp\nA /tmp/file");
}

/// Without `base`, the modules' indexes are Airlock's own and not depmod's.
fn modules_load_in_a_home_that_has_only_the_kernel() {
    let sandboxes = [Home::empty(), Home::fresh()].map(|home| busybox_sandbox(&home));
    sandboxes[0].sh("busybox ip link add br0 type bridge");
    let count =
        "cd /lib/modules/*; busybox wc -w <modules.dep; busybox grep -c '^alias rtnl-link-' modules.alias";
    assert_eq!(sandboxes[0].sh(count), sandboxes[1].sh(count));
}

fn a_large_tree_can_be_watched() {
    let sandbox = Sandbox::create("");
    sandbox.sh("mkdir /dev/shm/tree && cd /dev/shm/tree && seq 9100 | xargs mkdir");
    block_on(async {
        let mut watcher = sandbox.client().await.files().watch("/dev/shm/tree", true).await.unwrap();
        sandbox.sh("touch /dev/shm/tree/9100/file");
        assert!(watcher.next_change().await.unwrap().path.ends_with("9100/file"));
    });
}

fn a_cold_boot_clears_run_and_keeps_the_rest() {
    let sandbox = Sandbox::create("");
    sandbox.sh("echo 1 >/run/server.pid; rm -r /run/lock; echo kept | tee /tmp/file /var/lib/docker/file
        echo '192.0.2.1 database' >>/etc/hosts; echo 'search example.com' >>/etc/resolv.conf");
    sandbox.airlock("pause").ok();
    sandbox.airlock("resume --cold").ok();
    assert_eq!(sandbox.sh("ls /run; cat /tmp/file /var/lib/docker/file"), "lock\nkept\nkept");
    assert_eq!(
        sandbox.sh("grep -c database /etc/hosts; grep -c $(hostname) /etc/hosts; tail -n 1 /etc/resolv.conf"),
        "1\n1\nsearch example.com"
    );
}

fn variables_reach_login_shells_sudo_and_init_scripts() {
    let net = Network::start();
    let context =
        Folder::with("printf '%s\\n' 'FROM base' 'ENV PATH=/opt/t:$PATH FROM_IMAGE=yes' >Dockerfile");
    context.inside(net.home.airlock("template build app .")).ok();
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    let odd = "it's \"$(odd)\" #1";
    let sandbox = net.sandbox(&format!("--template app --env ODD={odd}"));
    let login = |flags| {
        sandbox.airlock(&format!("exec -u user {flags}")).words("-- /bin/bash -lc").arg("echo $PATH").ok()
    };
    assert!(login("").starts_with("/opt/t:"));
    assert_eq!(login("-e PATH=/one:/usr/bin"), "/one:/usr/bin");

    // The secret comes while the sandbox runs.
    net.set(&sandbox, "--secret KEY");
    let show = r#"echo "${PATH%%:*}|$FROM_IMAGE|$ODD|$KEY|$NODE_EXTRA_CA_CERTS""#;
    let expected = sandbox.sh(show);
    assert!(expected.starts_with(&format!("/opt/t|yes|{odd}|")) && !expected.contains("||"), "{expected}");
    for via in ["sudo sh -c", "sudo su - root -c", "env -i HOME=$HOME bash -lc"] {
        assert_eq!(sandbox.exec("-u user", &format!(r#"{via} "$0""#)).arg(show).ok(), expected, "{via}");
    }
    let script = format!("#!/bin/sh\n. /lib/lsb/init-functions\n{show}\n");
    sandbox.exec("-i", "cat >/etc/init.d/show && chmod +x /etc/init.d/show").input(script).ok();
    assert_eq!(sandbox.sh("service show start"), expected.replace("/opt/t", "/usr/local/sbin"));
}

fn a_users_own_roots_gain_the_gateways_ca() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    let sandbox = net.sandbox("--secret KEY --allow other.test:$TLS --env CURL_CA_BUNDLE=/own.pem");
    sandbox.exec("-i", "cat >/own.pem").input(net.web.authority.clone()).ok();
    // The first host shows the gateway's certificate, and the second its own.
    let both = "curl -sS https://api.test:$TLS/ https://other.test:$TLS/";
    assert_eq!(sandbox.exec("-u user", both).ok(), "hello\nhello");
    let python =
        "import os, urllib.request as r; print(r.urlopen(f'https://api.test:{os.environ['TLS']}/').status)";
    assert_eq!(sandbox.python("-e SSL_CERT_FILE=/own.pem", python).ok(), "200");
    assert_eq!(sandbox.sh("cat /own.pem"), net.web.authority.trim_end());
}

/// It holds all but a little of the memory, and jumps about in thrice as many mapped pages as fit in the rest, as a
/// program does in its code. Read-ahead would serve a scan in order, which therefore isn't thrashing.
const THRASH: &str = "
import mmap
file = open('/mapped')
pages = mmap.mmap(file.fileno(), 60 << 20, prot=mmap.PROT_READ)
held = b'x' * (int(open('/sys/fs/cgroup/memory.max').read()) - (20 << 20))
at = 0
while True:
    at = (at + 23456789) % len(pages)
    pages[at]
";

fn a_thrashing_workload_is_killed_and_a_full_cache_is_not() {
    let sandbox = Sandbox::create("--memory 320M");
    sandbox.sh("yes | head -c 240M >/mapped; cat /mapped /mapped /mapped >/dev/null");
    sandbox.python("", THRASH).fails(137, "ran out of memory");
    // The kernel itself never ran out.
    assert_eq!(sandbox.sh("grep '^oom ' /sys/fs/cgroup/memory.events"), "oom 0");
}
