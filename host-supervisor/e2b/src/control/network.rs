//! E2B's network rules, in the gateway's terms. There, all is open by default, and an allowance beats a denial.

use std::collections::BTreeMap;
use std::net::IpAddr;

use airlock_core::sandbox::Request;
use airlock_core::tenant::Tenant;
use airlock_egress::secrets::Filling;
use airlock_egress::{Rules, host_name};
use axum::Extension;
use axum::http::{HeaderValue, StatusCode};
use bytes::Bytes;
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::json;

use super::extract::{Caller, OwnSandbox};
use crate::failure::{Failure, Outcome, UnknownFields, parse};
use crate::notes::Notes;

const REFERENCE: &str = "${e2b.";
const MAX_ENTRIES: usize = 1024;
/// This is for a host and a header's name. E2B allows 128 and 64.
const MAX_NAME: usize = 512;
/// E2B allows 2 KiB.
const MAX_HEADER_VALUE: usize = 16 << 10;
const MAX_HEADERS: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    rules: Option<BTreeMap<String, Vec<HostRule>>>,
    allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    expose_localhost_ports: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HostRule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

/// Returns the names, and the addresses.
fn split_entries(entries: &[String]) -> Outcome<(Vec<String>, Vec<IpNet>)> {
    let mut names = Vec::new();
    let mut nets = Vec::new();
    for entry in entries {
        match entry.parse::<IpNet>().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)) {
            Ok(net) => nets.push(net.trunc()),
            Err(_) if entry == "*" || host_name(entry.strip_prefix("*.").unwrap_or(entry)).is_some() => {
                names.push(entry.clone())
            }
            Err(_) => {
                return Err(Failure::invalid(format_args!("{entry:?} is not a name, an address or a CIDR")));
            }
        }
    }
    Ok((names, nets))
}

/// Returns what is left of `net` without the `holes`.
fn without(net: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    if holes.iter().any(|hole| hole.contains(&net)) {
        return Vec::new();
    }
    let inside: Vec<_> = holes.iter().copied().filter(|hole| net.contains(hole)).collect();
    match net.subnets(net.prefix_len() + 1) {
        Ok(halves) if !inside.is_empty() => halves.flat_map(|half| without(half, &inside)).collect(),
        _ => vec![net],
    }
}

fn translate(allow_out: &[String], deny_out: &[String], allows_internet: bool) -> Outcome<Rules> {
    let (allowed_names, allowed_nets) = split_entries(allow_out)?;
    let (mut deny, denied_nets) = split_entries(deny_out)?;
    let on_every_port =
        allowed_names.iter().cloned().chain(allowed_nets.iter().map(|net| format!("[{net}]")));
    let mut allow: Vec<_> = on_every_port.map(|hosts| format!("{hosts}:*")).collect();
    let denies_all = deny_out.iter().any(|entry| entry == "*") || denied_nets.contains(&IpNet::default());
    if !allows_internet || denies_all {
        return Ok(Rules { allow, ..Rules::default() });
    }
    allow.insert(0, "*:*".into());
    deny.retain(|name| !allowed_names.contains(name));
    deny.extend(
        denied_nets.into_iter().flat_map(|net| without(net, &allowed_nets)).map(|net| format!("[{net}]")),
    );
    Ok(Rules { allow, deny, ..Rules::default() })
}

fn filling(value: &str) -> Outcome<Filling> {
    let Some((before, rest)) = value.split_once(REFERENCE) else { return Ok(Filling::Text(value.into())) };
    let named = rest.strip_prefix("secrets.").and_then(|rest| rest.split_once('}'));
    let (name, after) =
        named.ok_or_else(|| Failure::unsupported("references other than ${e2b.secrets.NAME}"))?;
    if after.contains(REFERENCE) {
        return Err(Failure::unsupported("a second reference in one header"));
    }
    Ok(Filling::Secret { before: before.into(), name: name.to_ascii_lowercase(), after: after.into() })
}

impl Network {
    pub fn note_ingress(&self, notes: &mut Notes) -> Outcome<()> {
        if self.expose_localhost_ports == Some(false) {
            return Err(Failure::unsupported("exposeLocalhostPorts: false"));
        }
        if self
            .mask_request_host
            .as_deref()
            .is_some_and(|host| host.len() > MAX_NAME || HeaderValue::from_str(host).is_err())
        {
            return Err(Failure::invalid("maskRequestHost is not a host"));
        }
        notes.is_public = self.allow_public_traffic.unwrap_or(notes.is_public);
        notes.masked_host = self.mask_request_host.clone().or(notes.masked_host.take());
        Ok(())
    }

