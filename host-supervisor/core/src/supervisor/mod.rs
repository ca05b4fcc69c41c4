//! All of this host's sandboxes: making, finding and recovering them. It checks no owner; `tenant` does.

mod accounts;
mod create;
mod dependents;
mod examine;
mod fork;
mod gc;
mod launch;
mod metrics;
pub mod new_disks;
mod recover;
mod registry;
mod snapshots;
mod timeline;
mod warm_pool;

pub use self::accounts::{Account, ResourceUse};
pub use self::create::CreateRequest;
pub use self::fork::{ForkOptions, ForkRequest, ForkSource, MAX_FORKS};
pub use self::metrics::Capacity;
pub use self::registry::Supervisor;
