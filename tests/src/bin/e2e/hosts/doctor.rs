//! `doctor` speaks for the running supervisor, and tries what it reports.

use std::fs;

use airlock_tests::{Folder, Home, backend, on_firecracker};
use serde_json::Value;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(doctor_reports_what_the_running_supervisor_has).skip_if(on_firecracker(), "needs QEMU"),
        test!(doctor_starts_a_vm),
        test!(a_cgroup_that_cannot_be_used_is_named_at_each_create),
        test!(the_full_report_has_timings_and_no_secrets).slow(),
    ]
}

#[track_caller]
fn finding(report: &str, check: &str) -> String {
    let rows: Value = serde_json::from_str(report).unwrap();
    let row = rows.as_array().unwrap().iter().find(|row| row["check"] == check);
    let row = row.unwrap_or_else(|| panic!("no {check} in {report}"));
    format!("{}: {}", row["status"].as_str().unwrap(), row["detail"].as_str().unwrap())
}

fn doctor_reports_what_the_running_supervisor_has() {
    let home = Home::empty();
    assert!(finding(&home.airlock("doctor --json").ok(), "supervisor").starts_with("ok: none runs"));
    home.airlock("ls").env("PATH", "/nowhere").ok();
    assert!(finding(&home.airlock("doctor --json").fails(1, "").text(), "qemu").contains("is not on PATH"));
    home.airlock("restart").ok();
    assert!(finding(&home.airlock("doctor --json").ok(), "qemu").starts_with("ok"));
}

fn doctor_starts_a_vm() {
    let home = Home::empty();
    assert!(finding(&home.airlock("doctor --json").ok(), "confinement").contains("a test VM ran"));
    let broken = Folder::with(r#"printf '#!/bin/sh\necho 9.9.9\n' >firecracker && chmod +x firecracker"#);
    home.configure(&format!("{}.binary = {:?}", backend(), broken.join("firecracker")));
    let report = home.airlock("doctor --json").fails(1, "").text();
    assert!(finding(&report, "confinement").starts_with("error: a test VM failed"));
}

fn a_cgroup_that_cannot_be_used_is_named_at_each_create() {
    let home = Home::fresh();
    home.configure("limits.cgroup = '/nowhere'");
    let warning = "the cgroup /nowhere under [limits] is not used, since it is no cgroup v2";
    for _ in 0..2 {
        home.airlock("run -- true").fails(0, warning);
    }
    assert!(finding(&home.airlock("doctor --json").ok(), "limits").contains(warning));
}

fn the_full_report_has_timings_and_no_secrets() {
    let home = Home::fresh();
    home.configure("egress.proxy = 'http://user:sesame@127.0.0.1:9'");
    home.airlock("secret set KEY --host api.test").input("sesame").ok();
    let config = fs::read(home.path().join("config.toml")).unwrap();
    let ran = home.airlock("doctor --full --json").fails(0, "");
    let report = ran.text();
    for check in ["boot", "create", "exec", "checkpoint", "fork", "pooled create"] {
        assert!(finding(&report, check).contains(" ms"), "{report}");
    }
    assert!(finding(&report, "gateway").contains("MB/s") && finding(&report, "system").contains("Linux"));
    let shown = report + &ran.stderr;
    assert!(!shown.contains("sesame") && !shown.contains(home.path().to_str().unwrap()), "{shown}");
    assert!(!home.path().join("doctor").exists() && home.vmm_pids().is_empty());
    assert_eq!(fs::read(home.path().join("config.toml")).unwrap(), config);
}
