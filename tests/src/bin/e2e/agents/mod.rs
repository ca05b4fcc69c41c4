//! `airlock agent`. The real agents, and the builds of templates, are in the `agents` lane.

mod configured;
mod provider;
mod real;

use crate::Test;

pub fn tests() -> Vec<Test> {
    [configured::tests(), real::tests()].into_iter().flatten().collect()
}
