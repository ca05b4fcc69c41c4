//! Describes a build from Debian: where the packages come from, and what is made of them.

use std::io::Write;
use std::path::Path;

use crate::{Error, Progress, Run};

pub(super) const SUITE: &str = "trixie";

/// dpkg keeps these settings in the image, so they also apply to what is installed later.
pub(super) const DPKG_FILTERS: [&str; 7] = [
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/man/*",
    // Packages that are installed later put links to their manuals in these folders.
    "path-include=/usr/share/man/man[1-9]",
    "path-exclude=/usr/share/locale/*",
    "path-include=/usr/share/locale/locale.alias",
];

/// Where Debian's packages come from.
#[derive(Clone, Debug, Default)]
pub struct Debian {
    /// A mirror's URL. `None` means Debian's own, with its security updates.
    pub mirror: Option<String>,
}

pub struct DebianBuild<'a> {
    pub mirror: Option<&'a str>,
    /// These keys replace Debian's.
    pub keyring: Option<&'a Path>,
    /// Without one, a root image needs mmdebstrap.
    pub installer: Option<&'a dyn Installer>,
    pub progress: Progress<'a>,
    /// The build polls this, and ends soon after it is true.
    pub stopped: &'a (dyn Fn() -> bool + Sync),
}

impl<'a> DebianBuild<'a> {
    pub(crate) fn without_vm(debian: &'a Debian, progress: Progress<'a>) -> Self {
        Self {
            mirror: debian.mirror.as_deref(),
            keyring: None,
            installer: None,
            progress,
            stopped: &|| false,
        }
    }
}

/// Runs Debian's own tools in a VM.
pub trait Installer {
    fn is_emulated(&self) -> bool;

    /// Does what [`Host::run`](crate::Host::run) does, on the kernel in the folder `kernel`.
    fn run(&self, command: &Run, kernel: &Path, root: &Path, layer: &mut dyn Write) -> Result<(), Error>;
}

/// Adds to a minimal Debian. Its paths are relative to the build's working folder.
pub(crate) struct Customization {
    pub packages: &'static [&'static str],
    /// The first of these folders is copied into the second, which is the image's.
    pub copy: Option<(&'static str, &'static str)>,
    /// This runs last, in the image.
    pub script: &'static str,
}
