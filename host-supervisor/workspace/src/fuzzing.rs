//! A guest that says whatever it is told to, for the fuzz target and the tests of hostile trees.

use std::cell::RefCell;
use std::collections::BTreeMap;

use airlock_common::error::Result;
use airlock_protocol::guest::WorkspaceEntry;
use prost::Message;

use crate::ignores::{Filters, Ignores};
use crate::paths::{self, as_path};
use crate::select::{Entries, Selection, scan};
use crate::store::{Entry, FILE, LINK, Tree};

/// Has the guest give each reply in turn. Returns the changes that were taken, once it has checked that they are safe.
fn take(replies: Vec<Vec<WorkspaceEntry>>) -> Result<BTreeMap<Vec<u8>, Option<Vec<u8>>>> {
    let replies = RefCell::new(replies.into_iter());
    let guest = |_, _| -> Result<Entries<'_>> {
        Ok(Box::new(replies.borrow_mut().next().unwrap_or_default().into_iter().map(Ok)))
    };
    let base = Tree([(b"a/sent".into(), Entry { mode: FILE, blob: String::new() })].into());
    let (name, scanned) = scan(&guest)?;
    let mut taken = BTreeMap::new();
    Selection::new(&base, Ignores::new(&Filters::default())?, !name.is_empty()).run(&guest, scanned, |path, update| {
        let is_plain = |part| matches!(part, std::path::Component::Normal(name) if !name.eq_ignore_ascii_case(".git"));
        assert!(!path.is_empty() && as_path(path).components().all(is_plain));
        assert!(update.is_some() || base.has_file(path));
        if let Some((LINK, target)) = update {
            let ups = paths::names(target).filter(|name| name == b"..").count();
            assert!(!target.starts_with(b"/") && ups < paths::names(path).count());
        }
        taken.insert(path.into(), update.map(|(_, contents)| contents.into()));
    })?;
    Ok(taken)
}

/// The input is entries, and one with the mode 1 ends a reply.
pub fn report(mut input: &[u8]) {
    let entries: Vec<_> =
        std::iter::from_fn(|| WorkspaceEntry::decode_length_delimited(&mut input).ok()).collect();
    let _ = take(entries.split(|entry| entry.mode == 1).map(Vec::from).collect());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const FOLDER: u32 = 0o40755;

    fn entry(path: &str, mode: u32, data: &str) -> WorkspaceEntry {
        WorkspaceEntry { path: path.into(), mode, size: data.len() as u64, data: data.into() }
    }

    fn scanned(entries: &[WorkspaceEntry]) -> Vec<WorkspaceEntry> {
        [&[entry("", 0, "base")], entries].concat()
    }

    #[test]
    fn a_guest_can_send_only_what_was_asked_for() {
        let file = || entry("f", FILE, "text");
        let reading = |reply: Vec<WorkspaceEntry>| take(vec![scanned(&[file()]), reply]);
        assert_eq!(reading(vec![file()]).unwrap()[&b"f"[..]], Some(b"text".to_vec()));
        assert!(reading(vec![entry(".git/hooks/pre-commit", FILE, "text")]).is_err());
        assert!(reading(vec![file(), file()]).is_err());
        assert!(reading(vec![]).is_err());
        assert!(reading(vec![WorkspaceEntry { size: 1, ..file() }]).is_err());
        assert!(reading(vec![WorkspaceEntry { size: 5, ..file() }, entry("", 0, "")]).is_err());
        assert!(
            reading(vec![WorkspaceEntry { size: 1 << 40, ..file() }])
                .unwrap_err()
                .to_string()
                .contains("grew")
        );
        assert!(take(vec![scanned(&[entry("d", FOLDER, "")]), vec![entry("d", FOLDER, "")]]).is_err());
    }

    #[test]
    fn a_flood_of_files_or_of_folders_ends() {
        let flood = scanned(&vec![entry("..", FILE, ""); 500_001]);
        assert!(take(vec![flood]).unwrap_err().to_string().contains("add it to .gitignore"));
        let deeper = (2..500).map(|depth| vec![entry(&vec!["d"; depth].join("/"), FOLDER, "")]);
        assert!(
            take([scanned(&[entry("d", FOLDER, "")])].into_iter().chain(deeper).collect())
                .unwrap()
                .is_empty()
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..Default::default() })]

        #[test]
        fn whatever_is_taken_is_safe(
            path in "(a|\\.\\.|\\.git|\\.GIT|sent|\\.|)(/(a|\\.\\.|\\.git|sent|)){0,3}",
            mode in prop::sample::select(vec![0, FILE, LINK, LINK, FOLDER, 0o104755, 0o10644]),
            data in "/?(a|\\.\\.|\\.git)(/(a|\\.\\.)){0,3}",
        ) {
            let file = entry(&path, mode, &data);
            let replies = [scanned(std::slice::from_ref(&file)), vec![entry("", 1, "")], vec![file]].concat();
            report(&replies.iter().flat_map(Message::encode_length_delimited_to_vec).collect::<Vec<_>>());
        }
    }
}
