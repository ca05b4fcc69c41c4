//! Asks the host's package managers, or their settings, where their indexes are. None of this uses the network.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::time::Duration;
use std::{env, fmt, fs};

use airlock_common::config::Config;
use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use reqwest::Url;
use tokio::process::Command;
use tokio::time::timeout;

use super::debian::default_mirrors;

const TOOL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_SOURCE_REPLACEMENTS: usize = 8;

#[derive(Clone, Copy)]
pub enum Tool {
    Pip,
    Npm,
    Cargo,
    Apt,
}

pub struct Index {
    /// This has no login, query or fragment.
    pub url: Url,
    pub kind: Kind,
}

pub enum Kind {
    Pip,
    Npm,
    /// Cargo's indexes are of these two kinds.
    Sparse,
    Git,
    Apt,
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pip => "pip",
            Self::Npm => "npm",
            Self::Cargo => "cargo",
            Self::Apt => "apt",
        })
    }
}

impl Index {
    fn new(text: &str, kind: Kind) -> Option<Self> {
        let mut url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()))?;
        url.set_username("").and(url.set_password(None)).ok()?;
        url.set_query(None);
        url.set_fragment(None);
        Some(Self { url, kind })
    }
}

impl Tool {
    pub const ALL: [Self; 4] = [Self::Pip, Self::Npm, Self::Cargo, Self::Apt];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|tool| tool.to_string() == name)
    }

    /// There is at least one, and the main one is first.
    pub async fn indexes(self, home: &Home) -> Result<Vec<Index>> {
        let (indexes, setting) = match self {
            Self::Pip => (pip().await, "PIP_INDEX_URL, where the supervisor starts"),
            Self::Npm => (Vec::from_iter(npm().await), "`registry` in ~/.npmrc"),
            Self::Cargo => {
                (Vec::from_iter(cargo(home).await?), "a source replacement in cargo's config.toml")
            }
            Self::Apt => (apt(home).await?, "`mirror` under [debian] in config.toml"),
        };
        if indexes.is_empty() {
            return Err(error!(
                NotFound,
                "neither {self} nor its settings on this host gave an HTTP index; install {self}, set {setting}, or add the profile under [egress.profiles] in config.toml"
            ));
        }
        Ok(indexes)
    }

    /// Returns the variables that point the guest's tool at these indexes.
    pub fn variables(self, indexes: &[Index]) -> BTreeMap<String, String> {
        let Some((main, extra)) = indexes.split_first() else { return BTreeMap::new() };
        let variables = match (self, &main.kind) {
            (Self::Pip, _) => {
                let extra: Vec<_> = extra.iter().map(|index| index.url.as_str()).collect();
                // Without this, pip ignores an index that has no TLS.
                let plain = indexes.iter().filter(|index| index.url.scheme() == "http");
                let plain: Vec<_> = plain.map(|index| index.url.authority()).collect();
                vec![
                    ("PIP_INDEX_URL", main.url.to_string()),
                    ("PIP_EXTRA_INDEX_URL", extra.join(" ")),
                    ("PIP_TRUSTED_HOST", plain.join(" ")),
                ]
            }
            (Self::Npm, _) => vec![("NPM_CONFIG_REGISTRY", main.url.to_string())],
            // No variable replaces a source, but one names a registry that a replacement can refer to.
            (Self::Cargo, Kind::Sparse) => {
                vec![("CARGO_REGISTRIES_MIRROR_INDEX", format!("sparse+{}", main.url))]
            }
            (Self::Cargo, _) => vec![("CARGO_REGISTRIES_MIRROR_INDEX", main.url.to_string())],
            (Self::Apt, _) => Vec::new(),
        };
        variables
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (name.into(), value))
            .collect()
    }
}

/// Returns `None` if the program is missing or hangs.
async fn run(command: &mut Command) -> Option<Output> {
    timeout(TOOL_TIMEOUT, command.stdin(Stdio::null()).kill_on_drop(true).output()).await.ok()?.ok()
}

async fn stdout_of(command: &mut Command) -> Option<String> {
    String::from_utf8(run(command).await.filter(|output| output.status.success())?.stdout).ok()
}

