//! Makes a root file system of an image or a recipe. A root is a list of layers until its files are
//! needed, so a build whose steps are all cached unpacks nothing.

mod builder;
mod copy;
mod env;
mod inputs;
mod layers;
mod owner;
mod rootfs;
mod stages;
mod steps;
#[cfg(test)]
mod tests;

pub use self::builder::{Builder, set_registries, write_with_modules};
pub use self::env::Tally;
pub use self::inputs::Inputs;
pub use self::rootfs::Rootfs;
