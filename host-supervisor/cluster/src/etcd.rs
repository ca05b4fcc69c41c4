//! The few requests that Airlock makes of etcd, by the JSON form of its API. A gRPC client would need
//! `protoc` to build.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use airlock_common::config;
use airlock_common::error::{Context, Error, Result, error};
use airlock_common::home::Home;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

const DEADLINE: Duration = Duration::from_secs(3);
const LOAD_DEADLINE: Duration = Duration::from_secs(60);

pub enum Condition {
    /// Zero means that the key is absent.
    Modified(String, i64),
    /// This is true of a key that is absent.
    ModifiedBefore(String, i64),
    Exists(String),
    Leased(String, i64),
}

pub enum Action {
    /// The number is the lease, or zero for none.
    Put(String, String, i64),
    Delete(String),
}

/// A key as it was at some revision. It has no value once it is deleted.
pub struct KeyValue {
    pub key: String,
    pub value: Option<String>,
    pub modified: i64,
}

pub struct Etcd {
    endpoints: Vec<String>,
    /// Each failure leads to the next endpoint.
    failures: AtomicUsize,
    requests: reqwest::Client,
    watches: reqwest::Client,
    /// This begins every key, and is hidden from callers.
    prefix: String,
}

fn number(value: &Value) -> i64 {
    value.as_str().and_then(|digits| digits.parse().ok()).unwrap_or(0)
}

fn text(value: &Value) -> String {
    String::from_utf8_lossy(&BASE64_STANDARD.decode(value.as_str().unwrap_or_default()).unwrap_or_default())
        .into()
}

fn unreachable(cause: impl std::fmt::Display) -> Error {
    error!(Unavailable, "the cluster's etcd did not answer ({cause}); try again when it is back")
}

fn failed(cause: reqwest::Error) -> Error {
    let causes =
        std::iter::successors(Some(&cause.without_url() as &dyn std::error::Error), |cause| cause.source())
            .last()
            .map(ToString::to_string);
    unreachable(causes.unwrap_or_default())
}

impl Etcd {
    pub fn new(home: &Home, settings: &config::Etcd, cluster: &str) -> Result<Self> {
        if settings.endpoints.is_empty()
            || settings
                .endpoints
                .iter()
                .any(|url| !url.starts_with("http://") && !url.starts_with("https://"))
        {
            return Err(error!(Invalid, "give endpoints such as [\"https://etcd.example.com:2379\"]"));
        }
        let read = |file| std::fs::read(home.path().join(file)).context(format_args!("reading {file:?}"));
        let client = || {
            let mut builder = reqwest::Client::builder().no_proxy().connect_timeout(DEADLINE);
            if let Some(file) = &settings.ca_file {
                builder = builder
                    .tls_certs_only(reqwest::Certificate::from_pem_bundle(&read(file)?).context("ca_file")?);
            }
            if let Some(file) = &settings.identity_file {
                builder =
                    builder.identity(reqwest::Identity::from_pem(&read(file)?).context("identity_file")?);
            }
            builder.build().context("setting up TLS")
        };
        let requests = client()?;
        let watches = client()?;
        Ok(Self {
            endpoints: settings.endpoints.clone(),
            failures: 0.into(),
            requests,
            watches,
            prefix: format!("/{cluster}/"),
        })
    }

    fn url(&self, path: &str) -> String {
        format!(
            "{}/v3/{path}",
            self.endpoints[self.failures.load(Relaxed) % self.endpoints.len()].trim_end_matches('/')
        )
    }

    fn key(&self, key: &str) -> String {
        BASE64_STANDARD.encode(format!("{}{key}", self.prefix))
    }

    /// `0` is the byte after `/`.
    fn everything(&self) -> Value {
        json!({"key": self.key(""), "range_end": BASE64_STANDARD.encode(format!("{}0", self.prefix.trim_end_matches('/')))})
    }

    fn pair(&self, pair: &Value, is_deleted: bool) -> KeyValue {
        let key = text(&pair["key"]).strip_prefix(&self.prefix).unwrap_or_default().into();
        KeyValue {
            key,
            value: (!is_deleted).then(|| text(&pair["value"])),
            modified: number(&pair["mod_revision"]),
        }
    }

