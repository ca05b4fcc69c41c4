//! What each node says of itself, and which of them a sandbox should go to.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use airlock_core::cluster::Requirements;
use airlock_core::mounts::Location;
use airlock_vmm::{Machine, VmmVersion};
use serde::{Deserialize, Serialize};

/// Guests' CPUs are idle most of the time.
const GUEST_CPUS_PER_HOST_CPU: f64 = 4.0;
/// What these are worth, as parts of a whole node's load.
const WARM_BONUS: f64 = 0.25;
const CACHED_BONUS: f64 = 0.1;
const LOCAL_BONUS: f64 = 0.05;

/// It holds nothing that changes with each create, so that a create need not write it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub identity: String,
    pub address: SocketAddr,
    /// What runs its sandboxes. This is set only while it serves.
    pub build: Option<VmmVersion>,
    /// It has a binary of each of these releases of Firecracker.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub releases: BTreeSet<String>,
    pub cpus: usize,
    pub memory_limit: u64,
    pub is_draining: bool,
    /// Its disk or its memory is full.
    pub is_full: bool,
    /// The templates that it has a pool of, and those whose images it has.
    pub warm: BTreeSet<String>,
    pub cached: BTreeSet<String>,
    /// Its `cluster.bucket.encrypt`. A node that can't read encrypted objects has none.
    #[serde(default)]
    pub encrypt: Option<bool>,
    /// It has a `cluster.volumes`.
    #[serde(default)]
    pub shares_volumes: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub sandboxes: u64,
    pub running: u64,
    pub cpus: u64,
    pub memory: u64,
}

impl Load {
    pub fn add(&mut self, machine: Machine, is_running: bool) {
        self.sandboxes += 1;
        if is_running {
            self.running += 1;
            self.cpus += u64::from(machine.cpus);
            self.memory += machine.memory_bytes;
        }
    }
}

impl Node {
    pub fn fits(&self, load: Load, needs: &Requirements) -> bool {
        let can_load = |own: &VmmVersion, saved: &VmmVersion| {
            own.check_machine(saved).is_ok()
                && (own.reads_format_of(saved) || self.releases.contains(saved.release()))
        };
        let is_able =
            self.build.as_ref().is_some_and(|own| needs.vmm.is_none_or(|saved| can_load(own, saved)));
        let has_volume = |location: &&Location| match location {
            Location::Home => false,
            Location::Node(node) => *node == self.name,
            Location::Shared => self.shares_volumes,
        };
        is_able
            && needs.volumes.iter().all(has_volume)
            && !self.is_draining
            && !self.is_full
            && load.memory + needs.machine.memory_bytes <= self.memory_limit
    }

    fn score(&self, load: Load, needs: &Requirements, this_node: &str) -> f64 {
        let bonus = |has: bool, worth: f64| if has { worth } else { 0.0 };
        bonus(self.warm.contains(needs.template), WARM_BONUS)
            + bonus(self.cached.contains(needs.template), CACHED_BONUS)
            + bonus(self.name == this_node, LOCAL_BONUS)
            - load.memory as f64 / self.memory_limit as f64
            - load.cpus as f64 / (GUEST_CPUS_PER_HOST_CPU * self.cpus as f64)
    }
}

/// Picks a node for each of `count` sandboxes, or for as many as fit.
pub fn choose(
    nodes: &[Node],
    mut loads: BTreeMap<String, Load>,
    needs: &Requirements,
    this_node: &str,
    count: usize,
) -> Vec<Node> {
    let next = || {
        let load = |node: &Node| loads.get(&node.name).copied().unwrap_or_default();
        let score = |node: &Node| node.score(load(node), needs, this_node);
        let best = nodes
            .iter()
            .filter(|node| node.fits(load(node), needs))
            .max_by(|a, b| score(a).total_cmp(&score(b)))?;
        loads.entry(best.name.clone()).or_default().add(needs.machine, true);
        Some(best.clone())
    };
    std::iter::from_fn(next).take(count).collect()
}

#[test]
fn warmth_draws_sandboxes_until_load_outweighs_it() {
    use airlock_common::units::GIB;
    let build = |cpu: &str| -> VmmVersion {
        serde_json::from_value(
            serde_json::json!({"backend": "qemu", "version": "1", "cpu": cpu, "devices": 1}),
        )
        .unwrap()
    };
    let node = |name: &str| Node {
        name: name.into(),
        identity: String::new(),
        address: ([127, 0, 0, 1], 1).into(),
        build: Some(build("x")),
        releases: BTreeSet::new(),
        cpus: 2,
        memory_limit: 64 * GIB,
        is_draining: false,
        is_full: false,
        warm: BTreeSet::new(),
        cached: BTreeSet::new(),
        encrypt: None,
        shares_volumes: false,
    };
    let saved = build("x");
    let machine = Machine::new(1, GIB, 0).unwrap();
    let chosen_for = |nodes: &[Node], count, volume: Option<Location>| {
        let needs =
            Requirements { template: "app", machine, vmm: Some(&saved), volumes: volume.iter().collect() };
        choose(nodes, BTreeMap::new(), &needs, "a", count)
            .into_iter()
            .map(|node| node.name)
            .collect::<String>()
    };
    let chosen = |nodes: &[Node], count| chosen_for(nodes, count, None);
    let nodes = [node("a"), node("b"), Node { shares_volumes: true, ..node("c") }];
    let places = [Location::Node("b".into()), Location::Shared, Location::Home];
    assert_eq!(places.map(|location| chosen_for(&nodes, 2, Some(location))), ["bb", "cc", ""]);
    let has_it = || BTreeSet::from(["app".to_owned()]);
    assert_eq!(chosen(&[node("a"), node("b")], 4), "abab");
    assert_eq!(chosen(&[node("a"), Node { cached: has_it(), ..node("b") }], 2), "ba");
    assert_eq!(chosen(&[node("a"), Node { warm: has_it(), cached: has_it(), ..node("b") }], 4), "bbba");
    let unfit = [
        Node { is_draining: true, ..node("a") },
        Node { is_full: true, ..node("b") },
        Node { build: Some(build("y")), ..node("c") },
        Node { build: None, ..node("d") },
        Node { memory_limit: 2 * GIB, ..node("e") },
    ];
    assert_eq!(chosen(&unfit, 5), "ee");
}
