//! Templates from images and Dockerfiles. Each build boots a VM or two, so one test holds many cases.

mod dockerfiles;
mod gateway;
mod layers;
mod mounts;
mod registries;
mod sources;
mod steps;
mod warm;

use airlock_tests::{Cmd, Home};

use crate::Test;

/// What the supervisor logs at each cold boot of a build or a template.
const VM_STARTED: &str = "booting a VM";

pub fn tests() -> Vec<Test> {
    [
        layers::tests(),
        sources::tests(),
        registries::tests(),
        dockerfiles::tests(),
        steps::tests(),
        mounts::tests(),
        warm::tests(),
        gateway::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// `airlock template build NAME --json --image REFERENCE`, with no login.
fn build_image(home: &Home, name: &str, reference: &str) -> Cmd {
    let build = home.airlock("template build").arg(name).words("--json --image").arg(reference);
    build.env("DOCKER_CONFIG", home.path())
}

/// How many lines of the supervisor's log hold `text`.
fn logged(home: &Home, text: &str) -> usize {
    std::fs::read_to_string(home.path().join("supervisor.log")).unwrap().matches(text).count()
}
