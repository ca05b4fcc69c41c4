//! Holds what all sandboxes' egress shares: the operator's settings, the secrets and the CA.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::error::{Error, Result, error};
use airlock_common::fence::Fence;
use airlock_common::home::Home;
use airlock_common::locks::lock;
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use crate::ca::CertificateAuthority;
use crate::effective_policy::EffectivePolicy;
use crate::owners::Owners;
use crate::policy::rule::{Rule, WEB_PORTS};
use crate::profiles::{self, Tool};
use crate::rules::Rules;
use crate::secrets::{Secret, SecretRecord, Secrets};
use crate::settings::Settings;
use crate::share::Reservation;

/// Open connections see a changed config within this time. New ones check for themselves.
const CONFIG_POLL_INTERVAL: Duration = Duration::from_secs(2);
const MAX_RULES: usize = 4096;

pub struct Gateway {
    pub secrets: Secrets,
    pub(crate) ca: CertificateAuthority,
    pub(crate) fence: Fence,
    home: Home,
    loaded: Mutex<LoadedSettings>,
    /// The supervisor itself listens on these ports.
    served_ports: Mutex<Vec<u16>>,
    pub(crate) owners: Owners,
    /// This follows the settings, so that each read and write can check it without a lock.
    pub(crate) network_rate: Arc<AtomicU64>,
}

/// These are the inode, size and ctime of `config.toml` and of `resolv.conf`.
type FileStamps = [Option<(u64, u64, i64, i64)>; 2];

struct LoadedSettings {
    stamps: Option<FileStamps>,
    /// These are the last settings that loaded without an error.
    settings: Arc<Settings>,
    error: Option<Error>,
}

pub(crate) fn check_count(rules: &Rules) -> Result<()> {
    if rules.count() > MAX_RULES {
        return Err(error!(Invalid, "a sandbox takes up to {MAX_RULES} rules; use wildcards or ranges"));
    }
    Ok(())
}

impl Gateway {
    /// The gateway has no secrets until [`Self::load_secrets`].
    pub fn open(home: &Home, fence: Fence) -> Result<Arc<Self>> {
        let gateway = Arc::new(Self {
            secrets: Secrets::open(home)?,
            ca: CertificateAuthority::open(home)?,
            fence,
            home: home.clone(),
            loaded: Mutex::new(LoadedSettings {
                stamps: None,
                settings: Arc::new(Settings::deny_all("config.toml has an error")),
                error: None,
            }),
            served_ports: Mutex::default(),
            owners: Owners::default(),
            network_rate: Arc::default(),
        });
        let weak = Arc::downgrade(&gateway);
        tokio::spawn(async move {
            while weak.upgrade().map(|gateway| gateway.refresh()).is_some() {
                tokio::time::sleep(CONFIG_POLL_INTERVAL).await;
            }
        });
        Ok(gateway)
    }

    /// Returns the certificate as PEM.
    pub fn ca_certificate(&self) -> &str {
        &self.ca.certificate
    }

    /// Fails if the rules are invalid, or if the config has an error.
    pub fn check(&self, owner: &str, rules: &Rules) -> Result<()> {
        check_count(rules)?;
        let mut loaded = lock(&self.loaded);
        // The fix may have been to a file that the config names.
        if loaded.error.is_some() {
            loaded.stamps = None;
        }
        self.reload_if_changed(&mut loaded);
        loaded.error.clone().map_or(Ok(()), Err)?;
        let settings = &loaded.settings;
        for text in rules.allow.iter().chain(&rules.deny).chain(&rules.checkpoint_on) {
            match text.strip_prefix('@') {
                Some(name) if settings.has_profile(name) || Tool::named(name).is_some() => {}
                Some(name) => {
                    let built_in = Tool::ALL.map(|tool| format!("@{tool}")).join(", ");
                    return Err(error!(
                        Invalid,
                        "no profile {name:?}; add it under [egress.profiles] in config.toml, or use one of {built_in}"
                    ));
                }
                None => drop(Rule::parse(text, WEB_PORTS)?),
            }
        }
        rules.secrets.iter().try_for_each(|name| self.secrets.find(owner, name).map(drop))
    }

