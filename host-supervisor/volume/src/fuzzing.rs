//! Sends hostile requests to a volume and to host folders, and checks that they reach nothing else.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use airlock_protocol::framing::Decoder;
use airlock_protocol::volume::{Reply, Request};

use crate::folder;
use crate::session::{Export, Session};
use crate::tree::{Source, Tree};

pub const SECRET: &str = "what lies outside";
/// Only folders outside the trees have an entry of this name.
const MARKER: &str = "no guest may list this";
pub const VOLUME_BYTES: u64 = 256 << 10;
/// These are the mounts' ids.
pub const VOLUME: u64 = 0;
pub const WRITABLE: u64 = 1;
pub const READ_ONLY: u64 = 2;

pub struct Target {
    pub top: PathBuf,
    untouchable: Vec<String>,
}

/// Visits files of every type, and the top itself.
fn walk(path: &Path, visit: &mut dyn FnMut(&Path, &fs::Metadata)) {
    // A guest may have taken a folder's permissions away.
    let Ok(file) = path.symlink_metadata() else { return };
    visit(path, &file);
    for entry in fs::read_dir(path).into_iter().flatten().filter(|_| file.is_dir()) {
        walk(&entry.unwrap().path(), visit);
    }
}

/// Describes all that a change to a tree would change.
fn fingerprint(top: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    walk(top, &mut |path, file| {
        let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
        lines.push(format!("{path:?} {:o} {} {} {times:?}", file.mode(), file.nlink(), file.len()));
    });
    lines.sort();
    lines
}

impl Target {
    /// Fills an empty folder. Each tree has links that lead out of it.
    pub fn new(top: &Path) -> Self {
        let top = top.canonicalize().unwrap();
        folder::create(&top.join("volume")).unwrap();
        for tree in ["outside", "volume/files", "writable", "read-only"].map(|name| top.join(name)) {
            fs::create_dir_all(tree.join("a")).unwrap();
            fs::write(tree.join("b"), if tree.ends_with("outside") { SECRET } else { "inside" }).unwrap();
            symlink(top.join("outside"), tree.join("out")).unwrap();
            symlink(top.join("outside/b"), tree.join("secret")).unwrap();
        }
        for folder in ["", "outside", "volume"] {
            fs::write(top.join(folder).join(MARKER), "").unwrap();
        }
        fs::write(top.join("writable/set-id"), "").unwrap();
        fs::set_permissions(top.join("writable/set-id"), fs::Permissions::from_mode(0o4755)).unwrap();
        let mut target = Self { top, untouchable: Vec::new() };
        target.untouchable = target.untouchable_now();
        target
    }

    fn untouchable_now(&self) -> Vec<String> {
        ["outside", "read-only"].iter().flat_map(|name| fingerprint(&self.top.join(name))).collect()
    }

    pub fn volume(&self) -> Source {
        Source::Volume { folder: self.top.join("volume"), size_bytes: VOLUME_BYTES }
    }

    pub(crate) fn session(&self, journal: &str) -> Session {
        let host_folder = |name| Source::HostFolder(self.top.join(name));
        let sources = [
            (VOLUME, self.volume()),
            (WRITABLE, host_folder("writable")),
            (READ_ONLY, host_folder("read-only")),
        ];
        let exports = sources.map(|(id, source)| Export { id, source, is_read_only: id == READ_ONLY });
        Session::new(exports.into(), &self.top.join("journals").with_extension(journal))
    }

    pub fn check_reply(reply: &Reply) {
        assert!(!reply.data.windows(SECRET.len()).any(|part| part == SECRET.as_bytes()));
        assert!(!reply.entries.iter().any(|entry| entry.name == MARKER.as_bytes()));
    }

    pub fn check(&self) {
        assert_eq!(self.untouchable_now(), self.untouchable);
        let mut set_id_files = 0;
        walk(&self.top, &mut |path, file| {
            let kind = file.file_type();
            assert!(!(kind.is_block_device() || kind.is_char_device() || kind.is_fifo()), "{path:?}");
            if file.mode() & 0o6000 != 0 {
                set_id_files += 1;
                assert!(set_id_files == 1 && file.len() == 0, "{path:?}");
            }
        });
        let tree = Tree::open(&self.volume(), false).unwrap();
        // The first change makes the first count.
        let counted = tree.used_bytes().filter(|&used| used > 0);
        tree.count_again().unwrap();
        assert!(counted.is_none_or(|counted| Some(counted) == tree.used_bytes()), "{counted:?}");
        assert!(tree.used_bytes().unwrap() <= VOLUME_BYTES + 4 * crate::usage::BLOCK);
    }
}

/// `data` is what a guest sends.
pub fn requests(top: &Path, data: &[u8]) {
    let target = Target::new(top);
    let mut session = target.session("fuzz");
    let mut decoder = Decoder::default();
    for chunk in data.chunks(97) {
        decoder.feed(chunk.to_vec().into());
        loop {
            match decoder.decode::<Request>() {
                Ok(Some(request)) => Target::check_reply(&session.answer(request)),
                Ok(None) => break,
                Err(_) => return target.check(),
            }
        }
    }
    target.check();
}
