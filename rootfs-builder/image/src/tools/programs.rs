//! The programs that builds need, and the Debian packages that have them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::{Access, access};

use super::lifetime;
use crate::Error;

#[derive(Clone, Copy)]
pub(crate) struct Tool {
    pub program: &'static str,
    pub package: &'static str,
}

pub(crate) const MMDEBSTRAP: Tool = Tool { program: "mmdebstrap", package: "mmdebstrap" };
pub(crate) const UNSHARE: Tool = Tool { program: "unshare", package: "util-linux" };

const BOOTSTRAP: [Tool; 5] = [
    MMDEBSTRAP,
    Tool { program: "dpkg-deb", package: "dpkg" },
    UNSHARE,
    Tool { program: "apt-get", package: "apt" },
    Tool { program: "mount", package: "mount" },
];
const ID_MAPPERS: [Tool; 2] =
    [Tool { program: "newuidmap", package: "uidmap" }, Tool { program: "newgidmap", package: "uidmap" }];
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// These folders are searched after the caller's `PATH`, which often lacks the `sbin` ones.
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// The host programs that `build_base` needs and that are missing, as
/// (program, Debian package). Debian's keyring counts as a program.
pub fn missing_tools() -> Vec<(&'static str, &'static str)> {
    let mappers = if is_root() { &[][..] } else { &ID_MAPPERS };
    let keyring = (!Path::new(KEYRING).exists()).then_some((KEYRING, "debian-archive-keyring"));
    BOOTSTRAP.iter().chain(mappers).filter_map(|tool| tool.missing()).chain(keyring).collect()
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl Tool {
    pub(crate) fn path(self) -> Result<PathBuf, Error> {
        let callers = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&callers)
            .chain(env::split_paths(SYSTEM_PATH))
            .map(|dir| dir.join(self.program))
            .find(|path| path.is_absolute() && path.is_file() && access(path, Access::EXEC_OK).is_ok())
            .ok_or(Error::MissingTool { program: self.program, package: self.package })
    }

    /// The command's environment is cleared, so that the caller's settings can't affect an image.
    pub(crate) fn command(self) -> Result<Command, Error> {
        let mut command = Command::new(self.path()?);
        command.env_clear().env("PATH", SYSTEM_PATH).env("LC_ALL", "C").stdin(Stdio::null());
        lifetime::die_with_caller(&mut command);
        Ok(command)
    }

    fn missing(self) -> Option<(&'static str, &'static str)> {
        self.path().is_err().then_some((self.program, self.package))
    }
}
