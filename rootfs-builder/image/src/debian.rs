//! Sets up mmdebstrap so that it needs no root and leaves nothing behind.

use std::env;
use std::path::Path;
use std::process::Command;

use crate::Error;
use crate::tools::{self, MMDEBSTRAP, UNSHARE};

const SUITE: &str = "trixie";

/// apt reads these from the environment, so they aren't stored in an image.
const NETWORK_SETTINGS: [&str; 5] =
    ["http_proxy", "https_proxy", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// The chroot lives on a tmpfs that goes with the namespace. On disk, a killed build would leave files
/// of subordinate ids, which the caller can't remove.
const IN_TMPFS: &str = r#"mount -t tmpfs -o size=2g tmpfs /var/tmp && TMPDIR=/var/tmp exec "$@""#;

/// Where Debian's packages come from.
#[derive(Clone, Debug, Default)]
pub struct Debian {
    /// A mirror's URL. `None` means mmdebstrap's default, which includes security updates.
    pub mirror: Option<String>,
}

impl Debian {
    /// An mmdebstrap command that writes to `target`. Its hooks start in `work`, and must reach it by
    /// relative paths.
    pub(crate) fn bootstrap(&self, options: &[&str], target: &str, work: &Path) -> Result<Command, Error> {
        let mut command = unshared()?;
        command.args(["sh", "-c", IN_TMPFS, "sh"]).arg(MMDEBSTRAP.path()?);
        command.args(["--mode=unshare", "--architectures=amd64"]).args(options);
        command.args(["--", SUITE, target]).args(&self.mirror).current_dir(work);
        command.envs(NETWORK_SETTINGS.iter().filter_map(|name| Some((name, env::var_os(name)?))));
        Ok(command)
    }
}

/// Fails early, and with advice, on a host where [`Debian::bootstrap`] can't work.
pub(crate) fn check_host() -> Result<(), Error> {
    if let Some(&(program, package)) = tools::missing_for_bootstrap().first() {
        return Err(Error::MissingTool { program, package });
    }
    match tools::run(UNSHARE, unshared()?.args(["sh", "-c", IN_TMPFS, "sh", "true"])) {
        Err(Error::Tool { output, .. }) if tools::is_root() => Err(Error::Namespace { output }),
        Err(Error::Tool { output, .. }) => Err(Error::UserNamespace { output }),
        other => other,
    }
}

/// The PID namespace kills every descendant when this process dies, and the mount namespace ends with them.
fn unshared() -> Result<Command, Error> {
    let mut command = UNSHARE.command()?;
    command.args(["--mount", "--pid", "--fork", "--kill-child"]);
    if !tools::is_root() {
        // mmdebstrap alone would make root a subordinate id, which can't enter a private home.
        command.args(["--map-root-user", "--map-auto"]);
    }
    Ok(command)
}
