//! Saved state that has been cut, changed or removed is refused before anything is destroyed.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;

use airlock_tests::{Checkpoint, Counter, Home, Sandbox};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_cut_file_is_refused_and_the_sandbox_is_untouched).short(),
        test!(verify_and_export_name_a_changed_byte),
        test!(without_checksums_a_checkpoint_works_and_a_bad_one_harms_nothing),
        test!(a_damaged_boot_snapshot_is_made_again).slow(),
        test!(a_cold_resume_keeps_the_memory_while_the_image_is_missing),
        test!(a_cold_resume_of_a_running_sandbox_says_how_to_reboot),
    ]
}

/// Puts a changed copy in the file's place, so that no other link to it changes. The result undoes that.
fn damage(path: PathBuf, change: impl FnOnce(&File)) -> impl FnOnce() {
    let original = path.with_extension("original");
    fs::rename(&path, &original).unwrap();
    airlock_tests::Cmd::new("cp").arg("--sparse=always").arg(&original).arg(&path).ok();
    fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    change(&File::options().read(true).write(true).open(&path).unwrap());
    move || fs::rename(original, path).unwrap()
}

fn flip_byte(offset: u64) -> impl FnOnce(&File) {
    move |file| {
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[!byte[0]], offset).unwrap();
    }
}

fn export(checkpoint: &Checkpoint) -> airlock_tests::Cmd {
    checkpoint.airlock("snapshot export").arg("-")
}

fn a_cut_file_is_refused_and_the_sandbox_is_untouched() {
    let sandbox = Sandbox::create("");
    let counter = Counter::start(&sandbox);
    let checkpoint = sandbox.checkpoint("");
    counter.add(&sandbox, 1);
    sandbox.sh("echo newer >/file");
    for (name, len) in [("disk", 1 << 20), ("memory", 1 << 20), ("state", 0), ("state", 100)] {
        let undo = damage(checkpoint.file(name), |file| file.set_len(len).unwrap());
        for request in [sandbox.rollback("", &checkpoint), checkpoint.airlock("fork"), export(&checkpoint)] {
            request.fails(125, &format!("{}/{name} is damaged", checkpoint.id));
        }
        undo();
    }
    assert_eq!((counter.add(&sandbox, 0), sandbox.on_disk("/file")), (1, "newer".into()));
}

fn verify_and_export_name_a_changed_byte() {
    let sandbox = Sandbox::create("");
    // These checksums are patches of the first's.
    let _first = sandbox.checkpoint("");
    sandbox.sh("head -c 3M /dev/urandom | tee /file >/dev/shm/file");
    let checkpoint = sandbox.checkpoint("");
    for (name, offset) in [("disk", 2000), ("disk", 7 << 30), ("memory", 20 << 20), ("state", 50)] {
        let undo = damage(checkpoint.file(name), flip_byte(offset));
        for request in [checkpoint.airlock("snapshot verify"), export(&checkpoint)] {
            request.fails(125, &format!("/{name} is damaged: the page at byte {}", offset / 4096 * 4096));
        }
        undo();
    }
    assert_eq!(checkpoint.airlock("snapshot verify").ok(), checkpoint.id);
}

fn without_checksums_a_checkpoint_works_and_a_bad_one_harms_nothing() {
    let sandbox = Sandbox::create("");
    let counter = Counter::start(&sandbox);
    let checkpoint = sandbox.checkpoint("");
    for name in ["disk", "memory", "state"] {
        fs::remove_file(checkpoint.file(name).with_extension("sums")).unwrap();
    }
    checkpoint.airlock("snapshot verify").fails(0, "only its sizes were checked");
    counter.add(&sandbox, 1);
    for len in [0, 3000] {
        let undo = damage(checkpoint.file("state"), |file| file.set_len(len).unwrap());
        sandbox.rollback("", &checkpoint).fails(125, "the saved memory can't be restored");
        undo();
        assert_eq!(counter.add(&sandbox, 0), 1);
    }
    sandbox.rollback("", &checkpoint).ok();
    assert_eq!(counter.add(&sandbox, 0), 0);
    let next = sandbox.checkpoint("");
    assert_eq!(next.airlock("snapshot verify").fails(0, "").stderr, "");
}

fn a_damaged_boot_snapshot_is_made_again() {
    let home = Home::fresh();
    let boot = home.path().join("boots").join(&home.entries("boots")[0]);
    let create = || home.airlock("run -- true").fails(0, "").stderr.contains("booting the template");
    assert!(!create());
    let _ = damage(boot.join("state"), |file| file.set_len(0).unwrap());
    assert!(create());
    let _ = damage(boot.join("memory"), flip_byte(20 << 20));
    assert!(create() && !create());
}

fn a_cold_resume_keeps_the_memory_while_the_image_is_missing() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    sandbox.sh("echo kept >/dev/shm/file");
    sandbox.airlock("pause").ok();
    let aside = home.path().join("aside");
    let image = airlock_tests::images::base_image(&home);
    for file in fs::read_dir(&image)
        .unwrap()
        .map(|file| file.unwrap().path())
        .filter(|file| !file.ends_with("recipe"))
    {
        fs::rename(&file, &aside).unwrap();
        sandbox.airlock("resume --cold").fails(125, &format!("{} is missing", file.display()));
        fs::rename(&aside, &file).unwrap();
    }
    sandbox.airlock("resume").ok();
    assert_eq!(sandbox.sh("cat /dev/shm/file"), "kept");
}

fn a_cold_resume_of_a_running_sandbox_says_how_to_reboot() {
    let sandbox = Sandbox::create("");
    let vmm = sandbox.vmm_pid();
    sandbox.airlock("resume --cold").fails(0, "nothing was done; `airlock resize --cold");
    assert_eq!(sandbox.vmm_pid(), vmm);
}
