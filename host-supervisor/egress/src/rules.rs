//! A sandbox's egress rules, as they are stored.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::secrets::{self, SecretRecord, services};

/// These say what a sandbox may reach, in its owner's own words.
///
/// Newer fields are left out when empty, since a template's snapshot is found by a hash of its rules.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub secrets: Vec<String>,
    /// These set headers. Unlike secrets, they allow nothing by themselves.
    #[serde(default)]
    pub headers: Vec<SecretRecord>,
    /// A request that matches one of these waits for the request hook. They allow nothing by themselves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checkpoint_on: Vec<String>,
    /// A connection that no rule covers waits for an answer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ask: bool,
    /// The gateway fills this in: the service of each secret that had one when it was granted.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub services: BTreeMap<String, String>,
    /// The gateway fills this in: what each built-in profile meant when a rule named it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub profiles: BTreeMap<String, Profile>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub rules: Vec<String>,
    /// These point the guest's tool at the host's mirror.
    pub variables: BTreeMap<String, String>,
}

/// A change to a sandbox's rules.
pub enum RulesUpdate {
    /// Each list that is not empty replaces the sandbox's. With `clear`, so do the empty ones.
    Set { rules: Rules, clear: bool },
    /// Each list is added to the sandbox's.
    Add(Rules),
}

impl Rules {
    pub(crate) fn count(&self) -> usize {
        self.allow.len()
            + self.deny.len()
            + self.secrets.len()
            + self.headers.len()
            + self.checkpoint_on.len()
    }

    /// Returns the names of the profiles that the rules use.
    pub(crate) fn profile_names(&self) -> impl Iterator<Item = &str> {
        self.allow
            .iter()
            .chain(&self.deny)
            .chain(&self.checkpoint_on)
            .filter_map(|rule| rule.strip_prefix('@'))
    }

    /// Returns `NAME=VALUE` for each secret's placeholder, and for each allowed profile's mirror.
    pub fn placeholders(&self) -> impl Iterator<Item = String> {
        let profiles = self.allow.iter().filter_map(|rule| self.profiles.get(rule.strip_prefix('@')?));
        let mut variables: BTreeMap<&str, String> = profiles
            .flat_map(|profile| &profile.variables)
            .map(|(name, value)| (name.as_str(), value.clone()))
            .collect();
        // Of two secrets for one service the first wins, as it does in a request.
        for name in self.secrets.iter().rev() {
            let service = self.services.get(name).and_then(|service| services::find(service).ok());
            let usual = service.into_iter().flat_map(|service| service.variables);
            variables.extend(usual.map(|&variable| (variable, secrets::placeholder(name))));
        }
        variables.extend(self.secrets.iter().map(|name| (name.as_str(), secrets::placeholder(name))));
        variables.into_iter().map(|(name, value)| format!("{name}={value}"))
    }

    pub(crate) fn updated(&self, given: Self, clear: bool, add: bool) -> Self {
        let mut rules = self.clone();
        for (list, given) in [
            (&mut rules.allow, given.allow),
            (&mut rules.deny, given.deny),
            (&mut rules.secrets, given.secrets.clone()),
            (&mut rules.checkpoint_on, given.checkpoint_on),
        ] {
            if add {
                for text in given {
                    if !list.contains(&text) {
                        list.push(text);
                    }
                }
            } else if clear || !given.is_empty() {
                *list = given;
            }
        }
        rules.headers.retain(|_| !clear);
        rules.ask = given.ask || rules.ask && !clear;
        rules.services.retain(|name, _| rules.secrets.contains(name) && !given.secrets.contains(name));
        rules.services.extend(given.services);
        let mut profiles = std::mem::take(&mut rules.profiles);
        profiles.extend(given.profiles);
        profiles.retain(|name, _| rules.profile_names().any(|used| used == name));
        Self { profiles, ..rules }
    }
}

#[test]
fn variables_follow_the_grants_and_the_profiles() {
    let list = |words: &str| words.split_whitespace().map(String::from).collect::<Vec<_>>();
    let variables = |rules: &Rules| rules.placeholders().collect::<Vec<_>>().join(" ");
    let npm = Profile { rules: Vec::new(), variables: [("MIRROR".into(), "m".into())].into() };
    let rules = Rules {
        allow: list("@npm"),
        secrets: list("A B"),
        services: ["A", "B"].map(|name| (name.into(), "openai".into())).into(),
        profiles: [("npm".into(), npm)].into(),
        ..Rules::default()
    };
    let all = "A=airlock-secret-A B=airlock-secret-B MIRROR=m OPENAI_API_KEY=airlock-secret-A";
    let more = Rules { allow: list("a.test @npm a.test"), ..Rules::default() };
    let added = rules.updated(more, false, true);
    assert_eq!((variables(&added).as_str(), &added.allow), (all, &list("@npm a.test")));
    let other = Rules { allow: list("a.test"), secrets: list("B"), ..Rules::default() };
    assert_eq!(variables(&rules.updated(other, false, false)), "B=airlock-secret-B");
    assert_eq!(rules.updated(Rules::default(), true, false), Rules::default());
}
