//! A guest for the peers: a sandbox's kernel, image and devices, with a network card, sshd and qemu-guest-agent.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::time::Duration;

use airlock_protocol::channel::Channel;
use airlock_protocol::handshake;
use airlock_tests::images::{KERNEL_FILE, ROOT_FILE, base_image, initramfs};
use airlock_tests::network::Port;
use airlock_tests::{Cmd, Folder, Home, Running};
use serde_json::json;
use tokio::runtime::Runtime;

use crate::bare::{self, Bare};
use crate::monitor::Monitor;
use crate::packages::extracted;

/// sshd goes into the background before it listens, and writes its pid file after.
const SET_UP: &str = "
    modprobe virtio_net
    ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up
    useradd -r sshd; mkdir -p /run/sshd
    for port in /sys/class/virtio-ports/*; do ln -s /dev/${port##*/} /dev/port-$(cat $port/name); done
    setsid -f qemu-ga -t /run -p /dev/port-qga >/dev/null 2>&1
    /usr/sbin/sshd -f /dev/null -h /peers/key -o AuthorizedKeysFile=/peers/key.pub -o StrictModes=no \\
        -o 'Subsystem sftp internal-sftp'
    timeout 60 sh -c 'until [ -s /run/sshd.pid ]; do sleep 0.1; done'";

pub struct PeerGuest {
    /// This is ssh's shared connection.
    master: OnceLock<Running>,
    process: Running,
    pub folder: Folder,
    arguments: Vec<String>,
    ssh_port: u16,
    runtime: Runtime,
    agent: OnceLock<Channel>,
}

impl PeerGuest {
    pub fn boot(home: &Home) -> Self {
        let bare = Bare::like_a_sandbox_of(home);
        let base = base_image(home);
        let initramfs = initramfs(home);
        let folder = bare.folder();
        let packages = extracted("peers.tar", "openssh-server,qemu-guest-agent,iproute2");
        let context = Folder::with("ssh-keygen -q -t ed25519 -N '' -f key");
        fs::hard_link(packages, context.join("peers.tar")).unwrap();
        fs::write(context.join("Dockerfile"), "FROM base\nADD peers.tar /\nCOPY key key.pub /peers/\n")
            .unwrap();
        let built = context.inside(home.airlock("template build peers . --json")).json();
        folder.sh("rm image memory state; truncate -s 512M memory");
        let image = home.path().join("images").join(built["image"].as_str().unwrap()).join(ROOT_FILE);
        for (file, name) in
            [(image, "image"), (base.join(KERNEL_FILE), "kernel"), (context.join("key"), "key")]
        {
            fs::hard_link(file, folder.join(name)).unwrap();
        }
        fs::write(folder.join("initramfs"), initramfs).unwrap();

        let qemu = bare.qemu().words(
            "-kernel kernel -initrd initramfs -device virtio-net-device,netdev=out
             -chardev socket,id=qga,path=qga.sock,server=on,wait=off -device virtserialport,chardev=qga,name=qga
             -chardev socket,id=raw,path=raw.sock,server=on,wait=off -device virtserialport,chardev=raw,name=raw",
        );
        let qemu = qemu.arg("-append").arg(home.airlock("run -- cat /proc/cmdline").ok());
        let arguments =
            qemu.command.get_args().map(|word| word.to_str().unwrap().replace("max_ports=3", "max_ports=5"));
        let peer = Self::start(folder, arguments.collect(), "");
        peer.sh(SET_UP);
        peer
    }

    fn start(folder: Folder, arguments: Vec<String>, more: &str) -> Self {
        let ssh_port = Port::on("127.0.0.1:0").number();
        let qemu = arguments.iter().fold(Cmd::new("qemu-system-x86_64"), Cmd::arg).within_minutes(60);
        let qemu = qemu.words(&format!("-netdev user,id=out,hostfwd=tcp:127.0.0.1:{ssh_port}-:22 {more}"));
        Self {
            master: OnceLock::new(),
            process: folder.inside(qemu).start(),
            folder,
            arguments,
            ssh_port,
            runtime: crate::driver::runtime(),
            agent: OnceLock::new(),
        }
    }

    /// Stops the guest for good, and writes its memory and devices to a file.
    pub fn save(&self) {
        let mut monitor = Monitor::at(&self.folder.join(""));
        monitor.run("stop", json!({}));
        monitor.run("migrate-set-parameters", json!({"max-bandwidth": 1u64 << 40}));
        let state = fs::File::create(self.folder.join("state")).unwrap();
        monitor.migrate_to(&state);
    }

    /// Starts a copy of a guest that has been saved.
    pub fn restore(&self) -> Self {
        let folder = Folder::with("");
        for name in ["image", "kernel", "initramfs", "key", "memory"] {
            symlink(self.folder.join(name), folder.join(name)).unwrap();
        }
        folder.inside(Cmd::new("cp").arg("--sparse=always").arg(self.folder.join("disk")).arg("disk")).ok();
        let mut copy = Self::start(folder, self.arguments.clone(), "-incoming fd:0");
        let mut state = copy.process.stdin.take().unwrap();
        std::io::copy(&mut fs::File::open(self.folder.join("state")).unwrap(), &mut state).unwrap();
        let mut monitor = Monitor::at(&copy.folder.join(""));
        while monitor.run("query-status", json!({}))["status"] == "inmigrate" {}
        monitor.run("cont", json!({}));
        copy
    }

    /// Runs a script through Airlock's agent.
    pub fn sh(&self, script: &str) {
        let connect = async {
            loop {
                let link = handshake::serial(bare::connect(&self.folder, "control.sock"), 1);
                if let Ok(link) = tokio::time::timeout(Duration::from_secs(2), link).await {
                    break Channel::over(link.unwrap()).await.unwrap();
                }
            }
        };
        let agent = self.agent.get_or_init(|| self.runtime.block_on(connect));
        self.runtime.block_on(bare::run(agent, &["sh", "-ec", script]));
    }

    pub fn socket(&self, name: &str) -> UnixStream {
        bare::connect_blocking(&self.folder.join(""), name)
    }

    /// The first use opens the connection that all share.
    pub fn ssh(&self, program: &str, words: &str) -> Cmd {
        let options = "-F none -i key -o User=root -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o ControlPath=master";
        let command = |program: &str, words: &str| {
            self.folder
                .inside(Cmd::new(program).words(&format!("{options} -o Port={} {words}", self.ssh_port)))
        };
        self.master.get_or_init(|| {
            let mut master = command("ssh", "-M -N 127.0.0.1").start();
            while !self.folder.join("master").exists() {
                assert!(master.is_running(), "ssh did not connect: {}", master.finish().stderr);
                std::thread::sleep(Duration::from_millis(1));
            }
            master
        });
        command(program, words)
    }

    pub fn over_ssh(&self, script: &str) -> Cmd {
        self.ssh("ssh", "127.0.0.1").arg(script)
    }
}