    /// Checks new rules, and returns them as they are to be stored. With a built-in profile this blocks, while
    /// it asks the host's tool and its index.
    pub fn prepare(&self, owner: &str, mut rules: Rules) -> Result<Rules> {
        self.check(owner, &rules)?;
        let service_of = |name: &String| {
            Some((name.clone(), self.secrets.find(owner, name).ok()?.record.service.clone()?))
        };
        rules.services = rules.secrets.iter().filter_map(service_of).collect();
        let settings = lock(&self.loaded).settings.clone();
        let mut profiles = BTreeMap::new();
        for tool in Tool::ALL {
            let name = tool.to_string();
            if !settings.has_profile(&name) && rules.profile_names().any(|used| used == name) {
                let served_ports = lock(&self.served_ports).clone();
                let finding = profiles::find(tool, &self.home, &settings, &served_ports);
                profiles.insert(name, block_in_place(|| Handle::current().block_on(finding))?);
            }
        }
        Ok(Rules { profiles, ..rules })
    }

    /// Adds or replaces a secret from [`Secrets::prepare`]. It applies from each sandbox's next request.
    ///
    /// The caller stores secrets, and must serialise this with the other two writers.
    pub fn insert_secret(&self, secret: Arc<Secret>) {
        self.secrets.insert(secret.clone());
        self.owners.revise(&secret.record.owner);
    }

    pub fn remove_secret(&self, secret: &Secret) {
        self.secrets.remove(secret);
        self.owners.revise(&secret.record.owner);
    }

    /// Replaces every owner's secrets with these.
    pub fn load_secrets(&self, records: Vec<SecretRecord>) -> Result<()> {
        self.secrets.replace_all(records)?.iter().for_each(|owner| self.owners.revise(owner));
        Ok(())
    }

    /// No sandbox may reach a port that the supervisor serves on this host, whatever the config opens.
    pub fn set_served(&self, port: u16, is_served: bool) {
        let mut served_ports = lock(&self.served_ports);
        if is_served {
            served_ports.push(port);
        } else if let Some(index) = served_ports.iter().position(|&known| known == port) {
            served_ports.remove(index);
        }
    }

    pub(crate) fn is_served(&self, port: u16) -> bool {
        lock(&self.served_ports).contains(&port)
    }

    /// Makes every open connection check the policy again.
    pub fn revise(&self) {
        self.owners.revise_all();
    }

    /// Loads the settings again if their files have changed. Every sandbox calls this, so it holds no lock
    /// while it looks.
    pub(crate) fn refresh(&self) {
        let stamps = Some(self.stamps());
        let mut loaded = lock(&self.loaded);
        if loaded.stamps != stamps {
            self.reload_if_changed(&mut loaded);
        }
    }

    fn stamps(&self) -> FileStamps {
        let stamp = |path: &Path| {
            path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
        };
        [stamp(&Config::path(&self.home)), stamp("/etc/resolv.conf".as_ref())]
    }

    fn reload_if_changed(&self, loaded: &mut LoadedSettings) {
        let stamps = Some(self.stamps());
        if std::mem::replace(&mut loaded.stamps, stamps) == stamps {
            return;
        }
        loaded.error = Settings::load(&self.home).map(|settings| loaded.settings = Arc::new(settings)).err();
        self.network_rate.store(loaded.settings.network_rate(), Relaxed);
        if loaded.error.is_some() {
            // The error would quote the line, which may hold the proxy's password.
            tracing::warn!(
                "config.toml has an error, which `airlock create` shows; egress keeps its last settings"
            );
        }
        self.revise();
    }

    pub(crate) fn effective_policy(
        &self,
        owner: &str,
        rules: &Rules,
        memory: Reservation,
    ) -> EffectivePolicy {
        let settings = lock(&self.loaded).settings.clone();
        EffectivePolicy::new(owner, rules, settings, &self.secrets, memory)
    }
}
