//! The core as a key's owner sees it. A front end that takes keys gets a [`Tenant`] for each request, and
//! through that it can reach only that owner's things.

mod build_jobs;
mod build_room;
mod builds;
mod requests;
mod routing;
mod sandboxes;
mod scope;
mod volumes;

pub use self::build_jobs::{BuildJob, BuildPhase, BuildStatus};
pub use self::builds::BuildSpec;
pub use self::routing::{Intent, Route, Router, Unreachable};
pub use self::sandboxes::{NewSandbox, StartFrom};
pub use self::scope::{Tenant, Tenants};
