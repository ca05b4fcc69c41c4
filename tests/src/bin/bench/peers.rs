//! Commands, files and downloads, beside OpenSSH, qemu-guest-agent, the raw link and QEMU's own network.
//!
//! The peers run in a guest with a sandbox's kernel, image and devices, and a network card.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use airlock_protocol::channel::Channel;
use airlock_protocol::handshake;
use airlock_tests::images::{KERNEL_FILE, ROOT_FILE, base_image, initramfs};
use airlock_tests::network::{Network, Port};
use airlock_tests::{Cmd, Folder, Home, eventually, noise, on_firecracker, on_path, work_folder};
use serde_json::{Value, json};

use crate::bare::{self, Bare, Vm};
use crate::driver::Driver;
use crate::report::{at_least, at_most, samples, skipped, timed, times};

const SIZE: usize = 32 << 20;
const ROUNDS: usize = 5;
const EXECS: usize = 100;

const SET_UP: &str = "
    modprobe virtio_net
    ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up
    useradd -r sshd; mkdir -p /run/sshd
    for port in /sys/class/virtio-ports/*; do ln -s /dev/${port##*/} /dev/port-$(cat $port/name); done
    setsid -f qemu-ga -t /run -p /dev/port-qga >/dev/null 2>&1
    /usr/sbin/sshd -f /dev/null -h /peers/key -o AuthorizedKeysFile=/peers/key.pub -o StrictModes=no \\
        -o 'Subsystem sftp internal-sftp'";

struct Peers {
    bare: Bare,
    vm: Vm,
    agent: Channel,
    ssh_port: u16,
}

impl Peers {
    fn boot(home: &Home) -> Self {
        let bare = Bare::like_a_sandbox_of(home);
        let base = base_image(home);
        let initramfs = initramfs(home);
        let folder = bare.folder();
        let packages = work_folder().join("peers.tar");
        if !packages.exists() {
            let extract = "--quiet --variant=extract --include=openssh-server,qemu-guest-agent,iproute2 trixie peers.tar";
            folder.inside(Cmd::new("mmdebstrap").words(extract)).ok();
            fs::rename(folder.join("peers.tar"), &packages).unwrap();
        }
        let context = Folder::with("ssh-keygen -q -t ed25519 -N '' -f key");
        fs::hard_link(packages, context.join("peers.tar")).unwrap();
        fs::write(context.join("Dockerfile"), "FROM base\nADD peers.tar /\nCOPY key key.pub /peers/\n")
            .unwrap();
        let built = context.inside(home.airlock("template build peers . --json")).json();
        folder.sh("rm image memory; truncate -s 512M memory");
        let image = home.path().join("images").join(built["image"].as_str().unwrap()).join(ROOT_FILE);
        for (file, name) in
            [(image, "image"), (base.join(KERNEL_FILE), "kernel"), (context.join("key"), "key")]
        {
            fs::hard_link(file, folder.join(name)).unwrap();
        }
        fs::write(folder.join("initramfs"), initramfs).unwrap();

        let kernel_arguments = home.airlock("run -- cat /proc/cmdline").ok();
        let ssh_port = Port::on("127.0.0.1:0").number();
        let qemu = bare.qemu().words(&format!(
            "-kernel kernel -initrd initramfs -device virtio-net-device,netdev=out
             -netdev user,id=out,hostfwd=tcp:127.0.0.1:{ssh_port}-:22
             -chardev socket,id=qga,path=qga.sock,server=on,wait=off -device virtserialport,chardev=qga,name=qga
             -chardev socket,id=raw,path=raw.sock,server=on,wait=off -device virtserialport,chardev=raw,name=raw"
        ));
        let arguments =
            qemu.command.get_args().map(|word| word.to_str().unwrap().replace("max_ports=3", "max_ports=5"));
        let qemu = arguments.fold(Cmd::new(qemu.command.get_program()), Cmd::arg);
        let process = folder.inside(qemu.arg("-append").arg(kernel_arguments)).start();
        let agent = bare.runtime.block_on(async {
            loop {
                let link = handshake::serial(bare::connect(&folder, "control.sock").await, 1);
                if let Ok(link) = tokio::time::timeout(Duration::from_secs(2), link).await {
                    break Channel::over(link.unwrap()).await.unwrap();
                }
            }
        });
        let peers = Self { bare, vm: Vm { process, folder }, agent, ssh_port };
        peers.sh(SET_UP);
        peers
    }

    fn sh(&self, script: &str) {
        self.bare.runtime.block_on(bare::run(&self.agent, &["sh", "-ec", script]));
    }

    fn socket(&self, name: &str) -> UnixStream {
        let socket = self.bare.runtime.block_on(bare::connect(&self.vm.folder, name)).into_std().unwrap();
        socket.set_nonblocking(false).map(|()| socket).unwrap()
    }

    fn ssh(&self, program: &str, words: &str) -> Cmd {
        let options = "-F none -i key -o User=root -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o ControlPath=master";
        self.vm
            .folder
            .inside(Cmd::new(program).words(&format!("{options} -o Port={} {words}", self.ssh_port)))
    }

    fn exec_by_guest_agent(&self) -> impl FnMut() {
        let mut socket = BufReader::new(self.socket("qga.sock"));
        let mut ask = move |command: &str, arguments: Value| {
            socket
                .get_mut()
                .write_all(json!({"execute": command, "arguments": arguments}).to_string().as_bytes())
                .unwrap();
            let reply = socket.by_ref().lines().next().unwrap().unwrap();
            serde_json::from_str::<Value>(&reply).unwrap().get("return").expect(&reply).clone()
        };
        move || {
            let started = ask("guest-exec", json!({"path": "true", "capture-output": true}));
            // It has no way to wait, and asking at once is its quickest.
            while ask("guest-exec-status", started.clone())["exited"] != true {}
        }
    }

