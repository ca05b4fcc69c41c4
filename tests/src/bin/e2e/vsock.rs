//! The agent's real AF_VSOCK path and the host's CONNECT handshake, on a host that can't run Firecracker.
//!
//! vhost-device-vsock gives a QEMU guest a vsock device behind the same handshake as Firecracker's. On
//! the host it uses only Unix sockets.

use std::fs;
use std::path::Path;
use std::time::Duration;

use airlock_protocol::channel::Channel;
use airlock_protocol::guest::guest_client::GuestClient;
use airlock_protocol::guest::{Command, Open, ToJob, Work, from_job, to_job, work};
use airlock_protocol::{CONTROL_PORT, TRANSPORT_PARAMETER, handshake};
use airlock_tests::images::{KERNEL_FILE, ROOT_FILE, base_image, create_disk, initramfs};
use airlock_tests::{Cmd, Home, Running, block_on, eventually, on_firecracker};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio_stream::StreamExt;

use crate::confinement::KNOCK;
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(the_agent_serves_only_the_host_and_survives_a_cut)
            .skip_if(on_firecracker(), "every test here uses vsock"),
    ]
}

fn boot(folder: &Path) -> [Running; 2] {
    let home = Home::shared();
    let image = base_image(&home);
    fs::write(folder.join("initramfs"), initramfs(&home)).unwrap();
    create_disk(&folder.join("disk"));
    for file in [KERNEL_FILE, ROOT_FILE] {
        std::os::unix::fs::symlink(image.join(file), folder.join(file)).unwrap();
    }
    let start = |mut cmd: Cmd| {
        cmd.command.current_dir(folder);
        cmd.start()
    };
    let device = start(
        Cmd::new("vhost-device-vsock").words("--guest-cid 3 --socket vhost.sock --uds-path vsock.sock"),
    );
    eventually("the vhost socket", || folder.join("vhost.sock").exists());
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap();
    let mhz: f64 = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("cpu MHz")?.rsplit(' ').next()?.parse().ok())
        .unwrap();
    let qemu = Cmd::new("qemu-system-x86_64").words(&format!(
        "-M microvm,rtc=on,memory-backend=ram -accel tcg -cpu max -m 256 -nodefaults -display none -no-reboot -sandbox on
         -object memory-backend-memfd,id=ram,size=256M,share=on -global virtio-mmio.force-legacy=false
         -chardev socket,id=vhost,path=vhost.sock -device vhost-user-vsock-device,chardev=vhost
         -drive id=image,if=none,format=raw,readonly=on,file={ROOT_FILE} -device virtio-blk-device,drive=image
         -drive id=disk,if=none,format=raw,file=disk -device virtio-blk-device,drive=disk
         -kernel {KERNEL_FILE} -initrd initramfs -append"
    ));
    [
        start(qemu.arg(format!(
            "panic=-1 reboot=t tsc=reliable tsc_early_khz={:.0} {TRANSPORT_PARAMETER}=vsock",
            mhz * 1000.0
        ))),
        device,
    ]
}

async fn connect(socket: &Path) -> UnixStream {
    loop {
        let dial = async { handshake::vsock(UnixStream::connect(socket).await?, CONTROL_PORT).await };
        match tokio::time::timeout(Duration::from_secs(2), dial).await {
            Ok(Ok(link)) => return link,
            _ => tokio::time::sleep(Duration::from_millis(200)).await,
        }
    }
}

/// Runs a command on a new link, and returns its output. With a known `job`, it only reads it again.
async fn output(socket: &Path, job: &str, user: &str, argv: &[&str]) -> String {
    let mut agent =
        GuestClient::with_origin(Channel::over(connect(socket).await).await.unwrap(), Channel::origin());
    let command = Command {
        argv: argv.iter().map(|word| word.as_bytes().into()).collect(),
        user: user.into(),
        ..Command::default()
    };
    let work = Some(Work { kind: Some(work::Kind::Command(command)) });
    let open = Open { job: job.into(), attachment: "test".into(), work, offset: Some(0), ..Open::default() };
    let requests =
        tokio_stream::once(ToJob::from(to_job::Message::Open(open))).chain(tokio_stream::pending());
    let mut events = agent.attach(requests).await.unwrap().into_inner();
    let mut text = String::new();
    loop {
        match events.message().await.unwrap().unwrap().message.unwrap() {
            from_job::Message::Output(output) => text += str::from_utf8(&output.data).unwrap(),
            from_job::Message::Done(done) => return format!("{text}{}", done.exit.unwrap().code),
            _ => {}
        }
    }
}

fn the_agent_serves_only_the_host_and_survives_a_cut() {
    let folder = tempfile::tempdir().unwrap();
    let _guest = boot(folder.path());
    let socket = folder.path().join("vsock.sock");
    block_on(async {
        let once = ["sh", "-c", "echo ran >> /count; cat /count; modprobe vsock_loopback"];
        assert_eq!(output(&socket, "once", "", &once).await, "ran\n0");

        let mut cut = connect(&socket).await;
        cut.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\x00\x00\x06\x04\x00\x00\x00\x00\x00\x00")
            .await
            .unwrap();
        drop(cut);
        assert_eq!(output(&socket, "once", "", &once).await, "ran\n0");
        assert_eq!(output(&socket, "count", "", &["cat", "/count"]).await, "ran\n0");

        let outcomes = output(&socket, "knock", "user", &["python3", "-c", KNOCK]).await;
        assert!(outcomes.ends_with("\n0") && !outcomes.contains("REACHED"), "{outcomes}");
    });
}
