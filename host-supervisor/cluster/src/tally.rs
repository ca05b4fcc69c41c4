//! Running sums of what etcd's keys hold for each owner, so that no request scans the records.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use airlock_core::account::{Resource, Usage};
use airlock_core::mounts::VolumeRecord;
use airlock_core::records::{SandboxRecord, Setup, SnapshotRecord, TemplateRecord};
use airlock_core::store::Record;
use airlock_egress::SecretRecord;
use serde::Deserialize;
use serde::de::IgnoredAny;

/// Returns the key under which a node publishes what only it can see of an owner's use.
pub fn usage_key(node: &str, owner: &str) -> String {
    format!("usage/{node}/{owner}")
}

/// Resources go by name, so that a node can skip those it doesn't know.
pub fn usage_to_json(usage: Usage) -> String {
    let used = Resource::ALL.into_iter().filter(|&resource| usage[resource] > 0);
    serde_json::json!(used.map(|resource| (resource.name(), usage[resource])).collect::<BTreeMap<_, _>>())
        .to_string()
}

/// The sums are kept apart by who else counts them, and by when they count. The text is a node's name.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Part {
    /// Snapshots, templates, secrets, volumes, and the bytes of all records.
    Stored,
    /// What sandboxes hold in any state.
    Sandboxes(String),
    /// What they hold besides while they run, which counts only while their node has its lease.
    Running(String),
    Published(String),
}

/// What one key adds to its owner's use.
pub struct Share {
    owner: String,
    parts: Vec<(Part, Usage)>,
    idempotency_key: Option<String>,
    /// A template's image and its bytes, which count once however many templates have it.
    image: Option<(String, u64)>,
}

/// The fields that count, of any record but a sandbox's.
#[derive(Deserialize)]
struct Stored {
    owner: String,
    bytes: Option<u64>,
    setup: Option<Setup>,
    image: Option<String>,
    image_bytes: Option<u64>,
    build: Option<String>,
    build_env: Option<IgnoredAny>,
}

fn only(resource: Resource, amount: u64) -> Usage {
    Usage::default().with(resource, amount)
}

fn add(sum: Usage, more: Usage) -> Usage {
    sum.replacing(Usage::default(), more)
}

impl Share {
    /// `sandbox` is the value as parsed, if it is a sandbox's record.
    pub fn of(key: &str, json: &str, sandbox: Option<&SandboxRecord>) -> Option<Self> {
        if let Some(sandbox) = sandbox {
            return Self::of_sandbox(sandbox, json);
        }
        match key.splitn(3, '/').collect::<Vec<_>>()[..] {
            ["usage", node, owner] => {
                let amounts: HashMap<String, u64> = serde_json::from_str(json).ok()?;
                let usage = Resource::ALL.into_iter().fold(Usage::default(), |usage, resource| {
                    usage.with(resource, amounts.get(resource.name()).copied().unwrap_or(0))
                });
                Some(Self::new(owner.into(), vec![(Part::Published(node.into()), usage)]))
            }
            ["records", kind, _] => Self::of_stored(kind, json),
            _ => None,
        }
    }

    fn new(owner: String, parts: Vec<(Part, Usage)>) -> Self {
        Self { owner, parts, idempotency_key: None, image: None }
    }

    fn of_sandbox(sandbox: &SandboxRecord, json: &str) -> Option<Self> {
        let node = sandbox.node()?;
        let usage = Usage::of(sandbox.setup.machine, sandbox.is_running());
        let at_rest = usage.with(Resource::Cpus, 0).with(Resource::Memory, 0);
        let parts = vec![
            (Part::Stored, only(Resource::Records, json.len() as u64)),
            (Part::Sandboxes(node.into()), at_rest),
            (Part::Running(node.into()), usage.replacing(at_rest, Usage::default())),
        ];
        let idempotency_key = sandbox.idempotency_key().map(String::from);
        Some(Self { idempotency_key, ..Self::new(sandbox.owner.clone(), parts) })
    }

