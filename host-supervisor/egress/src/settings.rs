//! What the gateway needs of `config.toml`, checked and ready for use.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use airlock_common::config::{Config, Place};
use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig};
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::policy::rule::{ALL_PORTS, Hosts, Ports, Rule, WEB_PORTS, host_name};
use crate::policy::{Limits, Pin};
use crate::upstream::Proxy;

pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Settings {
    pub limits: Arc<Limits>,
    pub proxy: Option<Proxy>,
    /// The `[egress]` table has been taken out of this.
    config: Config,
    profiles: BTreeMap<String, Vec<String>>,
    name_servers: Vec<SocketAddr>,
    extra_roots: Vec<CertificateDer<'static>>,
    /// These two are slow to make, and most sandboxes need neither.
    resolver: OnceLock<Result<TokioResolver>>,
    tls: OnceLock<ClientConfig>,
}

impl Settings {
    pub fn deny_all(reason: &str) -> Self {
        let mut everything = Rule::parse("*", ALL_PORTS);
        everything.iter_mut().for_each(|rule| rule.text = format!("* ({reason})"));
        Self {
            limits: Arc::new(Limits { deny: everything.into_iter().collect(), ..Limits::default() }),
            ..Self::default()
        }
    }

    pub fn load(home: &Home) -> Result<Self> {
        let mut config = Config::load(home)?;
        let table = std::mem::take(&mut config.egress);
        let mut settings = Self { config, profiles: table.profiles, ..Self::default() };
        for (name, rules) in &settings.profiles {
            rules
                .iter()
                .try_for_each(|rule| Rule::parse(rule, WEB_PORTS).map(drop))
                .context(Place(home, &["egress", "profiles", name]))?;
        }
        let private =
            settings.rules(&table.private, ALL_PORTS).context(Place(home, &["egress", "private"]))?;
        if let Some(rule) =
            private.iter().find(|rule| rule.is_http() || !matches!(rule.hosts, Hosts::Addresses(_)))
        {
            return Err(error!(
                Invalid,
                "{}: {:?} is not addresses, such as 10.0.0.0/8:5432; names go in [egress.hosts]",
                Place(home, &["egress", "private"]),
                rule.text
            ));
        }
        settings.limits = Arc::new(Limits {
            deny: settings.rules(&table.deny, ALL_PORTS).context(Place(home, &["egress", "deny"]))?,
            plain: settings.rules(&table.plain, WEB_PORTS).context(Place(home, &["egress", "plain"]))?,
            pins: table
                .hosts
                .iter()
                .map(|(name, address)| {
                    parse_pin(name, address).context(Place(home, &["egress", "hosts", name]))
                })
                .collect::<Result<_>>()?,
            private,
        });
        for server in &table.dns {
            let (address, port) = parse_address_and_port(server).context(Place(home, &["egress", "dns"]))?;
            settings.name_servers.push(SocketAddr::new(address, port.unwrap_or(53)));
        }
        settings.proxy = table
            .proxy
            .as_deref()
            .map(Proxy::parse)
            .transpose()
            .context(Place(home, &["egress", "proxy"]))?;
        let place = Place(home, &["egress", "ca_files"]);
        for path in table.ca_files.iter().map(|file| home.path().join(file)) {
            let roots = CertificateDer::pem_file_iter(&path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
            let roots = roots.context(format_args!("{place}: reading {}", path.display()))?;
            if RootCertStore::empty().add_parsable_certificates(roots.clone()).0 == 0 {
                return Err(error!(
                    Invalid,
                    "{place}: {} holds no certificate; give a PEM file",
                    path.display()
                ));
            }
            settings.extra_roots.extend(roots);
        }
        Ok(settings)
    }

    /// Parses rules, and expands each `@profile`.
    pub fn rules(&self, texts: &[String], default_ports: &[Ports]) -> Result<Vec<Rule>> {
        let mut rules = Vec::new();
        for text in texts {
            let listed = match text.strip_prefix('@') {
                None => std::slice::from_ref(text),
                Some(name) => self.profiles.get(name).ok_or_else(|| {
                    error!(Invalid, "no profile {name:?}; add it under [egress.profiles] in config.toml")
                })?,
            };
            for text in listed {
                rules.push(Rule::parse(text, default_ports)?);
            }
        }
        Ok(rules)
    }

    pub fn network_rate(&self) -> u64 {
        self.config.limits.network_rate.0
    }

    pub fn memory_quota(&self, owner: &str) -> Option<u64> {
        self.config.quota_of(owner).memory.map(|quota| quota.0)
    }

    pub fn has_profile(&self, name: &str) -> bool {
        self.profiles.contains_key(name)
    }

    pub fn resolver(&self) -> Result<&TokioResolver> {
        self.resolver.get_or_init(|| build_resolver(&self.name_servers)).as_ref().map_err(Clone::clone)
    }

    /// Verifies upstream servers against the host's roots and `ca_files`.
    pub fn tls(&self) -> &ClientConfig {
        self.tls.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            roots.add_parsable_certificates(self.extra_roots.iter().cloned());
            tls_client(roots)
        })
    }
}

/// With no `servers`, the resolver uses the host's own.
fn build_resolver(servers: &[SocketAddr]) -> Result<TokioResolver> {
    let configured = |server: &SocketAddr| {
        let mut config = NameServerConfig::udp_and_tcp(server.ip());
        config.connections.iter_mut().for_each(|connection| connection.port = server.port());
        config
    };
    let mut builder = if servers.is_empty() {
        TokioResolver::builder_tokio()
            .context("reading /etc/resolv.conf (`dns` under [egress] replaces it)")?
    } else {
        let config = ResolverConfig::from_name_servers(servers.iter().map(configured).collect());
        let mut builder = TokioResolver::builder_with_config(config, Default::default());
        builder.options_mut().use_hosts_file = ResolveHosts::Never;
        builder
    };
    let options = builder.options_mut();
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    options.timeout = LOOKUP_TIMEOUT / 3;
    options.cache_size = 4096;
    builder.build().context("starting the resolver")
}

pub fn tls_client(roots: RootCertStore) -> ClientConfig {
    ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the provider has TLS 1.2 and 1.3")
        .with_root_certificates(roots)
        .with_no_client_auth()
}

fn parse_address_and_port(text: &str) -> Result<(IpAddr, Option<u16>)> {
    let with_port = text.parse::<SocketAddr>().map(|socket| (socket.ip(), Some(socket.port())));
    with_port
        .or_else(|_| text.parse().map(|address| (address, None)))
        .map_err(|_| error!(Invalid, "{text:?} is not an address, such as 192.0.2.1 or 192.0.2.1:8443"))
}

fn parse_pin(name: &str, address: &str) -> Result<(String, Pin)> {
    let name = host_name(name).ok_or_else(|| error!(Invalid, "{name:?} is not a host's name"))?;
    let (address, port) = parse_address_and_port(address)?;
    Ok((name, Pin { address: address.to_canonical(), port }))
}
