//! Strangers share a host: each key is held to its quota, and costs the others nothing.

mod compute;

use crate::Test;

pub fn tests() -> Vec<Test> {
    [compute::tests()].into_iter().flatten().collect()
}
