//! Packs and unpacks trees as tar streams, by `docker cp`'s rules. The agent and the CLI both use this.

mod entries;
pub mod layer;
mod pack;
mod replace;
mod unpack;

pub use self::entries::each_entry;
pub use self::pack::{pack, packed_size, root_name};
pub use self::replace::replace_file;
pub use self::unpack::{Origin, unpack};
