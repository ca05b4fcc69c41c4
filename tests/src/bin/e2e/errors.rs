//! Bad input and a bad host get errors that name the cause and the remedy.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use airlock_client::SandboxOptions;
use airlock_tests::mount::Mount;
use airlock_tests::{Cmd, Home, Sandbox, block_on, eventually, on_firecracker, on_path, signal};
use rustix::process::Signal;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(bad_flags_and_ids_are_named),
        test!(variables_that_no_command_could_take_are_refused_at_create),
        test!(a_bad_config_is_named_with_its_line),
        test!(a_folder_that_is_not_ours_is_left_alone),
        test!(a_missing_program_names_its_package),
        test!(a_guest_that_does_not_boot_shows_its_console),
        test!(a_full_host_disk_is_named).needs_root(),
        test!(a_killed_vm_fails_its_callers_and_can_be_removed),
        test!(doctor_and_auto_agree_about_kvm),
        test!(firecracker_is_downloaded_if_it_is_missing).skip_if(!on_firecracker(), "needs Firecracker"),
    ]
}

fn bad_flags_and_ids_are_named() {
    let home = Home::shared();
    home.airlock("run --memory lots -- true").fails(125, "a size such as 512M");
    home.airlock("run --memory 512 -- true").fails(125, "512 B is out of range; give --memory from");
    home.airlock("run --cpus 99 -- true").fails(125, "--cpus from 1 to 32");
    home.airlock("run --timeout soon -- true").fails(125, "a time such as 30s");
    home.airlock("create --name a/b").fails(125, "can't be a name");
    home.airlock("create --template nonesuch").fails(125, "no template \"nonesuch\"");
    home.airlock("exec nonesuch -- true").fails(125, "no sandbox \"nonesuch\"; `airlock ls`");
}

/// The host's own kernel would not pass such a variable to the CLI.
fn variables_that_no_command_could_take_are_refused_at_create() {
    block_on(async {
        let client = Home::shared().client().await;
        let create = async |count: usize, bytes: usize| {
            let set =
                |options: SandboxOptions, number| options.env(format!("V{number:02}"), "x".repeat(bytes));
            client.create((0..count).fold(SandboxOptions::default().ephemeral(), set)).await
        };
        for (count, bytes, cause) in [(1, 200_000, "V00 takes 195.3 KiB"), (21, 100_000, "2 MiB in all")] {
            let message = create(count, bytes).await.err().unwrap().to_string();
            assert!(message.contains(cause) && message.ends_with("put large data in a file"), "{message}");
        }
        let longest = (128 << 10) - "V00=\0".len();
        let fitting = create(15, longest).await.unwrap();
        let sandbox = Sandbox { id: fitting.id().into(), home: Home::shared() };
        assert_eq!(sandbox.sh("echo ${#V14}"), longest.to_string());
    });
}

fn a_bad_config_is_named_with_its_line() {
    let home = Home::empty();
    home.configure("\u{feff}backend = \"qemu\"\r\nbakend = 1\r\n");
    assert!(home.airlock("create").fails(125, "line 2").stderr.contains("bakend"));
}

fn a_folder_that_is_not_ours_is_left_alone() {
    let home = Home::empty();
    fs::create_dir_all(home.path().join("vms/precious")).unwrap();
    home.airlock("ls").fails(125, "not Airlock's");
    fs::remove_dir(home.path().join("vms/precious")).unwrap();
}

fn a_missing_program_names_its_package() {
    let home = Home::empty();
    home.airlock("--backend qemu run -- true")
        .env("PATH", "/nowhere")
        .fails(125, "install qemu-system-x86 with apt");
}

fn a_guest_that_does_not_boot_shows_its_console() {
    let home = Home::fresh();
    let root = home.path().join("images").join(&home.entries("images")[0]).join("root.erofs");
    fs::remove_file(&root).unwrap();
    fs::write(&root, vec![0; 1 << 20]).unwrap();
    let ran = home.airlock("run --memory 200M -- true").fails(125, "did not boot");
    assert!(ran.stderr.contains("console ends:") && ran.stderr.contains("mounting erofs"), "{}", ran.stderr);
}

fn a_full_host_disk_is_named() {
    let mount = Mount::new("ext4", 2);
    let home = Home::fresh_in(mount.path());
    home.airlock("run -- true").ok();
    let filler = mount.fill(0);
    home.airlock("run -- true").fails(125, "the host's disk is full; free some space");
    drop(filler);
    home.airlock("run -- true").ok();
}

fn a_killed_vm_fails_its_callers_and_can_be_removed() {
    let sandbox = Sandbox::create("");
    let mut exec = sandbox.exec("", "echo ready; sleep 600").start();
    assert_eq!(exec.line(), "ready");
    signal(sandbox.vmm_pid(), Signal::KILL);
    exec.finish().fails(125, "killed by signal 9");
    eventually("the loss", || sandbox.inspect()["state"] == "lost");
    sandbox.airlock("rm").ok();
}

fn doctor_and_auto_agree_about_kvm() {
    let home = Home::empty();
    let findings: serde_json::Value =
        serde_json::from_slice(&home.airlock("--backend auto doctor --json").run().stdout).unwrap();
    let finding =
        |check: &str| findings.as_array().unwrap().iter().find(|row| row["check"] == check).unwrap();
    let kvm = finding("kvm")["status"] == "ok";
    assert!(kvm || !on_firecracker());
    if on_path("firecracker").is_some() {
        assert!(finding("firecracker")["detail"].as_str().unwrap().contains("not the pinned release"));
    }
    // The choice comes before the template is looked for.
    let auto = || home.airlock("--backend auto create --template nonesuch").fails(125, "").stderr;
    if !kvm || on_path("firecracker").is_some() {
        assert!(auto().contains(if kvm { "using Firecracker, since" } else { "using QEMU, since" }));
        assert!(!auto().contains("using"), "it is said once");
    }
    if !kvm {
        home.airlock("--backend firecracker create").fails(125, "Firecracker needs KVM");
    }
}

fn firecracker_is_downloaded_if_it_is_missing() {
    let mut release = tar::Builder::new(Vec::new());
    for program in ["firecracker", "jailer"] {
        let name = format!("release-v1.16.1-x86_64/{program}-v1.16.1-x86_64");
        release.append_path_with_name(on_path(program).unwrap(), name).unwrap();
    }
    let archive = Cmd::new("gzip").arg("-1").input(release.into_inner().unwrap()).run().stdout;
    let sha256 = Cmd::new("sha256sum").input(archive.clone()).ok();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = format!("[firecracker]\nurl = \"http://{}/release.tgz\"\n", server.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten().take(2) {
            BufReader::new(&client).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(client, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", archive.len()).unwrap();
            client.write_all(&archive).unwrap();
        }
    });

    let home = Home::fresh();
    home.configure(&config);
    home.airlock("run -- true")
        .env("PATH", "/nowhere")
        .env("NO_PROXY", "127.0.0.1")
        .fails(125, "so it was discarded");
    home.configure(&format!("{config}sha256 = \"{}\"\n", &sha256[..64]));
    assert_eq!(home.airlock("run -- echo ran").fails(0, "downloading Firecracker").text(), "ran");
}
