//! The block store: XFS in a sparse file, which gives reflinks to a home that has none.
//!
//! `store.img` is mounted at `store`, and each of the home's folders is a link into it. Setting it up has three
//! steps, and a kill at any point leaves a home that works:
//!
//! 1. [`BlockStore::create`] makes the image, which appears only when it is whole.
//! 2. The next supervisor that starts with no VM running mounts it, and links `scratch`. From then on the store is
//!    in use, and no supervisor starts without it.
//! 3. That supervisor, or a later one, moves the files in.

mod fstab;
mod migrate;
mod store;
mod tools;
mod usage;

pub use self::store::BlockStore;
pub use self::usage::usage;
