//! Finds the host's programs, and runs them so that they can't outlive this process.

mod lifetime;
mod programs;
mod run;

pub use self::programs::missing_tools;
pub(crate) use self::programs::{MMDEBSTRAP, UNSHARE, is_root};
pub(crate) use self::run::{run, stream};
