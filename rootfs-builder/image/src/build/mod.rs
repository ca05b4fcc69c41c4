//! Makes a root file system of an image or a recipe. A root is a list of layers until its files are
//! needed, so a build whose steps are all cached unpacks nothing.

mod args;
mod builder;
mod content;
mod copy;
mod env;
mod inputs;
mod layers;
mod mounts;
mod owner;
mod rootfs;
mod stages;
mod steps;
#[cfg(test)]
mod tests;

pub use self::builder::{Builder, set_budget, set_registries, write_with_modules};
#[cfg(fuzzing)]
pub(crate) use self::copy::Mode;
pub use self::env::Tally;
pub use self::inputs::Inputs;
pub use self::rootfs::Rootfs;
