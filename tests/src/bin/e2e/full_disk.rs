//! A full disk on the host stalls guests and fails snapshots, and loses nothing.

use airlock_tests::mount::Mount;
use airlock_tests::{Counter, Home, Sandbox, eventually, on_firecracker};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_guest_that_fills_the_disk_waits_for_room).needs_root(),
        test!(a_guest_that_fills_the_disk_under_the_store_waits_for_room).needs_root(),
        test!(a_write_that_finds_no_room_is_tried_again)
            .slow()
            .needs_root()
            .skip_if(on_firecracker(), "only QEMU can try a write again"),
        test!(a_stall_outlasts_its_supervisor_and_ends_when_a_sandbox_is_removed).needs_root(),
        test!(a_full_host_disk_fails_the_snapshot_and_not_the_sandbox).needs_root(),
    ]
}

#[track_caller]
fn await_state(sandbox: &Sandbox, state: &str) {
    eventually(state, || sandbox.state() == state);
}

fn write_through_a_stall(mount: &Mount, home: &Home) {
    let sandbox = Sandbox::create_in(home, "");
    let filler = mount.fill(220 << 20);
    let writer = sandbox.write_file("/file", 250).start();
    await_state(&sandbox, "stalled");
    assert!(sandbox.inspect()["cause"].as_str().unwrap().contains("the host's disk is full"));
    sandbox.exec("", "true").fails(125, "is stalled: the host's disk is full");
    assert!(mount.free_bytes() > 0);
    drop(filler);
    assert_eq!(writer.finish().ok(), sandbox.file_crc("/file"));
    assert!(
        home.log_entry("continued").is_some() && !sandbox.sh("touch /writable; dmesg").contains("I/O error")
    );
}

fn a_guest_that_fills_the_disk_waits_for_room() {
    let mount = Mount::new("ext4", 2);
    write_through_a_stall(&mount, &Home::fresh_in(mount.path()));
}

fn a_guest_that_fills_the_disk_under_the_store_waits_for_room() {
    let mount = Mount::new("ext4", 2);
    write_through_a_stall(&mount, &Home::fresh_in(mount.path()).with_store());
}

/// With no supervisor, nothing stops the guest in time.
fn a_write_that_finds_no_room_is_tried_again() {
    let mount = Mount::new("ext4", 2);
    let home = Home::fresh_in(mount.path());
    let sandbox = Sandbox::create_in(&home, "");
    let filler = mount.fill(200 << 20);
    let writer =
        sandbox.exec("-d", "sleep 2; yes | dd of=/file bs=1M count=230 iflag=fullblock conv=fsync").ok();
    home.kill_supervisor();
    eventually("a full disk", || mount.free_bytes() < 1 << 20);
    drop(filler);
    assert_eq!(sandbox.ended(&writer)["exit_code"], 0);
    assert_eq!(
        sandbox.sh("dd if=/file bs=1M iflag=direct | cksum"),
        sandbox.sh("yes | head -c 230M | cksum")
    );
}

fn a_stall_outlasts_its_supervisor_and_ends_when_a_sandbox_is_removed() {
    let mount = Mount::new("ext4", 2);
    let home = Home::fresh_in(mount.path()).with_store();
    let [kept, large] = [(); 2].map(|()| Sandbox::create_in(&home, ""));
    let counter = Counter::start(&kept);
    large.write_file("/file", 150).ok();
    let _filler = mount.fill(100 << 20);
    await_state(&kept, "stalled");
    home.kill_supervisor();
    await_state(&kept, "stalled");
    large.airlock("rm").ok();
    await_state(&kept, "running");
    assert_eq!(counter.add(&kept, 1), 1);
}

fn a_full_host_disk_fails_the_snapshot_and_not_the_sandbox() {
    let mount = Mount::new("ext4", 2);
    let home = Home::fresh_in(mount.path());
    let sandbox = Sandbox::create_in(&home, "");
    let counter = Counter::start(&sandbox);
    let earlier = sandbox.checkpoint("");
    let sum = sandbox.sh("head -c 1M /dev/urandom | tee /file /dev/shm/file | cksum; sync");

    // The first leaves room for the disk's copy, so that the space runs out halfway.
    for (leave, request) in [(200 << 20, "checkpoint"), (200 << 20, "pause"), (0, "fork"), (0, "pause")] {
        let filler = mount.fill(leave);
        await_state(&sandbox, if leave == 0 { "stalled" } else { "running" });
        sandbox.airlock(request).fails(125, "disk is full");
        drop(filler);
        await_state(&sandbox, "running");
        counter.add(&sandbox, 1);
        home.assert_no_orphans(&format!("after a {request} with {leave} bytes free"));
    }
    assert_eq!(home.airlock("snapshot ls -q").ok(), earlier.id);

    let [child] = sandbox.fork();
    assert_eq!((counter.add(&child, 0), child.sh("cksum </dev/shm/file")), (4, sum.clone()));
    assert_eq!(child.sh("touch /writable && dd if=/file bs=1M iflag=direct | cksum"), sum);
    sandbox.rollback("", &earlier).ok();
    assert_eq!(counter.add(&sandbox, 0), 0);
}