    fn of_stored(kind: &str, json: &str) -> Option<Self> {
        let record: Stored = serde_json::from_str(json).ok()?;
        let usage = match kind {
            SnapshotRecord::KIND => {
                let bytes = record.bytes.or(record.setup.map(|setup| setup.machine.memory_bytes));
                only(Resource::Snapshots, 1).with(Resource::Storage, bytes.unwrap_or(0))
            }
            TemplateRecord::KIND => {
                // An SDK's build has a temporary name until it is done.
                let is_temporary = record.build_env.is_some() && record.build.is_none_or(|id| id.is_empty());
                only(Resource::Templates, (!is_temporary).into())
            }
            SecretRecord::KIND => only(Resource::Secrets, 1),
            VolumeRecord::KIND => only(Resource::Storage, record.bytes.unwrap_or(0)),
            _ => Usage::default(),
        };
        let parts = vec![(Part::Stored, usage.with(Resource::Records, json.len() as u64))];
        Some(Self { image: record.image.zip(record.image_bytes), ..Self::new(record.owner, parts) })
    }

    fn total(&self) -> Usage {
        self.parts.iter().map(|(_, usage)| *usage).fold(Usage::default(), add)
    }
}

#[derive(Default)]
pub struct Tally {
    shares: HashMap<String, Share>,
    sums: HashMap<String, HashMap<Part, Usage>>,
    /// The keys of sandboxes' records, by owner and idempotency key.
    made_under: HashMap<(String, String), BTreeSet<String>>,
    /// How many templates have each of an owner's images, and the bytes that were counted for it.
    images: HashMap<(String, String), (u64, u64)>,
    live_nodes: HashSet<String>,
}

impl Tally {
    /// Takes in a key's new value, or its deletion.
    pub fn set(&mut self, key: &str, json: Option<&str>, sandbox: Option<&SandboxRecord>) {
        if let Some(node) = key.strip_prefix("nodes/") {
            _ = if json.is_some() {
                self.live_nodes.insert(node.into())
            } else {
                self.live_nodes.remove(node)
            };
        }
        if let Some(old) = self.shares.remove(key) {
            self.count(key, &old, false);
        }
        if let Some(new) = json.and_then(|json| Share::of(key, json, sandbox)) {
            self.count(key, &new, true);
            self.shares.insert(key.into(), new);
        }
    }

    fn count(&mut self, key: &str, share: &Share, is_added: bool) {
        let none = Usage::default();
        let image = (Part::Stored, only(Resource::Storage, self.count_image(share, is_added)));
        let sums = self.sums.entry(share.owner.clone()).or_default();
        for (part, usage) in share.parts.iter().chain([&image]) {
            let sum = sums.remove(part).unwrap_or_default();
            let sum = if is_added { sum.replacing(none, *usage) } else { sum.replacing(*usage, none) };
            if sum != none {
                sums.insert(part.clone(), sum);
            }
        }
        if sums.is_empty() {
            self.sums.remove(&share.owner);
        }
        if let Some(idempotency_key) = &share.idempotency_key {
            let request = (share.owner.clone(), idempotency_key.clone());
            let mut keys = self.made_under.remove(&request).unwrap_or_default();
            _ = if is_added { keys.insert(key.into()) } else { keys.remove(key) };
            if !keys.is_empty() {
                self.made_under.insert(request, keys);
            }
        }
    }

    /// Returns the image's bytes if this is its first template or its last, and otherwise zero.
    fn count_image(&mut self, share: &Share, is_added: bool) -> u64 {
        let Some((image, bytes)) = &share.image else { return 0 };
        let image = (share.owner.clone(), image.clone());
        let (before, bytes) = self.images.remove(&image).unwrap_or((0, *bytes));
        let after = if is_added { before + 1 } else { before - 1 };
        if after > 0 {
            self.images.insert(image, (after, bytes));
        }
        if before.min(after) == 0 { bytes } else { 0 }
    }

