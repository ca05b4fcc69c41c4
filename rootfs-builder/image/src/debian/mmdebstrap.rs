//! Installs Debian with the host's mmdebstrap, which is many times quicker than an emulated VM. It is set up so
//! that it needs no root and leaves nothing behind.

use std::env;
use std::path::Path;
use std::process::Command;

use super::setup::{Customization, DPKG_FILTERS, DebianBuild, SUITE};
use crate::archive::Form;
use crate::root::Root;
use crate::tools::{self, MMDEBSTRAP, UNSHARE};
use crate::{Error, ROOT_FILE};

/// apt reads these from the environment, so they aren't stored in an image.
const NETWORK_SETTINGS: [&str; 5] =
    ["http_proxy", "https_proxy", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// The chroot lives on a tmpfs that goes with the namespace. On disk, a killed build would leave files
/// of subordinate ids, which the caller can't remove.
const IN_TMPFS: &str = r#"mount -t tmpfs -o size=2g tmpfs "$0" && TMPDIR=$0 exec "$@""#;

/// Each pair is a prefix of an mmdebstrap message, and the progress line that replaces it.
const STAGES: [(&str, &str); 6] = [
    ("I: downloading packages", "Downloading the essential packages"),
    ("I: extracting archives", "Unpacking the essential packages"),
    ("I: installing essential", "Installing the essential packages"),
    ("I: installing remaining", "Installing Python, git and the other tools"),
    (
        r#"I: running --customize-hook in shell: sh -c 'chroot "$1" sh -eu < base"#,
        "Setting up the user and the kernel's modules",
    ),
    ("I: creating tarball", "Writing the root image"),
];

/// Writes the root image into `out`. `work` has the customizations' files.
pub(crate) fn install(
    build: &DebianBuild,
    customizations: &[Customization],
    out: &Path,
    work: &Path,
) -> Result<(), Error> {
    let mut command = unshared(work)?;
    command.arg(MMDEBSTRAP.path()?);
    command.args(["--mode=unshare", "--architectures=amd64", "--variant=minbase", "--format=tar"]);
    command.args(DPKG_FILTERS.map(|filter| format!("--dpkgopt={filter}")));
    for Customization { packages, copy, script } in customizations {
        command.arg(format!("--include={}", packages.join(",")));
        command.args(copy.map(|(from, into)| {
            format!(r#"--customize-hook=cp -R --preserve=timestamps {from} "$1{into}""#)
        }));
        command.arg(format!(r#"--customize-hook=chroot "$1" sh -eu < {script}"#));
    }
    command.args(["--", SUITE, "-"]).args(build.mirror).current_dir(work);
    command.envs(NETWORK_SETTINGS.iter().filter_map(|name| Some((name, env::var_os(name)?))));
    let report = |line: &str| {
        if let Some((_, stage)) = STAGES.iter().find(|(start, _)| line.starts_with(start)) {
            (build.progress)(stage);
        }
    };
    let mut root = Root::create(&out.join(ROOT_FILE))?;
    tools::stream(MMDEBSTRAP, &mut command, &report, build.stopped, |tar| root.unpack(tar, Form::Plain))?;
    root.finish()
}

/// Fails early, and with advice, on a host where [`install`] can't work.
pub(crate) fn check_host(work: &Path) -> Result<(), Error> {
    if let Some(&(program, package)) = tools::missing_tools().first() {
        return Err(Error::MissingTool { program, package });
    }
    match tools::run(UNSHARE, unshared(work)?.arg("true")) {
        Err(Error::Tool { output, .. }) if tools::is_root() => Err(Error::Namespace { output }),
        Err(Error::Tool { output, .. }) => Err(Error::UserNamespace { output }),
        other => other,
    }
}

/// Returns a command that runs its further arguments. The PID namespace kills every descendant when this process
/// dies, and the mount namespace ends with them.
fn unshared(work: &Path) -> Result<Command, Error> {
    let mut command = UNSHARE.command()?;
    command.args(["--mount", "--pid", "--fork", "--kill-child"]);
    if !tools::is_root() {
        // mmdebstrap alone would make root a subordinate id, which can't enter a private home.
        command.args(["--map-root-user", "--map-auto"]);
    }
    // The tmpfs must not hide the working folder.
    let is_in_var_tmp = work.canonicalize().is_ok_and(|work| work.starts_with("/var/tmp"));
    command.args(["sh", "-c", IN_TMPFS, if is_in_var_tmp { "/tmp" } else { "/var/tmp" }]);
    Ok(command)
}
