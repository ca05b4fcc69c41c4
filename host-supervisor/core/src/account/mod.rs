//! One account of all that each owner uses, and the checks of it against quotas and the host's limits.
//!
//! An owner's use of a [`Resource`] is the sum of two parts:
//!
//! - Its [`Allocation`]s. A VM has one for as long as it exists, and a thing that is being stored has one until
//!   its record or its file is in place.
//! - What the [`Meter`]s measure: records and files, and whatever other nodes hold. Those outlive the supervisor,
//!   so they are measured where they are, and no second copy of the count can drift.
//!
//! A request first adds its allocation, and then measures. Of two that race, the later one therefore sees the
//! earlier in one part or the other. Only growth is ever refused, so an owner who is over a quota can still use,
//! replace and remove what it has.

mod host;
mod ledger;
mod requests;
mod resource;

pub use self::host::memory_limit;
pub(crate) use self::host::{check_free, disk_is_full, has_room_to_spare};
pub use self::ledger::{Allocation, Ledger, Meter};
pub use self::requests::{OpenRequest, OwnerRequests, RequestCounts, RequestKind, Requests, SMALL_BUFFER};
pub(crate) use self::resource::check_fits;
pub use self::resource::{RETRY_AFTER, Resource, Usage};