    /// The guest runs `script` on its end of a bare serial port, while the host does `work` on the other.
    fn over_the_raw_link(&self, script: &str, work: impl FnOnce(&mut UnixStream) + Send) {
        let mut socket = self.socket("raw.sock");
        std::thread::scope(|scope| {
            scope.spawn(|| work(&mut socket));
            self.sh(script);
        });
    }

    fn transfers<'a>(&'a self, data: &'a [u8], fetch: String) -> [Work<'a>; 6] {
        fs::write(self.vm.folder.join("file"), data).unwrap();
        let send = move |into: &str| {
            let take = format!("dd if=/dev/port-raw bs=64K count={} iflag=fullblock {into}", SIZE >> 16);
            self.over_the_raw_link(&take, |socket| socket.write_all(data).unwrap())
        };
        let receive = |socket: &mut UnixStream| socket.read_exact(&mut vec![0; SIZE]).unwrap();
        [
            work("the raw link, into the guest", move || send("of=/dev/null")),
            work("the raw link, into a synced file", move || send("of=/file conv=fsync")),
            work("the raw link, out of a file", move || {
                self.over_the_raw_link("dd if=/file of=/dev/port-raw bs=256K", receive)
            }),
            work("scp in", || self.ssh("scp", "file 127.0.0.1:/file").ok()),
            work("scp out", || self.ssh("scp", "127.0.0.1:/file file").ok()),
            work("curl through QEMU's user networking", move || self.sh(&fetch)),
        ]
    }
}

type Work<'a> = (&'static str, Box<dyn FnMut() + 'a>);

fn work<'a, T>(measure: &'static str, mut run: impl FnMut() -> T + 'a) -> Work<'a> {
    (measure, Box::new(move || drop(run())))
}

/// The measures are interleaved, so that a drift in the host's speed affects all. The first twentieth of the
/// rounds only warms up.
fn in_turns(mut works: Vec<Work>, rounds: usize, report: impl Fn(&str, Vec<Duration>) -> f64) -> Vec<f64> {
    let mut taken = vec![Vec::new(); works.len()];
    let uncounted = rounds.div_ceil(20);
    for _ in 0..uncounted + rounds {
        works.iter_mut().zip(&mut taken).for_each(|((_, run), taken)| taken.push(timed(run).0));
    }
    works
        .iter()
        .zip(taken)
        .map(|((measure, _), mut taken)| report(measure, taken.split_off(uncounted)))
        .collect()
}

pub fn bench() {
    let net = Network::start();
    let peers = (!on_firecracker() && on_path("ssh").is_some()).then(|| Peers::boot(&net.home));
    let _master = peers.as_ref().map(|peers| {
        let master = peers.ssh("ssh", "-M -N 127.0.0.1").start();
        eventually("the shared connection", || peers.vm.folder.join("master").exists());
        master
    });
    let driver = Driver::new(&net.home);
    let guest = net.sandbox("--allow api.test:$PLAIN");
    let sandbox = driver.runtime.block_on(driver.client.sandbox(&guest.id)).unwrap();

    let mut execs = vec![
        work("exec, by the Rust client", || driver.exec(&sandbox)),
        work("exec, by the CLI", || guest.airlock("exec").arg("true").ok()),
    ];
    execs.extend(peers.iter().flat_map(|peers| {
        [
            work("exec, by OpenSSH on a shared connection", || peers.ssh("ssh", "127.0.0.1 /bin/true").ok()),
            work("exec, by qemu-guest-agent", peers.exec_by_guest_agent()),
        ]
    }));
    if let [exec, by_cli, ssh, guest_agent] = in_turns(execs, EXECS, times)[..] {
        at_most("exec by the CLI, to OpenSSH's", by_cli / ssh, 0.5);
        at_most("exec, to qemu-guest-agent's", exec / guest_agent, 1.0);
    }

    let data = noise(1, SIZE);
    fs::write(net.web.folder.join("file"), &data).unwrap();
    let fetch = |host: &str| net.fill(&format!("curl -fsS -o /dev/null http://{host}:$PLAIN/files/file"));
    let mut transfers = vec![
        work("upload, synced to the disk", || {
            driver.runtime.block_on(sandbox.files().write("/file", &data)).unwrap()
        }),
        work("download", || {
            assert_eq!(driver.runtime.block_on(sandbox.files().read("/file")).unwrap().len(), SIZE)
        }),
        work("curl through the gateway", || guest.sh(&fetch("api.test"))),
    ];
    transfers.extend(peers.iter().flat_map(|peers| peers.transfers(&data, fetch("10.0.2.2"))));
    let rates = |measure: &str, taken: Vec<Duration>| {
        samples(measure, "MB/s", taken.iter().map(|time| SIZE as f64 / 1e6 / time.as_secs_f64()))
    };
    let [upload, download, gateway, raw_up, _, raw_down, scp_up, scp_down, user_network] =
        in_turns(transfers, ROUNDS, rates)[..]
    else {
        return skipped("the peers", "they need QEMU and ssh");
    };
    at_least("upload, to the raw link", upload / raw_up, 0.7);
    at_least("download, to the raw link", download / raw_down, 0.7);
    at_least("upload, to scp", upload / scp_up, 3.0);
    at_least("download, to scp", download / scp_down, 3.0);
    at_least("the gateway, to QEMU's user networking", gateway / user_network, 1.0);
}
