//! The tree that a sandbox is in.
//!
//! Under a sandbox are its checkpoints, and the forks that were made of it as it stood. Under a checkpoint are
//! the forks that were made of that. So a long run of checkpoints is a list, and only a fork goes deeper.

use std::collections::{HashMap, HashSet};

use crate::records::{SandboxRecord, SnapshotRecord};

#[derive(Clone, Copy)]
pub enum Node<'a> {
    Sandbox(&'a SandboxRecord),
    Checkpoint(&'a SnapshotRecord),
    /// The id of a sandbox that is gone, though its checkpoints or forks are not.
    Removed(&'a str),
}

#[derive(Clone, Copy, Debug)]
struct Edge<'a> {
    parent: Option<&'a str>,
    created_ms: u64,
    name: &'a str,
}

/// Returns each node with its depth, parents first and then oldest first.
pub fn tree<'a>(
    sandbox: &'a str,
    sandboxes: &'a [SandboxRecord],
    checkpoints: &[&'a SnapshotRecord],
) -> Vec<(usize, Node<'a>)> {
    let mut nodes = HashMap::new();
    let mut edges = HashMap::new();
    let mut oldest_first = checkpoints.to_vec();
    oldest_first.sort_by_key(|checkpoint| checkpoint.created_ms);
    let mut first_of = HashMap::new();
    for checkpoint in oldest_first {
        let SnapshotRecord { id, sandbox, created_ms, .. } = checkpoint;
        nodes.insert(id.as_str(), Node::Checkpoint(checkpoint));
        edges.insert(id.as_str(), Edge { parent: Some(sandbox), created_ms: *created_ms, name: "" });
        first_of.entry(sandbox.as_str()).or_insert(checkpoint);
    }
    let existing = |id: &'a Option<String>| id.as_deref().filter(|id| nodes.contains_key(id));
    // This serves for a sandbox that is gone, and for a fork whose record is from before `forked_from`.
    for (&id, first) in &first_of {
        edges.entry(id).or_insert(Edge {
            parent: existing(&first.parent),
            created_ms: first.created_ms,
            name: "",
        });
    }
    for record in sandboxes {
        let parent = match (&record.forked_from, first_of.get(record.id.as_str())) {
            (Some(source), _) => existing(&source.checkpoint).or(Some(&source.sandbox)),
            _ if record.rolled_back_to.is_some() => None,
            (None, Some(first)) => existing(&first.parent),
            (None, None) => existing(&record.parent),
        };
        edges.insert(&record.id, Edge { parent, created_ms: record.created_ms, name: &record.name });
    }
    nodes.extend(sandboxes.iter().map(|record| (record.id.as_str(), Node::Sandbox(record))));
    let node = |id| nodes.get(id).copied().unwrap_or(Node::Removed(id));
    walk(sandbox, &edges).into_iter().map(|(depth, id)| (depth, node(id))).collect()
}

/// An imported checkpoint may name any sandbox and parent, so the edges can form a circle.
fn walk<'a>(start: &'a str, edges: &HashMap<&'a str, Edge<'a>>) -> Vec<(usize, &'a str)> {
    let mut root = start;
    let mut seen = HashSet::from([root]);
    while let Some(parent) = edges.get(root).and_then(|edge| edge.parent).filter(|&id| seen.insert(id)) {
        root = parent;
    }
    let mut children: HashMap<&str, Vec<_>> = HashMap::new();
    for (&id, edge) in edges.iter().filter(|&(&id, _)| id != root) {
        if let Some(parent) = edge.parent {
            // Forks of one request may share a millisecond, and `try-9` comes before `try-10`.
            children.entry(parent).or_default().push((edge.created_ms, edge.name.len(), edge.name, id));
        }
    }
    let mut order = Vec::new();
    let mut stack = vec![(0, root)];
    while let Some((depth, id)) = stack.pop() {
        order.push((depth, id));
        let mut below = children.remove(id).unwrap_or_default();
        below.sort_unstable();
        stack.extend(below.into_iter().rev().map(|(.., child)| (depth + 1, child)));
    }
    order
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use crate::fixtures;
    use crate::lineage::{Edge, Node, tree, walk};
    use crate::records::{ForkedFrom, SandboxRecord, SnapshotRecord};

    #[test]
    fn forks_hang_under_what_is_left_of_their_source() {
        let sandbox = |id: &str, created_ms, source: Option<(&str, Option<&str>)>| SandboxRecord {
            id: id.into(),
            created_ms,
            parent: (id == "released").then(|| "c2".into()),
            forked_from: source.map(|(sandbox, checkpoint)| ForkedFrom {
                sandbox: sandbox.into(),
                checkpoint: checkpoint.map(String::from),
            }),
            ..fixtures::record("sandbox")
        };
        let checkpoint = |id: &str, created_ms, sandbox: &str, parent: Option<&str>| SnapshotRecord {
            id: id.into(),
            created_ms,
            sandbox: sandbox.into(),
            parent: parent.map(String::from),
            ..fixtures::record("snapshot")
        };
        let sandboxes = [
            sandbox("root", 0, None),
            sandbox("stranger", 0, None),
            sandbox("live", 2, Some(("root", None))),
            sandbox("of-c1", 4, Some(("root", Some("c1")))),
            sandbox("of-pruned", 5, Some(("root", Some("pruned")))),
            sandbox("released", 6, None),
        ];
        let checkpoints = [
            &checkpoint("c1", 1, "root", None),
            &checkpoint("c2", 3, "root", Some("c1")),
            &checkpoint("c3", 7, "gone", Some("c2")),
        ];
        let show = |(depth, node)| match node {
            Node::Sandbox(record) => format!("{depth}:{}", record.id),
            Node::Checkpoint(record) => format!("{depth}:{}", record.id),
            Node::Removed(id) => format!("{depth}:({id})"),
        };
        let shown: Vec<_> = tree("of-c1", &sandboxes, &checkpoints).into_iter().map(show).collect();
        assert_eq!(shown.join(" "), "0:root 1:c1 2:of-c1 1:live 1:c2 2:released 2:(gone) 3:c3 1:of-pruned");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_edges_give_a_tree_that_holds_the_start(
            parents in prop::collection::vec(prop::option::of(0..12usize), 10),
            start in 0..12usize,
        ) {
            let ids: Vec<String> = (0..12).map(|id| id.to_string()).collect();
            let edge = |parent: &Option<usize>| Edge { parent: parent.map(|at| ids[at].as_str()), created_ms: 0, name: "" };
            let edges: HashMap<_, _> = ids.iter().map(String::as_str).zip(parents.iter().map(edge)).collect();
            let order = walk(&ids[start], &edges);
            let distinct: HashSet<_> = order.iter().map(|&(_, id)| id).collect();
            prop_assert!(distinct.len() == order.len() && distinct.contains(ids[start].as_str()));
            for (at, &(depth, id)) in order.iter().enumerate().skip(1) {
                let above = order[..at].iter().rfind(|(other, _)| *other < depth).unwrap();
                prop_assert_eq!((above.0 + 1, Some(above.1)), (depth, edges[id].parent));
            }
        }
    }
}
