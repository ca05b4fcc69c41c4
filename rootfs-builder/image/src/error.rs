//! The builder's errors. Each message tells the user how to fix the problem.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

/// Why a build failed. Each message is complete, so no variant has a `source`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{program} is missing: install the Debian package {package}")]
    MissingTool { program: &'static str, package: &'static str },

    #[error("no space is left for {}: free some on that file system and try again", path.display())]
    DiskFull { path: PathBuf },

    #[error("{program} failed ({status}); its last lines were:\n{output}")]
    Tool { program: &'static str, status: ExitStatus, output: String },

    #[error(
        "building without root needs a user namespace with subordinate ids, and making one failed:\n\
         {output}\n\
         If this user has no range in /etc/subuid and /etc/subgid, add an unused one, for example with \
         `sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 $USER`. The host also needs \
         util-linux 2.38 or later, and must allow user namespaces (see the sysctls \
         user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns)"
    )]
    UserNamespace { output: String },

    #[error(
        "building needs mount and PID namespaces, and making them failed:\n{output}\n\
         In a container, grant CAP_SYS_ADMIN and allow mounts"
    )]
    Namespace { output: String },

    #[error("the kernel can't be used: {0}")]
    Kernel(String),

    #[error("the tar stream can't be made into an image: {0}")]
    Archive(String),

    /// An image can't be found, fetched or used.
    #[error("{0}")]
    Image(String),

    /// An instruction makes no sense, or what it names is missing.
    #[error("{0}")]
    Recipe(String),

    #[error("{file}, line {line}: {cause}")]
    Line { file: String, line: usize, cause: Box<Error> },

    /// What a [`Host`](crate::Host) reports.
    #[error("{0}")]
    Host(String),

    #[error("the build was stopped")]
    Stopped,

    #[error("a disk of {0} bytes is out of range: choose from 64 MiB to 1 TiB")]
    DiskSize(u64),

    #[error("{}: {cause}", printable(path.as_os_str().as_encoded_bytes()))]
    Io { path: PathBuf, cause: io::Error },
}

/// Names the file that an I/O error is about.
pub(crate) trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T, Error>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T, Error> {
        self.map_err(|cause| {
            let path = path.as_ref().to_owned();
            match cause.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Error::DiskFull { path },
                _ => Error::Io { path, cause },
            }
        })
    }
}

/// Shortens and escapes text from an image, a registry or a Dockerfile, so that it is safe to print.
pub(crate) fn printable(text: impl AsRef<[u8]>) -> String {
    const MAX_BYTES: usize = 400;
    let text = text.as_ref();
    let mut escaped = String::new();
    for character in String::from_utf8_lossy(&text[..text.len().min(MAX_BYTES)]).chars() {
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped + if text.len() > MAX_BYTES { "…" } else { "" }
}

pub(crate) fn invalid(why: impl Into<String>) -> Error {
    Error::Recipe(why.into())
}

pub(crate) fn malformed(error: io::Error) -> Error {
    Error::Archive(printable(error.to_string()))
}