    /// Returns the length of a record, or zero if there is none.
    pub fn size(&self, key: &str) -> u64 {
        self.shares.get(key).map_or(0, |share| share.total()[Resource::Records])
    }

    /// Adds up the parts of an owner's use that `counts` picks.
    pub fn sum(&self, owner: &str, counts: impl Fn(&Part) -> bool) -> Usage {
        let is_real = |part: &Part| !matches!(part, Part::Running(node) if !self.live_nodes.contains(node));
        let parts = self.sums.get(owner).into_iter().flatten();
        parts
            .filter(|(part, _)| is_real(part) && counts(part))
            .map(|(_, sum)| *sum)
            .fold(Usage::default(), add)
    }

    /// Returns what these new values would add. A record that exists adds no bytes, so that a pause is never
    /// refused. Nor does an image, which its node has counted since it was built.
    pub fn growth<'a>(&self, new: impl Iterator<Item = (&'a str, &'a Share)>) -> Usage {
        let mut growth = Usage::default();
        for (key, new) in new {
            let new = new.total();
            let old = self
                .shares
                .get(key)
                .map(|old| old.total().with(Resource::Records, u64::MAX).with(Resource::Storage, u64::MAX));
            for resource in Resource::ALL {
                growth[resource] += new[resource].saturating_sub(old.map_or(0, |old| old[resource]));
            }
        }
        growth
    }

    /// Returns the keys of the sandboxes that a request has made.
    pub fn made_under(&self, owner: &str, idempotency_key: &str) -> Vec<String> {
        self.made_under.get(&(owner.into(), idempotency_key.into())).into_iter().flatten().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use airlock_core::records::State;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sandbox_counts_once_wherever_it_is_and_as_paused_on_a_dead_node() {
        let running = SandboxRecord {
            owner: "team".into(),
            state: State::Running { vm: "v".into() },
            notes: json!({"idempotency_key": "k"}),
            ..crate::records::tests::sandbox()
        };
        let memory = running.setup.machine.memory_bytes;
        let held = |tally: &Tally| {
            let sum = tally.sum("team", |_| true);
            (sum[Resource::Sandboxes], sum[Resource::Memory])
        };
        let key = "records/sandbox/s";
        let mut tally = Tally::default();
        tally.set("nodes/a", Some("{}"), None);
        tally.set("nodes/b", Some("{}"), None);
        for node in ["a", "b"] {
            tally.set(key, Some("{}"), Some(&running.clone().moved_to(node)));
            assert_eq!(held(&tally), (1, memory));
        }
        assert_eq!(
            (tally.made_under("team", "k"), tally.made_under("other", "k")),
            (vec![key.into()], vec![])
        );
        tally.set("nodes/b", None, None);
        assert_eq!(held(&tally), (1, 0));
        tally.set(&usage_key("a", "team"), Some(&usage_to_json(only(Resource::Memory, 7))), None);
        assert_eq!(held(&tally), (1, 7));

        tally.set(key, None, None);
        tally.set(&usage_key("a", "team"), None, None);
        assert!(tally.shares.is_empty() && tally.sums.is_empty() && tally.made_under.is_empty());
    }

    #[test]
    fn tags_of_one_image_count_its_bytes_once() {
        let template = json!({"owner": "team", "image": "i", "image_bytes": 9, "build": "b"}).to_string();
        let mut tally = Tally::default();
        let mut set = |id: &str, json: Option<&str>| {
            tally.set(&format!("records/template/{id}"), json, None);
            let sum = tally.sum("team", |_| true);
            (sum[Resource::Templates], sum[Resource::Storage])
        };
        let steps = [set("a", Some(&template)), set("b", Some(&template)), set("a", None), set("b", None)];
        assert_eq!(steps, [(1, 9), (2, 9), (1, 9), (0, 0)]);
    }
}