/// Returns `None` if the file can't be read.
fn read_settings(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim_start_matches('\u{feff}').into())
}

fn first_url(text: &str) -> Option<&str> {
    text[text.find("https://")?..].split(|c: char| c.is_whitespace() || "`)".contains(c)).next()
}

async fn ask_pip(arguments: [&str; 2]) -> Option<String> {
    for launcher in [&["pip3"][..], &["pip"], &["python3", "-m", "pip"]] {
        let mut command = Command::new(launcher[0]);
        // Help is wrapped to the width, even inside a URL.
        command.args(&launcher[1..]).args(arguments).env("COLUMNS", "2000");
        if let Some(text) = stdout_of(&mut command).await {
            return Some(text);
        }
    }
    None
}

async fn pip() -> Vec<Index> {
    let listed = ask_pip(["config", "list"]).await.unwrap_or_default();
    let setting = |variable: &str, key: &str| {
        env::var(variable).ok().filter(|value| !value.is_empty()).or_else(|| pip_setting(&listed, key))
    };
    let main = match setting("PIP_INDEX_URL", "index-url") {
        Some(url) => Some(url),
        None => ask_pip(["install", "--help"])
            .await
            .and_then(|help| Some(first_url(help.split_once("-i, --index-url")?.1)?.to_owned())),
    };
    let extra = setting("PIP_EXTRA_INDEX_URL", "extra-index-url").unwrap_or_default();
    let urls = main.iter().map(String::as_str).chain(extra.split_whitespace());
    urls.filter_map(|url| Index::new(url, Kind::Pip)).collect()
}

/// Reads the output of `pip config list`, whose values are Python's string literals.
fn pip_setting(listed: &str, key: &str) -> Option<String> {
    let in_section =
        |section: &str| listed.lines().find_map(|line| line.strip_prefix(&format!("{section}.{key}=")));
    let literal = in_section("install").or_else(|| in_section("global"))?;
    Some(literal.trim_matches(['\'', '"']).replace("\\n", " "))
}

async fn npm() -> Option<Index> {
    let index = |url: &str| Index::new(url.trim().trim_matches('"'), Kind::Npm);
    let variable = env::vars_os()
        .find(|(name, value)| name.eq_ignore_ascii_case("npm_config_registry") && !value.is_empty());
    if let Some((_, url)) = variable {
        return index(url.to_str()?);
    }
    let mut command = Command::new("npm");
    command.args(["config", "get", "registry"]).env("NPM_CONFIG_UPDATE_NOTIFIER", "false");
    if let Some(url) = stdout_of(&mut command).await {
        return index(&url);
    }
    // Npm may be missing, and it refuses to print a URL that holds a password.
    let settings = read_settings(env::home_dir()?.join(".npmrc"))?;
    let mut pairs = settings.lines().filter_map(|line| line.split_once('='));
    index(pairs.rfind(|(key, _)| key.trim() == "registry")?.1)
}

async fn cargo(home: &Home) -> Result<Option<Index>> {
    let folder =
        env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    let text = folder.and_then(|folder| {
        ["config", "config.toml"].iter().find_map(|name| read_settings(folder.join(name)))
    });
    // The parser's error would quote the line, which may hold a token.
    let config = toml::from_str(&text.unwrap_or_default())
        .map_err(|_| error!(Invalid, "cargo's config.toml has an error; run cargo to see it"))?;
    let url = match cargo_replacement(&config) {
        Some(url) => Some(url),
        None => cargo_default(home).await?,
    };
    Ok(url.and_then(|url| match url.strip_prefix("sparse+") {
        Some(url) => Index::new(url, Kind::Sparse),
        None => Index::new(&url, Kind::Git),
    }))
}

