//! `snapshot export` and `import`.

use std::fs;

use airlock_tests::{Checkpoint, Counter, Folder, Home, Sandbox, noise};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![test!(an_export_opens_in_another_home_unless_it_is_damaged)]
}

/// One test, since an export holds the whole template and is slow to make.
fn an_export_opens_in_another_home_unless_it_is_damaged() {
    let folder = Folder::with("");
    let source = Sandbox::create("");
    let file = folder.join("task.airlock");
    let counter = Counter::start(&source);
    counter.add(&source, 7);
    source.sh("echo carried >/file");
    source.checkpoint("").airlock("snapshot export").arg(&file).ok();
    drop(source);

    let home = Home::empty();
    let export = fs::read(&file).unwrap();
    damaged_copies_are_refused(&home, &folder, &export);

    let id = home.airlock("snapshot import --name stranger").arg(&file).ok();
    let untrusted = Checkpoint { home: home.clone(), id };
    let details = untrusted.details();
    assert!(details["memory"] == false && details["name"] == "stranger", "{details}");
    let [cold] = untrusted.fork();
    assert_eq!(cold.sh("ls /dev/shm; cat /file"), "carried");
    drop((cold, untrusted));

    let id = home.airlock("snapshot import --trust -").input(export).ok();
    let trusted = Checkpoint { home: home.clone(), id };
    assert_eq!(trusted.details()["memory"], true);
    home.airlock("gc").ok();
    let [warm] = trusted.fork();
    assert_eq!((counter.add(&warm, 1), warm.on_disk("/file").as_str()), (8, "carried"));

    drop((warm, trusted));
    assert!(home.airlock("gc --json").json()["freed_bytes"].as_u64() > Some(100 << 20));
    assert_eq!(home.entries("images"), [""; 0]);
}

fn damaged_copies_are_refused(home: &Home, folder: &Folder, export: &[u8]) {
    let mut altered = export.to_vec();
    altered[100_000] ^= 1;
    for (name, bytes, why) in [
        ("noise.airlock", &noise(1, 4096)[..], "is not an Airlock export"),
        ("start.airlock", &export[..100_000], "is truncated"),
        ("nearly.airlock", &export[..export.len() - 1], "is truncated"),
        ("flipped.airlock", &altered, "was altered"),
    ] {
        let file = folder.join(name);
        fs::write(&file, bytes).unwrap();
        home.airlock("snapshot import --trust").arg(&file).fails(125, why).fails(125, name);
        fs::remove_file(file).unwrap();
    }
    assert_eq!(home.airlock("snapshot ls -q").ok(), "");
    assert_eq!(home.entries("images"), [""; 0]);
    home.assert_no_orphans("after refused imports");
}