    async fn call(&self, path: &str, body: Value, deadline: Duration) -> Result<Value> {
        let request = self.requests.post(self.url(path)).timeout(deadline).body(body.to_string());
        let reply = async { request.send().await?.bytes().await }.await;
        let reply =
            reply.map_err(failed).and_then(|reply| serde_json::from_slice(&reply).map_err(unreachable));
        let reply = reply.and_then(|reply: Value| match reply.get("error").or(reply.get("message")) {
            Some(cause) => Err(unreachable(cause)),
            None => Ok(reply),
        });
        reply.inspect_err(|_| _ = self.failures.fetch_add(1, Relaxed))
    }

    /// Reads one key, or else all. The number is the revision that they were read at.
    pub async fn read(&self, key: Option<&str>) -> Result<(Vec<KeyValue>, i64)> {
        let reply = match key {
            Some(key) => self.call("kv/range", json!({"key": self.key(key)}), DEADLINE).await?,
            None => self.call("kv/range", self.everything(), LOAD_DEADLINE).await?,
        };
        let pairs = reply["kvs"].as_array().into_iter().flatten().map(|pair| self.pair(pair, false));
        Ok((pairs.collect(), number(&reply["header"]["revision"])))
    }

    /// Returns the revision that it made, unless a condition was false.
    pub async fn transact(&self, conditions: &[Condition], actions: &[Action]) -> Result<Option<i64>> {
        let compare = conditions.iter().map(|condition| match condition {
            Condition::Modified(key, at) => {
                json!({"key": self.key(key), "target": "MOD", "mod_revision": at.to_string()})
            }
            Condition::ModifiedBefore(key, at) => {
                json!({"key": self.key(key), "target": "MOD", "result": "LESS", "mod_revision": at.to_string()})
            }
            Condition::Exists(key) => {
                json!({"key": self.key(key), "target": "VERSION", "result": "GREATER", "version": "0"})
            }
            Condition::Leased(key, lease) => {
                json!({"key": self.key(key), "target": "LEASE", "lease": lease.to_string()})
            }
        });
        let success = actions.iter().map(|action| match action {
            Action::Put(key, value, lease) => {
                json!({"request_put": {"key": self.key(key), "value": BASE64_STANDARD.encode(value), "lease": lease.to_string()}})
            }
            Action::Delete(key) => json!({"request_delete_range": {"key": self.key(key)}}),
        });
        let body = json!({"compare": compare.collect::<Value>(), "success": success.collect::<Value>()});
        let reply = self.call("kv/txn", body, DEADLINE).await?;
        Ok((reply["succeeded"] == true).then(|| number(&reply["header"]["revision"])))
    }

    pub async fn grant(&self, ttl: Duration) -> Result<i64> {
        Ok(number(
            &self.call("lease/grant", json!({"TTL": ttl.as_secs().to_string()}), DEADLINE).await?["ID"],
        ))
    }

    /// Returns false if the lease has run out.
    pub async fn renew(&self, lease: i64, deadline: Duration) -> Result<bool> {
        let reply =
            self.call("lease/keepalive", json!({"ID": lease.to_string()}), deadline.min(DEADLINE)).await?;
        Ok(number(&reply["result"]["TTL"]) > 0)
    }

    /// Hands over every change after a revision, in order, until that fails.
    pub async fn watch(
        &self,
        after: i64,
        mut changed: impl FnMut(Vec<KeyValue>),
    ) -> Result<std::convert::Infallible> {
        let mut wanted = self.everything();
        wanted["start_revision"] = (after + 1).to_string().into();
        let request =
            self.watches.post(self.url("watch")).body(json!({"create_request": wanted}).to_string());
        let mut stream = request.send().await.map_err(failed)?;
        let mut unread = Vec::new();
        while let Some(data) = stream.chunk().await.map_err(failed)? {
            unread.extend_from_slice(&data);
            while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
                let reply: Value =
                    serde_json::from_slice(unread.drain(..=end).as_slice()).map_err(unreachable)?;
                if !reply["result"].is_object() || reply["result"]["canceled"] == true {
                    return Err(unreachable("it ended the watch"));
                }
                let events = reply["result"]["events"].as_array().into_iter().flatten();
                changed(events.map(|event| self.pair(&event["kv"], event["type"] == "DELETE")).collect());
            }
        }
        Err(unreachable("it ended the watch"))
    }
}
