//! The home's CA, which signs a certificate for each host whose TLS the gateway terminates.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_common::{ids, key_files, units};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use sha2::{Digest, Sha256};
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;

/// This file holds the key, then the certificate.
const CA_FILE: &str = "ca.pem";
const CERTIFICATE_START: &str = "-----BEGIN CERTIFICATE-----";
const DAY: Duration = Duration::from_secs(24 * 3600);
/// Certificates are valid this far either side of now, since a guest's clock may be off.
const LEEWAY_DAYS: u32 = 30;
const CA_DAYS: u32 = 30 * 365;
const MAX_CACHED_HOSTS: usize = 1024;

pub struct CertificateAuthority {
    /// This is in PEM.
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
    /// This maps each host to its config and the day that it was made.
    cache: Mutex<HashMap<String, (u64, ServerConfig)>>,
}

fn valid_for(days: u32, common_name: String, mut params: CertificateParams) -> CertificateParams {
    let now = rcgen::date_time_ymd(1970, 1, 1) + units::since_epoch();
    params.not_before = now - DAY * LEEWAY_DAYS;
    params.not_after = now + DAY * days;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

/// The name follows from the key, so it is the same at every start and differs between homes.
fn ca_params(key: &KeyPair) -> CertificateParams {
    let name = format!("Airlock gateway {}", hex::encode(&Sha256::digest(key.public_key_raw())[..4]));
    let mut params = valid_for(CA_DAYS, name, CertificateParams::default());
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

impl CertificateAuthority {
    pub fn open(home: &Home) -> Result<Self> {
        let pem = key_files::load_or_create(home, CA_FILE, || {
            let key = KeyPair::generate().context("making the CA's key")?;
            let certificate = ca_params(&key).self_signed(&key).context("making the CA")?;
            Ok([key.serialize_pem(), certificate.pem()].concat().into())
        })?;
        let pem = String::from_utf8_lossy(&pem);
        let parts = pem.find(CERTIFICATE_START).map(|at| pem.split_at(at));
        let (key, certificate) = parts
            .and_then(|(key, certificate)| Some((KeyPair::from_pem(key).ok()?, certificate)))
            .ok_or_else(|| {
                error!(
                    Invalid,
                    "keys/{CA_FILE} in {} is damaged; restore it, or delete it to get a new CA",
                    home.path().display()
                )
            })?;
        Ok(Self {
            certificate: certificate.into(),
            issuer: Issuer::new(ca_params(&key), key),
            cache: Mutex::default(),
        })
    }

    /// Returns a TLS config that answers as `host`, with `protocol` for ALPN if the guest named one.
    pub fn server_config(&self, host: &str, protocol: Option<&[u8]>) -> Result<Arc<ServerConfig>> {
        let today = units::since_epoch().as_secs() / DAY.as_secs();
        let cached =
            lock(&self.cache).get(host).filter(|(day, _)| *day == today).map(|(_, config)| config.clone());
        let mut config = match cached {
            Some(config) => config,
            None => {
                let config = self.sign(host).context("making a certificate")?;
                let mut cache = lock(&self.cache);
                if cache.len() >= MAX_CACHED_HOSTS {
                    cache.clear();
                }
                cache.insert(host.into(), (today, config.clone()));
                config
            }
        };
        config.alpn_protocols = protocol.into_iter().map(Vec::from).collect();
        Ok(Arc::new(config))
    }

    fn sign(&self, host: &str) -> Result<ServerConfig, Box<dyn std::error::Error>> {
        // A common name holds 64 characters at most. Clients go by the alternative name.
        let mut params =
            valid_for(LEEWAY_DAYS, host.chars().take(64).collect(), CertificateParams::new([host.into()])?);
        // Strict checks, such as Python 3.13's, want all of these.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.serial_number = Some(u64::from_ne_bytes(ids::random()).into());
        let key = KeyPair::generate()?;
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        // Sessions would be shared by every sandbox.
        config.session_storage = Arc::new(tokio_rustls::rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}
