//! `ssh` and `ssh-config`. The host's ssh runs this binary as its ProxyCommand, so no port is open anywhere.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;

use crate::client::{self, own_binary};
use crate::{print, terminal};

const DOMAIN: &str = ".airlock";

/// The connection is a pipe to the user's own process, so a host key would prove nothing.
const OPTIONS: [(&str, &str); 7] = [
    ("User", "root"),
    ("StrictHostKeyChecking", "no"),
    ("UserKnownHostsFile", "/dev/null"),
    ("LogLevel", "ERROR"),
    ("ForwardAgent", "no"),
    ("ForwardX11", "no"),
    ("UpdateHostKeys", "no"),
];

/// An editor's ssh may have another PATH, and no AIRLOCK_HOME.
fn proxy_command() -> Result<String> {
    let home = quote(Home::from_env()?.path())?;
    Ok(format!("env AIRLOCK_HOME={home} {} ssh --stdio -- '%n'", quote(&own_binary()?)?))
}

/// ssh expands `%`, and then a shell reads the line.
fn quote(path: &Path) -> Result<String> {
    let text = path.to_str().filter(|text| !text.contains(char::is_control));
    let text = text.ok_or_else(|| error!(Invalid, "ssh's config can't hold the path {path:?}; rename it"))?;
    Ok(format!("'{}'", text.replace('\'', r"'\''").replace('%', "%%")))
}

pub fn print_config() -> Result<()> {
    let proxy = proxy_command()?;
    print::line(format_args!("Host *{DOMAIN}\n    ProxyCommand {proxy}"));
    OPTIONS.iter().for_each(|(name, value)| print::line(format_args!("    {name} {value}")));
    Ok(())
}

/// Becomes the host's ssh, which reads none of the user's config.
pub async fn connect(destination: &str, command: Vec<OsString>) -> Result<()> {
    let (user, name) = destination.rsplit_once('@').unwrap_or(("root", destination));
    let sandbox = client::connect().await?.sandbox(name).await?;
    let mut ssh = Command::new("ssh");
    ssh.args(["-F", "none", "-l", user, "-o"]).arg(format!("ProxyCommand={}", proxy_command()?));
    ssh.args(OPTIONS.map(|(name, value)| format!("-o{name}={value}")));
    let cause = ssh.arg("--").arg(format!("{}{DOMAIN}", sandbox.id())).args(command).exec();
    Err(cause).context("running ssh (install OpenSSH's client, or use `airlock shell`)")
}

pub async fn serve(host: &str) -> Result<()> {
    if terminal::stdin_is_terminal() {
        return Err(error!(Invalid, "--stdio is for ssh's ProxyCommand; leave it out to get a shell"));
    }
    let sandbox = client::connect().await?.sandbox(host.strip_suffix(DOMAIN).unwrap_or(host)).await?;
    airlock_ssh::serve(sandbox).await
}
