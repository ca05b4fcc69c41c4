//! Packs and unpacks trees as tar streams, by `docker cp`'s rules. The agent and the CLI both use this.

mod entries;
mod filter;
pub mod layer;
mod pack;
mod replace;
mod unpack;

pub use self::entries::each_entry;
pub use self::filter::filter;
pub use self::pack::{append_link, pack, packed_size, root_name};
pub use self::replace::replace_file;
pub use self::unpack::{Origin, unpack, unpack_some};
