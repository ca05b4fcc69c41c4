use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use airlock_protocol::volume::request::Kind;
use airlock_protocol::volume::{Change, Empty, Make, Read, Remove, Rename, Reply, Request, Write};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use crate::files::{Options, Upload};
use crate::folder;
use crate::fuzzing::{READ_ONLY, Target, VOLUME, VOLUME_BYTES, WRITABLE};
use crate::journal::Journal;
use crate::tree::Tree;

const FILE: u32 = 0o100_644;
const FOLDER: u32 = 0o40_755;

fn target() -> (tempfile::TempDir, Target) {
    let top = tempfile::tempdir().unwrap();
    let target = Target::new(top.path());
    (top, target)
}

fn request(number: u64, mount: u64, path: &str, kind: Kind) -> Request {
    Request { number, mount, path: path.into(), id: 0, kind: Some(kind) }
}

fn make(mode: u32) -> Kind {
    Kind::Make(Make { mode, ..Make::default() })
}

fn append(data: &'static str) -> Kind {
    Kind::Write(Write { offset: None, data: data.into() })
}

fn rename(to: &str, flags: u32) -> Kind {
    Kind::Rename(Rename { to: to.into(), flags })
}

/// `TOP` stands for the folder that holds all the trees.
fn any_path() -> impl Strategy<Value = Vec<u8>> {
    let plain = prop::sample::select(vec!["a", "b", "c", "set-id", "out", "secret"]);
    let odd = prop::sample::select(vec!["..", "..", ".", "", "outside", "read-only", "usage", "TOP", "\0"]);
    let part = prop_oneof![3 => plain, 1 => odd];
    prop_oneof![3 => 1..2usize, 2 => 0..5usize]
        .prop_flat_map(move |len| prop::collection::vec(part.clone(), len))
        .prop_map(|parts| parts.join("/").into_bytes())
}

fn any_kind() -> impl Strategy<Value = Kind> {
    let size = || prop_oneof![4 => 0..300_000u64, 1 => any::<u64>()];
    let mode =
        || (0..16u32, prop_oneof![Just(0o777), Just(0o7777)]).prop_map(|(kind, bits)| kind << 12 | bits);
    let usual_mode = prop::sample::select(vec![FILE, FOLDER, 0o120_777]);
    prop_oneof![
        Just(Kind::Stat(Empty {})),
        Just(Kind::ReadLink(Empty {})),
        Just(Kind::Sync(Empty {})),
        prop_oneof![Just(0), any::<u64>()].prop_map(Kind::List),
        (prop_oneof![Just(0), size()], size())
            .prop_map(|(offset, length)| Kind::Read(Read { offset, length: length as u32 })),
        (prop::option::of(size()), 0..70_000usize)
            .prop_map(|(offset, len)| Kind::Write(Write { offset, data: vec![7; len].into() })),
        (prop::option::of(size()), prop::option::of(mode()), any::<[Option<u32>; 2]>(), any::<Option<i64>>())
            .prop_map(|(size, mode, [uid, gid], modified_nanos)| Kind::Change(Change {
                size,
                mode,
                uid,
                gid,
                modified_nanos,
                accessed_nanos: None
            })),
        (mode(), any_path()).prop_map(|(mode, target)| Kind::Make(Make { mode, target, uid: 1, gid: 1 })),
        (usual_mode, any_path()).prop_map(|(mode, target)| Kind::Make(Make { mode, target, uid: 1, gid: 1 })),
        any_path().prop_map(Kind::Link),
        any::<bool>().prop_map(|directory| Kind::Remove(Remove { directory })),
        (any_path(), 0..5u32).prop_map(|(to, flags)| Kind::Rename(Rename { to, flags })),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn hostile_requests_reach_nothing_outside_and_are_all_counted(
        requests in prop::collection::vec((0..4u64, any_path(), any_kind()), 0..200),
    ) {
        let (_top, target) = target();
        let placed = |path: &mut Vec<u8>| *path = String::from_utf8_lossy(path).replace("TOP", target.top.to_str().unwrap()).into();
        let mut session = target.session("guest");
        for (number, (mount, mut path, mut kind)) in (0..).zip(requests) {
            placed(&mut path);
            if let Kind::Link(to) | Kind::Rename(Rename { to, .. }) | Kind::Make(Make { target: to, .. }) = &mut kind {
                placed(to);
            }
            Target::check_reply(&session.answer(Request { number, mount, path, id: 0, kind: Some(kind) }));
        }
        target.check();
    }
}

#[test]
fn a_link_that_is_swapped_in_leads_nowhere() {
    let (_top, target) = target();
    let mut session = target.session("guest");
    let is_over = AtomicBool::new(false);
    let at = |name: &str| target.top.join("writable").join(name);
    let mut errors = std::collections::HashSet::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                for [one, other] in [["a", "out"], ["b", "secret"]] {
                    renameat_with(CWD, at(one), CWD, at(other), RenameFlags::EXCHANGE).unwrap();
                }
            }
        });
        let chmod = Kind::Change(Change { mode: Some(0o777), modified_nanos: Some(1), ..Change::default() });
        let kinds = [Kind::Read(Read { offset: 0, length: 99 }), append("x"), chmod, make(FILE)];
        let requests = kinds.iter().flat_map(|kind| ["b", "a/b", "a/c"].map(|path| (path, kind))).cycle();
        for (number, (path, kind)) in (0..).zip(requests) {
            let reply = session.answer(request(number, WRITABLE, path, kind.clone()));
            errors.insert(reply.errno);
            let has_raced = errors.contains(&0) && errors.contains(&Errno::LOOP.raw_os_error());
            if reply.data.starts_with(b"what") || number > 20_000 && has_raced {
                is_over.store(true, Relaxed);
                return Target::check_reply(&reply);
            }
        }
    });
    target.check();
}