/// Returns the index that replaces the default one. It is empty if the replacement is a folder.
fn cargo_replacement(config: &toml::Table) -> Option<String> {
    let get = |table: &str, name: &str, key: &str| config.get(table)?.get(name)?.get(key)?.as_str();
    let replacement_of = |name: &&str| get("source", name, "replace-with");
    let name = std::iter::successors(replacement_of(&"crates-io"), replacement_of)
        .take(MAX_SOURCE_REPLACEMENTS)
        .last()?;
    let variable = format!("CARGO_REGISTRIES_{}_INDEX", name.to_uppercase().replace('-', "_"));
    let url = get("source", name, "registry").or_else(|| get("registries", name, "index"));
    Some(url.map(String::from).or_else(|| env::var(variable).ok()).unwrap_or_default())
}

/// No stable command prints cargo's default index. With a proxy of an unknown scheme, cargo opens no socket,
/// and its error names the URL that it wanted.
async fn cargo_default(home: &Home) -> Result<Option<String>> {
    let empty_home = home.scratch().context("asking cargo")?;
    let mut command = Command::new("cargo");
    command.args(["search", "--registry", "crates-io", "cfg-if"]).env("CARGO_HOME", empty_home.path());
    command.envs([
        ("CARGO_HTTP_PROXY", "none://none"),
        ("CARGO_NET_RETRY", "0"),
        ("CARGO_NET_OFFLINE", "false"),
    ]);
    command.env("RUSTUP_AUTO_INSTALL", "0").env_remove("no_proxy").env_remove("NO_PROXY");
    let said = run(&mut command).await.map(|output| String::from_utf8_lossy(&output.stderr).into_owned());
    let url = said.as_deref().and_then(first_url).and_then(|url| url.strip_suffix("config.json"));
    Ok(url.map(|url| format!("sparse+{url}")))
}

/// The base image's sources are the builder's mirror. Other images are taken to have the host's.
async fn apt(home: &Home) -> Result<Vec<Index>> {
    let mut command = Command::new("apt-get");
    command.args(["indextargets", "--no-release-info", "--format", "$(REPO_URI)"]);
    let listed = stdout_of(&mut command).await.unwrap_or_default();
    let mut urls = BTreeSet::from_iter(
        Config::load(home)?.debian.mirror.map_or_else(default_mirrors, |mirror| vec![mirror]),
    );
    for uri in listed.lines() {
        // Such a file lists mirrors, each with optional attributes after a tab.
        let list = uri
            .strip_prefix("mirror+file:")
            .and_then(|path| read_settings(path.trim_end_matches('/').into()));
        let lines = list.as_deref().unwrap_or(uri).lines();
        urls.extend(lines.filter_map(|line| line.split_whitespace().next().map(String::from)));
    }
    Ok(urls.iter().filter_map(|url| Index::new(url, Kind::Apt)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pips_settings_reach_the_guest_without_their_logins() {
        let listed = "global.index-url='https://old.test/'\ninstall.index-url='https://me:hush@a.test/simple?hush'\n\
            global.extra-index-url='\\nhttp://hush@b.test:81/x\\n/folder'";
        let urls = ["index-url", "extra-index-url"].map(|key| pip_setting(listed, key).unwrap()).join(" ");
        let indexes: Vec<_> = urls.split_whitespace().filter_map(|url| Index::new(url, Kind::Pip)).collect();
        let variables: Vec<_> = Tool::Pip.variables(&indexes).into_values().collect();
        assert_eq!(variables, ["http://b.test:81/x", "https://a.test/simple", "b.test:81"]);
    }

    #[test]
    fn cargos_replacements_are_followed_to_their_end() {
        let replacement = |text: &str| cargo_replacement(&toml::from_str(text).unwrap());
        let chain = "source.crates-io.replace-with = 'a'\nsource.a.replace-with = 'b'\n";
        assert_eq!(replacement(&format!("{chain}registries.b.index = 'url'")).unwrap(), "url");
        assert_eq!(replacement(&format!("{chain}source.b.registry = 'url'")).unwrap(), "url");
        assert_eq!(replacement(&format!("{chain}source.b.replace-with = 'a'")).unwrap(), "");
        assert_eq!(replacement("net.retry = 1"), None);
    }

    #[tokio::test]
    async fn cargo_reports_its_default_index() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(folder.path()).unwrap();
        let _lock = home.prepare().unwrap();
        assert!(cargo_default(&home).await.unwrap().unwrap().starts_with("sparse+https://"));
    }
}
