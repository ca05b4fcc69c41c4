//! Reports changes under a directory, by inotify.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use airlock_protocol::guest::Change;
use airlock_protocol::guest::change::Kind;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use prost::Message;
use tokio::io::Interest;

use crate::job::Pipe;

const EVENT_KINDS: [(AddWatchFlags, Kind); 6] = [
    (AddWatchFlags::IN_CREATE, Kind::Created),
    (AddWatchFlags::IN_MOVED_TO, Kind::Created),
    (AddWatchFlags::IN_MODIFY, Kind::Written),
    (AddWatchFlags::IN_DELETE, Kind::Removed),
    (AddWatchFlags::IN_MOVED_FROM, Kind::Renamed),
    (AddWatchFlags::IN_ATTRIB, Kind::Attributes),
];

struct Watcher<'a> {
    root: &'a Path,
    recursive: bool,
    inotify: &'a Inotify,
    /// These paths are relative to the root.
    dirs: HashMap<WatchDescriptor, PathBuf>,
    unsent: Vec<u8>,
}

/// Runs until the host detaches, or the directory is removed.
pub fn watch(root: &Path, recursive: bool, mut pipe: Pipe) -> io::Result<()> {
    let runtime = pipe.runtime.clone();
    let _entered = runtime.enter();
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    let readiness =
        airlock_protocol::readiness::watch(inotify.as_fd().try_clone_to_owned()?, Interest::READABLE)?;
    let mut watcher =
        Watcher { root, recursive, inotify: &inotify, dirs: HashMap::new(), unsent: Vec::new() };
    watcher.add(PathBuf::new(), false)?;
    pipe.job.mark_started(0);

    let mut caught_up_requested = false;
    let mut input_open = true;
    while !watcher.dirs.is_empty() {
        match inotify.read_events() {
            Ok(events) => watcher.handle_events(events)?,
            Err(Errno::EAGAIN) if caught_up_requested => {
                caught_up_requested = false;
                watcher.report(Kind::CaughtUp, Path::new(""));
            }
            Err(Errno::EAGAIN) => pipe.wait_for(async {
                tokio::select! {
                    ready = readiness.readable() => ready?.clear_ready(),
                    input = pipe.job.read(), if input_open => match input? {
                        Some(_) => caught_up_requested = true,
                        None => input_open = false,
                    },
                }
                io::Result::Ok(())
            })??,
            Err(error) => return Err(error.into()),
        }
        pipe.write_all(&std::mem::take(&mut watcher.unsent))?;
    }
    Ok(())
}

impl Watcher<'_> {
    fn report(&mut self, kind: Kind, path: &Path) {
        let change = Change { kind: kind.into(), path: path.as_os_str().as_bytes().into() };
        self.unsent.extend(change.encode_length_delimited_to_vec());
    }

    /// A `new` directory may have been filled before its watch began, so what it holds is reported.
    fn add(&mut self, dir: PathBuf, new: bool) -> io::Result<()> {
        let events = EVENT_KINDS.iter().fold(AddWatchFlags::IN_ONLYDIR, |all, (flag, _)| all | *flag);
        let mut pending = vec![dir];
        while let Some(dir) = pending.pop() {
            let path = self.root.join(&dir);
            let descriptor = match self.inotify.add_watch(&path, events) {
                Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES) if !self.dirs.is_empty() => continue,
                Err(Errno::ENOSPC) => {
                    return Err(io::Error::other("too many folders; raise fs.inotify.max_user_watches"));
                }
                descriptor => descriptor?,
            };
            for entry in self.recursive.then(|| path.read_dir()).into_iter().flatten().flatten().flatten() {
                let child = dir.join(entry.file_name());
                if new {
                    self.report(Kind::Created, &child);
                }
                pending.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then_some(child));
            }
            self.dirs.insert(descriptor, dir);
        }
        Ok(())
    }

    fn handle_events(&mut self, events: Vec<InotifyEvent>) -> io::Result<()> {
        for event in events {
            if self.dirs.is_empty() {
                break;
            }
            self.handle_event(event)?;
        }
        Ok(())
    }

    fn handle_event(&mut self, event: InotifyEvent) -> io::Result<()> {
        let flags = event.mask;
        if flags.contains(AddWatchFlags::IN_Q_OVERFLOW) {
            return Err(io::Error::other(
                "changes came faster than they were read, and some were lost; watch again",
            ));
        }
        if flags.contains(AddWatchFlags::IN_IGNORED) {
            self.dirs.remove(&event.wd);
        }
        let Some((dir, name)) = self.dirs.get(&event.wd).zip(event.name) else {
            return Ok(());
        };
        let Some(&(_, kind)) = EVENT_KINDS.iter().find(|(flag, _)| flags.contains(*flag)) else {
            return Ok(());
        };
        let path = dir.join(name);
        self.report(kind, &path);
        match kind {
            _ if !self.recursive || !flags.contains(AddWatchFlags::IN_ISDIR) => {}
            Kind::Created => self.add(path, true)?,
            Kind::Renamed => {
                for (descriptor, _) in self.dirs.extract_if(|_, dir| dir.starts_with(&path)) {
                    let _ = self.inotify.rm_watch(descriptor);
                }
            }
            _ => {}
        }
        Ok(())
    }
}
