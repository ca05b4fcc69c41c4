//! Pulls from registries on loopback that record each request.

mod addresses;
mod fixture;
mod mirrors;
mod pulls;

use crate::Test;

pub fn tests() -> Vec<Test> {
    pulls::tests().into_iter().chain(mirrors::tests()).chain(addresses::tests()).collect()
}
