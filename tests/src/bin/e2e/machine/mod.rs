//! The guest as a whole machine. Tests that need large downloads are in the `machine` lane.

mod basics;
mod containers;
mod init;
mod resize;
mod services;
mod ssh;

use airlock_tests::images::{Layer, Layout};
use airlock_tests::{Cmd, Folder, Home, Sandbox, backend, binary, work_folder};
use serde_json::json;

use crate::Test;

const LANE: &str = "machine";

pub fn tests() -> Vec<Test> {
    [containers::tests(), init::tests(), basics::tests(), services::tests(), resize::tests(), ssh::tests()]
        .into_iter()
        .flatten()
        .collect()
}

/// Returns the example under a heading of the manual's page.
fn example(heading: &str) -> &'static str {
    let section =
        include_str!("../../../../../docs/machine.md").split_once(&format!("\n## {heading}\n")).unwrap().1;
    section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0
}

/// Prepares a script for the host, with `folder` as its working directory and its home, and its `bin` on PATH.
fn on_host(home: &Home, folder: &Folder, script: &str) -> Cmd {
    let programs =
        [folder.join("bin"), binary().with_file_name("")].map(|folder| folder.display().to_string());
    let shell = Cmd::new("sh").arg("-ec").arg(script).within_minutes(40);
    folder
        .inside(shell)
        .env("PATH", format!("{}:{}", programs.join(":"), std::env::var("PATH").unwrap()))
        .env("HOME", folder.join(""))
        .env("AIRLOCK_HOME", home.path())
        .env("AIRLOCK_BACKEND", backend())
}

fn named(home: &Home, name: &str) -> Sandbox {
    Sandbox { home: home.clone(), id: name.into() }
}

/// Makes a sandbox of an image that has only busybox, and a PATH of its own.
fn busybox_sandbox(home: &Home) -> Sandbox {
    let work = Folder::with("");
    let image = Layout::new(work.join("layout")).add(
        "1",
        &[Layer::of_busybox()],
        json!({"Env": ["PATH=/opt/t:/bin"]}),
    );
    Sandbox { home: home.clone(), id: home.airlock("create --template").arg(image).ok() }
}

/// Makes the context of an image that has systemd, cron, sudo, Podman, Node, Java and Deno.
fn debian_context() -> Folder {
    let inputs = work_folder().join(LANE);
    Folder::with(&format!(
        "cp -l {inputs:?}/debian.tar {inputs:?}/deno .
        printf '%s\\n' 'FROM scratch' 'ADD debian.tar /' 'COPY deno /opt/t/' 'ENV PATH=/opt/t:$PATH FROM_IMAGE=yes' >Dockerfile"
    ))
}
