//! The log of the last build of each of the operator's templates, as `build-logs/NAME.STATE` in the home.
//!
//! A log is a convenience, so no failure here fails a build.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use airlock_common::error::Result;
use airlock_common::home::Home;
use airlock_common::progress::Progress;
use airlock_common::units::{self, MIB};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

const MAX_LOGS: usize = 64;
const MAX_LOG_BYTES: u64 = 2 * MIB;
const NOT_IN_FILE_NAMES: &AsciiSet = &CONTROLS.add(b'/').add(b'%');

pub const BUILDING: &str = "building";
pub const READY: &str = "ready";
pub const FAILED: &str = "failed";

pub struct StoredLog {
    pub template: String,
    pub state: &'static str,
    pub updated_ms: u64,
    pub path: PathBuf,
}

fn folder(home: &Home) -> PathBuf {
    home.path().join("build-logs")
}

fn describe(path: PathBuf) -> Option<StoredLog> {
    let (name, state) = path.file_name()?.to_str()?.rsplit_once('.')?;
    Some(StoredLog {
        template: percent_decode_str(name).decode_utf8_lossy().into(),
        state: [BUILDING, READY, FAILED].into_iter().find(|known| *known == state)?,
        updated_ms: units::millis(path.metadata().ok()?.modified().ok()?.duration_since(UNIX_EPOCH).ok()?),
        path,
    })
}

/// The newest comes first.
pub fn list(home: &Home) -> Vec<StoredLog> {
    let files = fs::read_dir(folder(home)).into_iter().flatten().flatten();
    let mut logs: Vec<_> = files.filter_map(|file| describe(file.path())).collect();
    logs.sort_by_key(|log| std::cmp::Reverse(log.updated_ms));
    logs
}

pub(super) fn remove(home: &Home, template: &str) {
    list(home).iter().filter(|log| log.template == template).for_each(|log| _ = fs::remove_file(&log.path));
}

/// Marks the builds that an earlier supervisor left unfinished.
pub(super) fn recover(home: &Home) {
    for log in list(home).iter().filter(|log| log.state == BUILDING) {
        end(&log.path, FAILED, "the supervisor stopped during the build");
    }
}

fn end(path: &Path, state: &str, last_line: &str) {
    let _ = File::options().append(true).open(path).and_then(|mut file| writeln!(file, "{last_line}"));
    let _ = fs::rename(path, path.with_extension(state));
}

/// One build's log. The caller holds the lock of the template's name.
pub(super) struct BuildLog(PathBuf);

impl BuildLog {
    /// Returns the log, and a progress that also writes to it.
    pub fn start(home: &Home, template: &str, progress: &Progress) -> (Self, Progress) {
        remove(home, template);
        list(home).iter().skip(MAX_LOGS - 1).for_each(|log| _ = fs::remove_file(&log.path));
        let name = utf8_percent_encode(template, NOT_IN_FILE_NAMES);
        let path = folder(home).join(format!("{name}.{BUILDING}"));
        let file = fs::create_dir_all(folder(home)).and_then(|()| File::create(&path)).ok();
        let client = Arc::new(progress.clone());
        let shown = client.clone();
        let write = move |line: String| {
            let has_room = |file: &&File| file.metadata().is_ok_and(|file| file.len() < MAX_LOG_BYTES);
            if let Some(mut file) = file.as_ref().filter(has_room) {
                let _ = file.write_all(format!("{line}\n").as_bytes());
            }
            shown.show(line);
        };
        (Self(path), Progress::new(write).cancelled_if(move || client.is_cancelled()))
    }

    pub fn finish<T>(self, outcome: Result<T>) -> Result<T> {
        match &outcome {
            Ok(_) => end(&self.0, READY, "the template is ready"),
            Err(error) => end(&self.0, FAILED, &format!("the build failed: {error}")),
        }
        outcome
    }
}

#[test]
fn each_template_keeps_its_last_log_and_only_the_newest_stay() {
    let folder = tempfile::tempdir().unwrap();
    let home = Home::at(folder.path()).unwrap();
    let start = |name: &str| BuildLog::start(&home, name, &Progress::silent());
    let name = "example.com/../a%2F:1.2";
    start(name).0.finish(Ok(())).unwrap();
    start(name).1.show("step 1".into());
    recover(&home);
    let [log] = &list(&home)[..] else { panic!("not one log") };
    assert_eq!((&*log.template, log.state), (name, FAILED));
    assert_eq!(fs::read_to_string(&log.path).unwrap(), "step 1\nthe supervisor stopped during the build\n");
    (0..2 * MAX_LOGS).for_each(|number| start(&number.to_string()).0.finish(Ok(())).unwrap());
    assert_eq!(list(&home).len(), MAX_LOGS);
}
