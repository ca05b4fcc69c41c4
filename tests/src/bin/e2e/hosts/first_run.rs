//! The first run, as a user who isn't root, on hosts that lack what Debian has.

use std::fs;
use std::path::Path;

use airlock_tests::images::{Layer, Layout, busybox};
use airlock_tests::{Cmd, Folder, Home, Sandbox, eventually, on_firecracker, on_path};
use serde_json::json;

use crate::{Test, test};

const NO_TOOLS: &str = "
    for tool in mmdebstrap debootstrap apt apt-get dpkg dpkg-deb gpg gpgv sqv mke2fs newuidmap ar xz; do
        for path in /usr/bin/$tool /usr/sbin/$tool; do [ ! -e $path ] || mount --bind /dev/null $path; done
    done";
/// The keyring is left with Debian 11's keys, as it was in 2021.
const OLD_KEYS: &str = "
    old=$(cat /usr/share/keyrings/debian-archive-bullseye-*.gpg | base64)
    mount -t tmpfs -o mode=755 none /usr/share/keyrings
    mount -t tmpfs -o mode=755 none /etc/apt/trusted.gpg.d
    echo \"$old\" | base64 -d >/usr/share/keyrings/debian-archive-keyring.gpg";
const SUBORDINATE_IDS: &str = "
    mount -t tmpfs -o mode=755 none /mnt
    echo nobody:1000000:65536 >/mnt/ids
    mount --bind /mnt/ids /etc/subuid
    mount --bind /mnt/ids /etc/subgid";
/// The kernel gives no user namespace to a process in a chroot.
const NO_USER_NAMESPACES: &str = "mount --rbind / /mnt; root=/mnt";

const IN_A_VM: &str = "Installing in an emulated VM";

pub fn tests() -> Vec<Test> {
    let is_nested = std::env::var_os("AIRLOCK_TEST_NESTED").is_some();
    let downloads = |test: Test| test.needs_root().skip_if(is_nested, "needs Debian's mirror");
    let emulated = |test: Test| downloads(test).skip_if(on_firecracker(), "only emulation tries mmdebstrap");
    vec![
        downloads(test!(base_and_an_image_build_with_no_tools_keys_or_namespaces).slow()),
        downloads(test!(the_interpreter_builds_with_no_tools_keys_or_namespaces)).in_lane("hosts"),
        emulated(test!(an_old_keyring_leads_to_the_vm)).in_lane("hosts"),
        emulated(test!(a_lack_of_user_namespaces_leads_to_the_vm)).in_lane("hosts"),
        emulated(test!(mmdebstrap_serves_a_user_who_can_run_it)).in_lane("hosts"),
        test!(the_run_script_installs_only_what_is_missing)
            .skip_if(!Path::new(CHECKOUT).join("scripts/run").exists(), "needs the checkout"),
    ]
}

fn bare_host() -> Home {
    let home = Home::unprivileged_on(&[NO_TOOLS, OLD_KEYS, NO_USER_NAMESPACES].join("\n"));
    home.host_sh("! unshare --user true && ! dpkg --version && ! mmdebstrap --version && [ $(id -u) != 0 ]");
    home
}

fn base_and_an_image_build_with_no_tools_keys_or_namespaces() {
    let home = bare_host();
    home.airlock("doctor").ok();
    let layer = Layer::default().file("busybox", 0o755, fs::read(busybox().unwrap()).unwrap());
    let mut layout = Layout::new(home.path().with_file_name("layout"));
    layout.add("v1", &[layer], json!({}));
    let image = home.airlock("run --template").arg(layout.reference("v1")).words("-- /busybox echo ran");
    assert_eq!(image.fails(0, "Downloading Debian's cloud kernel").text(), "ran");

    let created = home.airlock("create").within_minutes(30).fails(0, "Installing the essential packages");
    let sandbox = Sandbox { id: created.text(), home };
    assert_eq!(sandbox.sh("dpkg --audit && dpkg-query -Wf '${db:Status-Abbrev}\\n' | sort -u"), "ii ");
    sandbox.sh(
        "apt-get check && modprobe loop && git --version && pip --version && python -c 'import ssl, venv'",
    );
    sandbox.sh(
        "test ! -e /bootstrap && test ! -e /usr/sbin/policy-rc.d && test ! -e /usr/share/man/man1/ls.1.gz",
    );
    assert_eq!(sandbox.exec("-u user", "sudo id -u").ok(), "0");
}

fn the_interpreter_builds_with_no_tools_keys_or_namespaces() {
    let home = bare_host();
    let created = home.airlock("create --template code-interpreter-v1").within_minutes(90).ok();
    let sandbox = Sandbox { id: created, home };
    sandbox.sh("curl -fsS http://127.0.0.1:49999/health && python -c 'import pandas, matplotlib.pyplot'");
    assert_eq!(sandbox.sh("dpkg --audit"), "");
}

fn an_old_keyring_leads_to_the_vm() {
    let home = Home::unprivileged_on(&[OLD_KEYS, SUBORDINATE_IDS].join("\n"));
    home.airlock("run -- true")
        .within_minutes(30)
        .fails(0, "This host's mmdebstrap failed")
        .fails(0, IN_A_VM);
}

/// Other tests see the VM's work through, so this one shuts down in the middle of it.
fn a_lack_of_user_namespaces_leads_to_the_vm() {
    let home = Home::unprivileged_on(NO_USER_NAMESPACES);
    let create = home.airlock("create").start();
    eventually("the VM", || !home.vmm_pids().is_empty());
    home.airlock("shutdown").ok();
    assert_eq!(home.vmm_pids(), [0; 0]);
    create.finish().fails(125, IN_A_VM);
}

fn mmdebstrap_serves_a_user_who_can_run_it() {
    let ran =
        Home::unprivileged_on(SUBORDINATE_IDS).airlock("run -- true").fails(0, "Writing the root image");
    assert!(!ran.stderr.contains(IN_A_VM), "{}", ran.stderr);
}

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Cargo, the package managers and Airlock are stubs here, which record how the script calls them.
fn the_run_script_installs_only_what_is_missing() {
    let calls = |programs: &str, doctor: &str| {
        let host = Folder::with(&format!(
            r#"mkdir bin release
            for name in sudo cargo {programs} ../release/airlock; do
                printf '#!/bin/sh\necho "${{0##*/}} $*" >>calls\n' >bin/$name && chmod +x bin/$name
            done
            echo 'echo {doctor}' >>release/airlock"#
        ));
        for program in ["bash", "dirname", "env", "grep"] {
            std::os::unix::fs::symlink(on_path(program).unwrap(), host.join("bin").join(program)).unwrap();
        }
        let script = Cmd::new(Path::new(CHECKOUT).join("scripts/run")).env("PATH", host.join("bin"));
        let script = script.env("HOME", host.join("")).env("CARGO_TARGET_DIR", host.join(""));
        let ran = host.inside(script.env("AIRLOCK_PROFILE", "release")).run();
        host.sh("cat calls 2>/dev/null || true") + &ran.stderr
    };
    let with_kvm = calls("cc apt-get", "warning qemu");
    assert!(with_kvm.ends_with("airlock run") && !with_kvm.contains("apt-get"), "{with_kvm}");
    assert!(calls("cc apt-get", "error qemu").contains("--no-install-recommends qemu-system-x86\n"));
    assert!(calls("cc dnf", "error qemu").contains("sudo dnf install qemu-system-x86-core\n"));
    assert!(calls("dnf", "").contains("sudo dnf install gcc\n"));
}
