//! Making, sharing, filling and removing volumes.

use airlock_tests::{Folder, Home, Sandbox};

use super::with_volume;
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(what_one_has_closed_the_next_open_in_another_sees).short(),
        test!(a_full_volume_refuses_writes_until_something_is_removed),
        test!(mistakes_name_their_mend),
        test!(a_variable_can_name_roots_on_a_volume),
        test!(a_removal_is_refused_while_mounted_and_survives_a_crash),
    ]
}

fn what_one_has_closed_the_next_open_in_another_sees() {
    let home = Home::fresh();
    home.configure("[pool]\nwarm = { base = 1 }");
    home.airlock("volume create data").ok();
    home.await_spares(1);
    let reader = Sandbox::create_in(&home, "-v data:/mnt/shared:ro");
    assert_eq!(home.hits_and_misses(), [1, 0]);
    let writer = Sandbox::create_in(&home, "-v data:/data");
    let mut reads = reader.exec("-i", "cd /mnt/shared; while read _; do cat file || echo gone; done").start();
    let mut writes = writer.exec("-i", "cd /data; while read -r step; do eval $step; echo; done").start();
    for (step, seen) in [
        ("true", "gone"),
        ("echo one >file", "one"),
        ("echo two >file", "two"),
        ("echo much longer >file", "much longer"),
        ("echo new >next; mv next file", "new"),
        ("rm file", "gone"),
        ("echo back >file", "back"),
    ] {
        writes.send(format!("{step}\n"));
        writes.line();
        reads.send("\n");
        assert_eq!(reads.line(), seen, "{step}");
    }
    let sum = writer.sh("head -c 9M /dev/urandom >/large; cp /large /data; md5sum </large");
    assert_eq!(reader.sh("md5sum </mnt/shared/large"), sum);
    reader
        .exec("", "LIBMOUNT_FORCE_MOUNT2=always mount -i -o remount,rw /mnt/shared && rm /mnt/shared/file")
        .fails(1, "Read-only file system");
    assert_eq!(reader.inspect()["mounts"][0]["read_only"], true);
    drop((reads, writes, reader, writer));
    assert_eq!(home.airlock("run -v data:/data -- cat /data/file").ok(), "back");
}

fn a_full_volume_refuses_writes_until_something_is_removed() {
    let sandbox = with_volume("--size 4M");
    let used = || sandbox.home.airlock("volume ls --json").json()[0]["used_bytes"].as_u64().unwrap();
    sandbox.exec("", "dd if=/dev/zero of=/data/big bs=256K count=17").fails(1, "No space left");
    sandbox.exec("", "truncate -s 1G /data/big").fails(1, "No space left");
    sandbox.exec("", "for n in $(seq 100); do mkdir /data/$n || exit; done").fails(1, "No space left");
    assert!((4_000_000..4_210_000).contains(&used()), "{}", used());
    assert_eq!(sandbox.sh("df -k --output=size /data | tail -1 | xargs"), "4096");
    sandbox.sh("rm -r /data/*; head -c 3M /dev/zero >/data/again; rm /data/again");
    assert!(used() <= 8192, "{}", used());

    sandbox.sh("echo old >/data/file; truncate -s 3700K /data/filler");
    let folder = Folder::with("head -c 500K /dev/zero >new");
    folder.inside(sandbox.cp("new @/data/file")).fails(125, "No space left");
    assert_eq!(sandbox.sh("cat /data/file"), "old");
}

fn mistakes_name_their_mend() {
    let home = Home::fresh();
    home.airlock("volume create data").ok();
    for (words, told) in [
        ("volume create data", "choose another name"),
        ("volume create a/b", "letters, digits"),
        ("volume create --size 1K small", "give a size from 1 MiB"),
        ("volume rm other", "airlock volume ls"),
        ("create -v other:/data", "airlock volume create"),
        ("create -v data", "give NAME:PATH"),
        ("create -v data:/", "absolute path below /"),
        ("create -v data:/a -v data:/a/b", "overlaps"),
        ("create -v data:/etc/passwd", "a file is there"),
        ("create -v /no/such/folder:/data", "make it first"),
        ("create -v /etc/passwd:/data", "mount its folder"),
        ("create -v /:/host:ro", "AIRLOCK_HOME"),
    ] {
        home.airlock(words).fails(125, told);
    }
    home.assert_no_orphans("after the refusals");
}

fn a_removal_is_refused_while_mounted_and_survives_a_crash() {
    let sandbox = with_volume("");
    let home = &sandbox.home;
    sandbox.sh("echo kept >/data/file");
    home.airlock("volume rm data").fails(125, &sandbox.id).fails(125, "--force");
    home.airlock("volume rm --force data").ok();
    home.airlock("volume create data").ok();
    sandbox.exec("", "touch /data/new").fails(1, "Stale file handle");
    home.crash_at("volume.unrecorded", "volume rm data");
    assert_eq!((home.airlock("volume ls --json").ok().as_str(), home.entries("volumes").len()), ("[]", 1));
    home.airlock("gc").ok();
    assert_eq!(home.entries("volumes"), [""; 0]);
}

/// The wake reads that file, and the host serves the mount only afterwards.
fn a_variable_can_name_roots_on_a_volume() {
    let home = &with_volume("").home;
    home.airlock("run -v data:/data -- cp /etc/ssl/certs/ca-certificates.crt /data/roots").ok();
    home.airlock("run -v data:/data -e SSL_CERT_FILE=/data/roots -- sh -c")
        .arg("test -s $SSL_CERT_FILE")
        .ok();
}
