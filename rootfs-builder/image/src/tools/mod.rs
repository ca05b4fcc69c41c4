//! Finds the host's programs, and runs them so that they can't outlive this process.

mod lifetime;
mod programs;
mod run;

pub use self::programs::missing_tools;
pub(crate) use self::programs::{DPKG_DEB, MKE2FS, MMDEBSTRAP, UNSHARE, is_root, missing_for_bootstrap};
pub(crate) use self::run::{run, stream};
