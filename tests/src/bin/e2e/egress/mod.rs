//! The gateway. Each test has a home and servers of its own: see `airlock_tests::network`.

mod asking;
mod audit;
mod bandwidth;
mod inspection;
mod isolation;
mod profiles;
mod rules;
mod secrets;
mod services;
mod snapshots;
mod tools;
mod transport;

use crate::Test;

pub fn tests() -> Vec<Test> {
    let modules = [
        rules::tests(),
        transport::tests(),
        bandwidth::tests(),
        inspection::tests(),
        secrets::tests(),
        services::tests(),
        profiles::tests(),
        asking::tests(),
        tools::tests(),
        audit::tests(),
        snapshots::tests(),
        isolation::tests(),
    ];
    modules.into_iter().flatten().collect()
}
