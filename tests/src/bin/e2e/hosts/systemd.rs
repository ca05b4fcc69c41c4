//! The `.deb` and its units, with systemd as PID 1 of a namespace in a sandbox, and Firecracker under it.

use airlock_tests::images::base_image;
use airlock_tests::{Cmd, Folder, Home, Running, Sandbox, eventually, on_path, work_folder};

use crate::{Test, test};

const DOCKERFILE: &str = "FROM scratch
ADD systemd.tar /
COPY --from=base /usr/lib/modules /usr/lib/modules
COPY firecracker jailer /usr/local/bin/
COPY airlock.deb /
COPY --chmod=555 image /image
";

/// Only systemd may be in its cgroup, or it could enable no controller below.
const BOOT: &str = r#"
    modprobe kvm-amd && chmod 666 /dev/kvm
    cgroup=$(mktemp -d /sys/fs/cgroup/host.XXXX) && chmod 755 $cgroup
    start='umount /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup && exec /usr/lib/systemd/systemd'
    exec env -i container=airlock unshare --pid --fork --mount-proc sh -ec "
        echo 1 >$cgroup/cgroup.procs; exec unshare --cgroup sh -c '$start'""#;

pub fn tests() -> Vec<Test> {
    let has_firecracker = on_path("firecracker").is_some() && on_path("jailer").is_some();
    let in_vm =
        |test: Test| test.in_lane("hosts").skip_if(!has_firecracker, "needs firecracker and jailer on PATH");
    vec![in_vm(test!(the_units_start_upgrade_restart_and_pause)), in_vm(test!(a_users_own_cgroup_bounds_vms))]
}

struct Host {
    systemd: Running,
    vm: Sandbox,
}

impl Host {
    fn new() -> Self {
        let home = Home::fresh();
        home.configure("qemu.nested = true");
        let inputs = work_folder().join("hosts");
        let context = Folder::with(&format!(
            "cp -l {inputs:?}/systemd.tar {inputs:?}/airlock.deb . && cp -al {:?} image
            cp $(command -v firecracker) $(command -v jailer) . && echo '{DOCKERFILE}' >Dockerfile",
            base_image(&home)
        ));
        let on_qemu = |words: &str| home.airlock("--backend qemu").words(words);
        context.inside(on_qemu("template build host . --memory 4G")).ok();
        Self::boot(Sandbox { id: on_qemu("create --template host").ok(), home: home.clone() })
    }

    fn boot(vm: Sandbox) -> Self {
        let host = Self { systemd: vm.exec("", BOOT).within_minutes(60).start(), vm };
        eventually("systemd", || host.login("systemctl is-active multi-user.target").run().code == 0);
        host
    }

    /// Runs a script as root, in a scope of its own, as a login has.
    fn login(&self, script: &str) -> Cmd {
        let enter = r#"exec nsenter -a -t $(pgrep -ox systemd) systemd-run -q --scope --slice user.slice sh -ec "$0""#;
        self.vm.exec("", enter).arg(script)
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.login(script).ok()
    }

    fn reboot(self) -> Self {
        self.login("systemctl poweroff").run();
        self.systemd.finish();
        Self::boot(self.vm)
    }

    /// Asserts that the unit's process is the home's only supervisor, and returns its id.
    #[track_caller]
    fn supervisor(&self) -> String {
        let main = self.sh("systemctl show --value -p MainPID airlock");
        assert_eq!(self.sh("pgrep -f '^[^ ]*airlock supervisor'"), main);
        main
    }
}

fn the_units_start_upgrade_restart_and_pause() {
    let host = Host::new();
    host.sh("dpkg -i /airlock.deb && cp -a /image /var/lib/airlock/images/base");
    host.sh("printf '[pool]\\nmemory = 0' >/var/lib/airlock/config.toml");
    let mut supervisor = host.supervisor();
    host.sh("airlock create --name box && airlock exec box -- sh -c 'echo kept >/dev/shm/mark'");
    let vmm = host.sh("pgrep -x firecracker");
    let mark = "airlock exec box -- cat /dev/shm/mark";

    for replace in
        ["dpkg -i /airlock.deb", "airlock restart", "kill -9 $(pgrep -xo airlock); sleep 1; airlock ls"]
    {
        host.sh(replace);
        let next = host.supervisor();
        assert_ne!(next, supervisor, "{replace}");
        supervisor = next;
        assert_eq!(host.sh(mark), "kept");
        assert_eq!(host.sh("pgrep -x firecracker"), vmm);
    }
    let serves = "until curl -so /dev/null 127.0.0.1:3000; do sleep 1; done";
    host.sh(&format!(
        "echo 'AIRLOCK_SERVE_FLAGS=--listen 127.0.0.1:3000' >/etc/default/airlock
        systemctl enable --now airlock-serve; {serves}; airlock restart; {serves}"
    ));
    host.supervisor();

    let host = host.reboot();
    host.sh(serves);
    assert!(host.sh("airlock ls").contains("paused"));
    assert_eq!(host.sh(&format!("airlock resume box >/dev/null && {mark}")), "kept");

    // The VM runs on with no supervisor, and must be paused all the same.
    host.sh("systemctl stop airlock");
    let host = host.reboot();
    assert!(host.sh("airlock ls").contains("paused"));
    assert_eq!(host.sh(&format!("airlock resume box >/dev/null && {mark}")), "kept");

    host.sh("airlock shutdown && airlock ls");
    host.supervisor();
    host.sh("airlock resume box && systemctl stop airlock && dpkg -r airlock");
    host.sh("! pgrep -x 'firecracker|airlock'");
}

fn a_users_own_cgroup_bounds_vms() {
    let host = Host::new();
    let cgroup = "/sys/fs/cgroup/user.slice/user-1000.slice/user@1000.service";
    host.sh(&format!(
        "dpkg -x /airlock.deb / && useradd -m -u 1000 user && systemctl start user@1000
        mkdir -p /home/user/home/images && cp -a /image /home/user/home/images/base
        printf '[pool]\\nmemory = 0\\n[limits]\\ncgroup = \"{cgroup}\"' >/home/user/home/config.toml
        chown -R user /home/user"
    ));
    let as_user = |command: &str| {
        let user = "setpriv --reuid 1000 --regid 1000 --init-groups";
        host.login(&format!("XDG_RUNTIME_DIR=/run/user/1000 AIRLOCK_HOME=/home/user/home {user} {command}"))
    };
    let outside = "the supervisor runs outside it; start it inside";
    assert!(as_user("airlock doctor").ok().contains(outside));
    as_user("airlock run -- true").fails(0, outside);

    as_user("systemd-run --user --scope airlock restart").ok();
    let report = as_user("airlock doctor").ok();
    assert!(report.contains("each VM has a cgroup for cpu, memory, pids"), "{report}");
    assert!(!as_user("airlock create").fails(0, "").stderr.contains("is not used"));
    let settings =
        host.sh(&format!("cd {cgroup}/airlock/*/ && cat cpu.max memory.swap.max && wc -l <cgroup.procs"));
    assert_eq!(settings, "200000 100000\n0\n1");
}
