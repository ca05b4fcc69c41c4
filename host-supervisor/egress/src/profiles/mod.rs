//! The built-in profiles. `tools` learns from the host where a package manager's indexes are, and `probe` learns
//! from each index where its files are. No registry's host is written here, so a mirror is no special case.

mod debian;
mod probe;
mod tools;

use std::collections::BTreeSet;
use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use reqwest::Url;
use tokio::time::timeout;

use self::probe::Probe;
pub use self::probe::destination;
pub use self::tools::Tool;
use self::tools::{Index, Kind};
use crate::policy::Target;
use crate::rules::Profile;
use crate::settings::Settings;

const PROBE_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn find(tool: Tool, home: &Home, settings: &Settings, served_ports: &[u16]) -> Result<Profile> {
    let failing = format!("profile @{tool}");
    let indexes = tool.indexes(home).await.context(&failing)?;
    let mut rules = BTreeSet::new();
    for index in &indexes {
        rules.extend(index_rules(index).context(&failing)?);
    }
    let mut probe = Probe::new(settings, served_ports);
    let probing = async {
        for index in &indexes {
            // The index may need a login, or be down. If the guest then needs another host, its log names that.
            if let Err(error) = probe.follow_a_download(index).await {
                tracing::warn!("{failing}: {} did not say where its files are: {error}", index.url);
            }
        }
    };
    if timeout(PROBE_TIMEOUT, probing).await.is_err() {
        tracing::warn!("{failing}: an index did not say in time where its files are");
    }
    rules.extend(probe.visited.iter().map(|to| format!("GET,HEAD {to}")));
    Ok(Profile { rules: rules.into_iter().collect(), variables: tool.variables(&indexes) })
}

/// The rules allow downloads and no publishing. Being inspected also spares the guest a mirror's private CA.
fn index_rules(Index { url, kind }: &Index) -> Result<Vec<String>> {
    let to = destination(url)
        .ok_or_else(|| error!(Invalid, "a guest can't reach {url}; give the mirror a name"))?;
    let is_loopback = match &to.target {
        Target::Name(name) => name == "localhost",
        Target::Address(address) => address.is_loopback(),
    };
    if is_loopback {
        return Err(error!(
            Invalid,
            "in a guest, {url} would be the guest itself; pin a name to it under [egress.hosts] in config.toml, and use that name in the tool's settings"
        ));
    }
    let under = |url: &Url, path: &str| format!("POST {to}{}/{path}", url.path().trim_end_matches('/'));
    let posts = match kind {
        Kind::Npm => Some(under(url, "-/npm/v1/security")),
        Kind::Git => Some(under(url, "git-upload-pack")),
        _ => None,
    };
    // A git index may share its host with everyone's repositories.
    let path = if matches!(kind, Kind::Git) { url.path() } else { "" };
    Ok([format!("GET,HEAD {to}{path}")].into_iter().chain(posts).collect())
}
