//! Builds the static guest agent, so that an ordinary `cargo build` or `cargo install` embeds it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the workspace holds this crate");
    for input in ["guest-agent", "protocol", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // The outer build holds the lock on its own folder. One beside it serves every profile and clippy.
    let profile_dir = out.ancestors().find(|dir| dir.ends_with("build")).and_then(Path::parent);
    let target_dir = profile_dir.and_then(Path::parent).unwrap_or(&out).join("guest-agent");

    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
    cargo.current_dir(workspace).args(["build", "--package", "airlock-guest-agent", "--profile", "agent"]);
    cargo.env(
        "AIRLOCK_GENERATED_CODE",
        env::var_os("DEP_AIRLOCK_PROTOCOL_GENERATED").expect("protocol sets it"),
    );
    cargo.args(["--no-default-features", "--target", TARGET, "--target-dir"]).arg(&target_dir);
    for outer in ["RUSTFLAGS", "RUSTC_WRAPPER", "RUSTC_WORKSPACE_WRAPPER", "CLIPPY_ARGS"] {
        cargo.env_remove(outer);
    }
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static");
    assert!(cargo.status().expect("cargo starts").success(), "the guest agent did not build");

    let agent = target_dir.join(TARGET).join("agent/airlock-guest-agent");
    std::fs::copy(agent, out.join("agent")).expect("cargo wrote the agent");
}