    /// This comes before any value is sealed, which is costly.
    fn check_header_rules(&self) -> Outcome<()> {
        let hosts = || self.rules.iter().flatten();
        let rules = || hosts().flat_map(|(_, rules)| rules).flat_map(|rule| &rule.transform);
        let headers = || rules().flat_map(|transform| &transform.headers);
        if hosts().count().max(headers().count()) > MAX_HEADERS {
            return Err(Failure::invalid(format_args!(
                "give up to {MAX_HEADERS} hosts and headers in rules"
            )));
        }
        if hosts().any(|(host, _)| host.len() > MAX_NAME)
            || headers().any(|(name, value)| name.len() > MAX_NAME || value.len() > MAX_HEADER_VALUE)
        {
            return Err(Failure::invalid(format_args!(
                "in rules, give hosts and headers' names of up to {MAX_NAME} bytes, and values of up to 16 KiB"
            )));
        }
        Ok(())
    }

    pub fn egress(
        &self,
        tenant: &Tenant,
        allows_internet: Option<bool>,
        notes: &mut Notes,
    ) -> Outcome<Rules> {
        self.unknown.refuse()?;
        self.check_header_rules()?;
        let allow_out = self.allow_out.as_deref().unwrap_or_default();
        let deny_out = self.deny_out.as_deref().unwrap_or_default();
        if allow_out.len() + deny_out.len() > MAX_ENTRIES {
            return Err(Failure::invalid(format_args!(
                "give up to {MAX_ENTRIES} entries in allowOut and denyOut"
            )));
        }
        notes.allows_internet = allows_internet.or(self.allow_internet_access);
        let mut egress = translate(allow_out, deny_out, notes.allows_internet.unwrap_or(true))?;

        let mut shown = BTreeMap::new();
        for (host, rules) in self.rules.iter().flatten() {
            let mut headers = BTreeMap::new();
            // Of two for one header, the gateway sets the first, and E2B the last.
            for (name, value) in
                rules.iter().rev().flat_map(|rule| &rule.transform).flat_map(|transform| &transform.headers)
            {
                egress
                    .headers
                    .push(tenant.header_rule(host, name, filling(value)?).map_err(Failure::invalid)?);
                headers.entry(name).or_insert(if value.contains(REFERENCE) { value } else { "***" });
            }
            if headers.is_empty() {
                egress
                    .headers
                    .push(tenant.header_rule(host, "", Filling::Nothing).map_err(Failure::invalid)?);
            }
            shown.insert(host, json!([{"transform": {"headers": headers}}]));
        }
        tenant.check_rules(&egress)?;
        let given = [
            ("allowOut", json!(self.allow_out)),
            ("denyOut", json!(self.deny_out)),
            ("rules", json!(self.rules.as_ref().map(|_| shown))),
        ];
        notes.network = given
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name.into(), value))
            .collect();
        Ok(egress)
    }
}

pub async fn replace(
    Extension(tenant): Caller,
    OwnSandbox(sandbox): OwnSandbox,
    body: Bytes,
) -> Outcome<StatusCode> {
    let network = parse::<Network>(&body)?;
    let record = sandbox.view().record;
    tenant.check_config()?;
    let mut notes = Notes::of(&record);
    network.note_ingress(&mut notes)?;
    let rules = network.egress(&tenant, None, &mut notes)?;
    sandbox.request(Request::ReplaceNetwork { rules, notes: notes.to_value() }).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(allow: &[&str], deny: &[&str], internet: bool) -> (Vec<String>, Vec<String>) {
        let owned = |list: &[&str]| list.iter().map(|entry| entry.to_string()).collect::<Vec<_>>();
        translate(&owned(allow), &owned(deny), internet).map(|rules| (rules.allow, rules.deny)).unwrap()
    }

    #[test]
    fn denying_everything_leaves_only_what_is_allowed() {
        let only = (vec!["a.test:*".into(), "[192.0.2.1/32]:*".into()], Vec::new());
        assert_eq!(translated(&["a.test", "192.0.2.1"], &["0.0.0.0/0"], true), only);
        assert_eq!(translated(&["a.test", "192.0.2.1"], &[], false), only);
    }

    #[test]
    fn an_allowance_cuts_a_hole_in_a_denial() {
        let (allow, deny) = translated(&["192.0.2.64/26"], &["192.0.2.0/24"], true);
        assert_eq!(
            (allow[0].as_str(), deny),
            ("*:*", vec!["[192.0.2.0/26]".into(), "[192.0.2.128/25]".into()])
        );
    }

    #[test]
    fn an_entry_is_never_read_as_one_of_the_gateways_own_forms() {
        for entry in ["@profile", "GET a.test", "a.test/x", ""] {
            assert!(translate(&[entry.into()], &[], true).is_err(), "{entry}");
        }
    }
}