#[test]
fn a_change_happens_once_wherever_the_supervisor_dies() {
    let changes = [
        ("b", append(" more")),
        ("c", make(FILE)),
        ("d", make(FOLDER)),
        ("b", Kind::Link("e".into())),
        ("c", rename("b", RenameFlags::EXCHANGE.bits())),
        ("c", rename("d/moved", 0)),
        ("e", Kind::Remove(Remove { directory: false })),
    ];
    for is_reply_recorded in [false, true] {
        let (_top, target) = target();
        let tree = Tree::open(&target.volume(), false).unwrap();
        let journal = target.top.join("journals.guest");
        for (number, (path, kind)) in (0..).zip(changes.clone()) {
            let mut at_the_crash = Vec::new();
            Journal::open(&journal).once(number, |attempt| {
                let reply = tree.apply(path.as_bytes(), 0, kind.clone(), attempt).unwrap();
                at_the_crash = fs::read(&journal).unwrap();
                reply
            });
            if !is_reply_recorded {
                fs::write(&journal, at_the_crash).unwrap();
            }
            assert_eq!(
                target.session("guest").answer(request(number, VOLUME, path, kind)).errno,
                0,
                "{number}"
            );
        }
        let read = |path| fs::read_to_string(target.top.join("volume/files").join(path)).ok();
        assert_eq!(
            ["d/moved", "b", "c", "e"].map(read),
            [Some("inside more".into()), Some("".into()), None, None]
        );
        target.check();
    }
}

#[test]
fn an_append_that_was_cut_short_is_finished_and_overwrites_no_others() {
    for (meanwhile, expected) in [("", "inside more"), (" mo", "inside more"), (" else", "inside else more")]
    {
        let (_top, target) = target();
        let journal = target.top.join("journals.guest");
        let mut at_the_crash = Vec::new();
        Journal::open(&journal).once(5, |attempt| {
            attempt.begin("inside".len() as u64);
            at_the_crash = fs::read(&journal).unwrap();
            Reply::default()
        });
        fs::write(&journal, at_the_crash).unwrap();
        let file = target.top.join("writable/b");
        fs::write(&file, format!("inside{meanwhile}")).unwrap();
        assert_eq!(target.session("guest").answer(request(5, WRITABLE, "b", append(" more"))).errno, 0);
        assert_eq!(fs::read_to_string(file).unwrap(), expected);
    }
}

#[test]
fn refusals_have_their_usual_numbers() {
    let (_top, target) = target();
    let mut session = target.session("guest");
    let grow = |size| Kind::Change(Change { size: Some(size), ..Change::default() });
    let cases = [
        (READ_ONLY, "b", append("x"), Errno::ROFS),
        (VOLUME, "b", grow(VOLUME_BYTES), Errno::NOSPC),
        (VOLUME, "null", make(0o20_666), Errno::PERM),
        (WRITABLE, "set-id", Kind::Link("twin".into()), Errno::PERM),
        (VOLUME, "", Kind::Remove(Remove { directory: true }), Errno::INVAL),
        (VOLUME, "../usage", Kind::Stat(Empty {}), Errno::XDEV),
        (9, "b", Kind::Stat(Empty {}), Errno::STALE),
    ];
    for (number, (mount, path, kind, expected)) in (0..).zip(cases) {
        assert_eq!(
            session.answer(request(number, mount, path, kind)).errno,
            expected.raw_os_error(),
            "{number}"
        );
    }
    let replaced = Request { id: 2, ..request(20, VOLUME, "b", append("x")) };
    assert_eq!(session.answer(replaced).errno, Errno::STALE.raw_os_error());
}

#[test]
fn a_tree_deeper_than_any_path_stays_counted_and_can_be_removed() {
    let top = tempfile::tempdir().unwrap();
    let volume = top.path().join("volume");
    folder::create(&volume).unwrap();
    let tree =
        Tree::open(&crate::Source::Volume { folder: volume.clone(), size_bytes: 1 << 30 }, false).unwrap();
    let apply = |path: &str, kind| tree.apply(path.as_bytes(), 0, kind, Default::default());
    apply("deep", make(FOLDER)).unwrap();
    for _ in 0..5000 {
        for (path, kind) in
            [("new", make(FOLDER)), ("deep", rename("new/deep", 0)), ("new", rename("deep", 0))]
        {
            apply(path, kind).unwrap();
        }
    }
    tree.count_again().unwrap();
    assert!(tree.used_bytes().unwrap() > 5000 * 4096);
    folder::remove(&volume).unwrap();
    assert!(!volume.exists());
    assert_eq!(apply("late", make(FILE)).err(), Some(Errno::STALE));
}

#[test]
fn an_upload_that_fails_leaves_the_old_file_and_nothing_else() {
    let (_top, target) = target();
    let open = || Tree::open(&target.volume(), false).unwrap();
    let names = || Vec::from_iter(open().list(b"", 2, 1 << 20).unwrap().into_iter().map(|(path, _)| path));
    let before = names();
    let options = Options { uid: 1, gid: 2, mode: 0o640, force: true };
    let upload = Upload::begin(open(), b"b", options).unwrap();
    assert_eq!(upload.write(vec![0; VOLUME_BYTES as usize].into()), Err(Errno::NOSPC));
    drop(upload);
    assert_eq!((names(), open().stat(b"b").unwrap().size), (before.clone(), 6));
    let made = Upload::begin(open(), b"x/y/z", options).unwrap().finish().unwrap();
    assert_eq!((made.uid, made.gid, made.mode), (1, 2, 0o100_640));
    open().remove_all(b"x").unwrap();
    assert_eq!(names(), before);
    target.check();
}
