//! Fetches Debian's packages, and installs them into a root image.

mod archive;
mod deb;
mod download;
pub(crate) mod in_vm;
mod keyring;
pub(crate) mod mmdebstrap;
mod setup;

pub(crate) use self::archive::Archive;
pub(crate) use self::deb::data_tar;
pub(crate) use self::setup::Customization;
pub use self::setup::{Debian, DebianBuild, Installer};
