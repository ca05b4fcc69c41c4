//! A sandbox's record of lookups, connections and requests: lines of JSON, in two files of bounded size.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use airlock_common::locks::lock;
use airlock_common::{text, units};
pub use airlock_protocol::host::EgressEntry as Entry;
use tokio::sync::broadcast;

use crate::policy::{Destination, Refusal};

/// The older file comes first.
pub const LOG_FILES: [&str; 2] = ["egress.log.old", "egress.log"];
const MAX_FILE_BYTES: u64 = 2 << 20;
const MAX_BLOCKED: usize = 8;
const MAX_ADVICE: usize = 4;
const FOLLOWER_QUEUE_LEN: usize = 4096;

pub const ALLOWED: &str = "allowed";
pub const DENIED: &str = "denied";
pub const FAILED: &str = "failed";
pub const PENDING: &str = "pending";

pub type Observer = Arc<dyn Fn(&Entry) + Send + Sync>;

pub struct Audit(Mutex<State>);

#[derive(Default)]
struct State {
    /// This is unset once the sandbox's folder is being removed.
    folder: Option<PathBuf>,
    /// This holds the newer file and its length, once there is an entry.
    file: Option<(File, u64)>,
    followers: Option<broadcast::Sender<Arc<Entry>>>,
    observer: Option<Observer>,
    blocked: Vec<String>,
    forbidden: Option<String>,
    advice: Vec<String>,
}

/// Builds entries.
pub trait Outcome: Sized {
    fn about(kind: &str, to: &Destination) -> Self;
    fn allowed(self, rule: &str) -> Self;
    fn refused(self, refusal: &Refusal) -> Self;
    /// Denies for a reason that no rule would fix.
    fn denied(self, reason: impl ToString) -> Self;
    fn failed(self, reason: impl ToString) -> Self;
}

impl Outcome for Entry {
    fn about(kind: &str, to: &Destination) -> Self {
        Self { kind: kind.into(), host: to.target.to_string(), port: to.port.into(), ..Self::default() }
    }

    fn allowed(self, rule: &str) -> Self {
        Self { verdict: ALLOWED.into(), rule: rule.into(), ..self }
    }

    fn refused(self, refusal: &Refusal) -> Self {
        match refusal {
            Refusal::NoRule => Self { needs: self.needs.clone(), ..self.denied(refusal) },
            Refusal::DeniedBy(rule) => Self { rule: rule.clone(), ..self.denied(refusal) },
            _ => self.denied(refusal),
        }
    }

    fn denied(self, reason: impl ToString) -> Self {
        Self { verdict: DENIED.into(), rule: String::new(), needs: String::new(), ..self.failed(reason) }
    }

    fn failed(self, reason: impl ToString) -> Self {
        Self { verdict: FAILED.into(), reason: text::line(reason.to_string().as_bytes()), ..self }
    }
}

impl Audit {
    pub fn new(folder: PathBuf) -> Self {
        Self(Mutex::new(State { folder: Some(folder), ..State::default() }))
    }

    /// Nothing more is written, and followers reach their end.
    pub fn close(&self) {
        let mut state = lock(&self.0);
        state.folder = None;
        state.file = None;
        state.followers = None;
        state.observer = None;
    }

    /// The observer sees each entry from now until [`Self::close`]. It runs on the network's tasks, with no lock
    /// held, and must not block.
    pub fn set_observer(&self, observer: Observer) {
        lock(&self.0).observer = Some(observer);
    }

    pub fn record(&self, mut entry: Entry) {
        entry.unix_ms = units::now_ms();
        let mut state = lock(&self.0);
        let is_new_missing_rule =
            entry.verdict == DENIED && !entry.needs.is_empty() && !state.blocked.contains(&entry.needs);
        if is_new_missing_rule && state.blocked.len() < MAX_BLOCKED {
            state.blocked.push(entry.needs.clone());
        }
        // Resolvers make lookups of their own, so only those that a rule denied are worth reporting.
        let is_reportable = entry.kind != "lookup" || !entry.rule.is_empty();
        if entry.verdict == DENIED && entry.needs.is_empty() && is_reportable {
            let Entry { host, port, reason, .. } = &entry;
            state.forbidden.get_or_insert_with(|| match port {
                0 => format!("{host}: {reason}"),
                port => format!("{host}:{port}: {reason}"),
            });
        }
        // A full disk costs entries, and does not stop the sandbox.
        let _ = state.append(&entry);
        let entry = Arc::new(entry);
        state.followers.take_if(|followers| followers.send(entry.clone()).is_err());
        let observer = state.observer.clone();
        drop(state);
        if let Some(observer) = observer {
            observer(&entry);
        }
    }

    /// Returns the first few rules that would have allowed what the guest was refused.
    pub fn blocked(&self) -> Vec<String> {
        lock(&self.0).blocked.clone()
    }

    /// Returns the first refusal that no allow rule would fix, or an empty string.
    pub fn forbidden(&self) -> String {
        lock(&self.0).forbidden.clone().unwrap_or_default()
    }

    pub(crate) fn advise(&self, text: &str) {
        let advice = &mut lock(&self.0).advice;
        if advice.len() < MAX_ADVICE && !advice.iter().any(|known| known == text) {
            advice.push(text.into());
        }
    }

    /// Returns how to mend the first few mistakes that were not refusals.
    pub fn advice(&self) -> Vec<String> {
        lock(&self.0).advice.clone()
    }

    /// Returns the stored entries and, with `follow`, a receiver of later ones.
    pub fn read(&self, follow: bool) -> (Vec<Entry>, Option<broadcast::Receiver<Arc<Entry>>>) {
        let mut state = lock(&self.0);
        let Some(folder) = &state.folder else { return (Vec::new(), None) };
        let files = LOG_FILES.map(|name| fs::read(folder.join(name)).unwrap_or_default());
        let receiver = follow.then(|| {
            state.followers.get_or_insert_with(|| broadcast::Sender::new(FOLLOWER_QUEUE_LEN)).subscribe()
        });
        drop(state);
        let lines = files.iter().flat_map(|file| file.split(|&byte| byte == b'\n'));
        (lines.filter_map(|line| serde_json::from_slice(line).ok()).collect(), receiver)
    }
}

impl State {
    fn append(&mut self, entry: &Entry) -> io::Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let (mut file, len) = match self.file.take() {
            Some(open) => open,
            None => {
                let file = File::options().append(true).create(true).open(folder.join(LOG_FILES[1]))?;
                let len = file.metadata()?.len();
                (file, len)
            }
        };
        let mut line = serde_json::to_vec(entry)?;
        line.push(b'\n');
        file.write_all(&line)?;
        match len + line.len() as u64 {
            MAX_FILE_BYTES.. => return fs::rename(folder.join(LOG_FILES[1]), folder.join(LOG_FILES[0])),
            len => self.file = Some((file, len)),
        }
        Ok(())
    }
}

#[test]
fn a_flood_keeps_only_the_newest() {
    let folder = tempfile::tempdir().unwrap();
    let audit = Audit::new(folder.path().into());
    for port in 0..6000 {
        audit.record(
            Entry { port, path: "x".repeat(1000), needs: port.to_string(), ..Entry::default() }
                .refused(&Refusal::NoRule),
        );
    }
    let ports: Vec<u32> = audit.read(false).0.iter().map(|entry| entry.port).collect();
    assert!(ports[0] > 0 && ports.iter().copied().eq(ports[0]..6000));
    assert!(airlock_common::files::size_on_disk(folder.path()) < 2 * MAX_FILE_BYTES + 8192);
    assert_eq!(audit.blocked().len(), MAX_BLOCKED);
}
