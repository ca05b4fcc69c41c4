//! One sandbox's way into the history. Nothing here waits, but for `recall_commands`.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};

use airlock_common::locks::lock;
use airlock_common::{ids, units};
use airlock_egress::{Rules, audit};
use airlock_protocol::guest::{Command, Done, Execution, FileWork, Open, ProcessInfo, work};
use tokio::sync::watch;

use super::describe::{self, Transfer};
use super::entry::{Class, Subject};
use super::log::{Draft, History};
use super::redact::{self, Part, Values};
use crate::records::SandboxRecord;

/// Past this, the values that earlier commands were given are forgotten.
const MAX_VALUES_BYTES: usize = 4 << 20;
/// An honest agent runs no more.
const MAX_COMMANDS: usize = 1024;
const MAX_PATH_BYTES: usize = 4096;

pub(crate) struct Recorder {
    history: Arc<History>,
    sandbox: Arc<Subject>,
    created_ms: u64,
    variables: Mutex<Arc<Mutex<Values>>>,
    commands: watch::Sender<Commands>,
}

#[derive(Default)]
struct Commands {
    /// These have no exit in the history yet. The key is the job's id.
    running: BTreeMap<String, Running>,
    /// While the guest is being asked what runs, this collects those that its answer may be wrong about.
    ended_meanwhile: Option<HashSet<String>>,
}

#[derive(Clone, Copy)]
struct Running {
    class: Class,
    /// The relay that started it is gone, and so won't see its exit.
    is_detached: bool,
}

impl Recorder {
    pub fn new(history: Arc<History>, record: &SandboxRecord) -> Arc<Self> {
        let mut variables = Values::default();
        for (name, value) in record.setup.env.iter().chain(&record.setup.config.env) {
            variables.insert(name.as_bytes(), value.as_bytes());
        }
        Arc::new(Self {
            history,
            sandbox: Arc::new(Subject {
                id: record.id.clone(),
                name: record.name.clone(),
                owner: record.owner.clone(),
            }),
            created_ms: record.created_ms,
            variables: Mutex::new(Arc::new(Mutex::new(variables))),
            commands: watch::Sender::default(),
        })
    }

    fn push_at(&self, unix_ms: u64, class: Class, kind: &'static str, parts: Vec<Part>) {
        let variables = lock(&self.variables).clone();
        self.history.push(Draft { unix_ms, sandbox: self.sandbox.clone(), class, kind, parts, variables });
    }

    fn push(&self, class: Class, kind: &'static str, parts: Vec<Part>) {
        self.push_at(units::now_ms(), class, kind, parts);
    }

    /// Records a step of the sandbox's life.
    pub fn event(&self, kind: &'static str, detail: &str) {
        // A guest can hang and answer again as often as it likes.
        let class = if matches!(kind, "hung" | "answering") { Class::Observed } else { Class::Requested };
        // The lines after the first may be the guest's console.
        self.push(class, kind, vec![Part::Plain(detail.lines().next().unwrap_or_default().into())]);
    }

    /// Returns a guest's text as an entry would show it. A guest has no secret to put there.
    pub fn without_values(&self, text: &str) -> String {
        let variables = lock(&self.variables).clone();
        redact::detail(&[Part::Text(text.into())], &lock(&variables), &Values::default())
    }

    /// Records what came of a request that matched `checkpoint_on`.
    pub fn triggered(&self, kind: &'static str, outcome: &str, trigger: &str) {
        let parts = vec![Part::Plain(format!("{outcome}, before ")), Part::Text(trigger.into())];
        self.push(Class::Observed, kind, parts);
    }

    pub fn rules(&self, rules: &Rules) {
        self.push(Class::Requested, "rules", vec![Part::Text(describe::rules(rules).into())]);
    }

    pub fn egress(&self, entry: &audit::Entry) {
        if let Some(parts) = describe::egress(entry) {
            let class = if entry.verdict == audit::DENIED { Class::Refused } else { Class::Observed };
            self.push(class, "egress", parts);
        }
    }

    pub fn execution(&self, execution: &Execution) {
        let unix_ms = units::now_ms().saturating_sub(execution.age_ms).max(self.created_ms);
        let pid = Part::Plain(format!("{} ", execution.pid));
        let (kind, parts) = match execution.missed {
            0 if execution.command.is_empty() => {
                ("process", vec![pid, Part::Plain("(it ended unread)".into())])
            }
            0 => ("process", vec![pid, describe::words(&execution.command)]),
            missed => ("gap", vec![Part::Plain(format!("{missed} processes began too fast to be listed"))]),
        };
        self.push_at(unix_ms, Class::Reported, kind, parts);
    }

    /// Records the start of a command. The result records the end of that, or of a transfer.
    pub fn track(self: &Arc<Self>, open: &Open) -> Option<TrackedJob> {
        let job = open.job.clone();
        let work = match open.work.as_ref().and_then(|work| work.kind.as_ref()) {
            None => Work::Joined(job),
            Some(work::Kind::Command(command)) => self.start("command", job, command),
            Some(work::Kind::Service(command)) => self.start("service", job, command),
            Some(work::Kind::File(FileWork { path, kind })) => {
                let path = path.as_ref().map(|path| path.path.iter().copied().take(MAX_PATH_BYTES).collect());
                Work::Transfer(Transfer::of(kind.as_ref()?)?, path.unwrap_or_default())
            }
            Some(_) => return None,
        };
        Some(TrackedJob { recorder: self.clone(), work })
    }

    fn start(&self, kind: &'static str, job: String, command: &Command) -> Work {
        let mut is_new = false;
        self.commands.send_if_modified(|commands| {
            let running = Running { class: Class::Requested, is_detached: false };
            is_new = commands.running.insert(job.clone(), running).is_none();
            false
        });
        // The agent starts nothing for an id that it knows.
        if is_new {
            self.remember(&command.env);
            self.push(Class::Requested, kind, describe::command(&job, command));
        }
        Work::Started(job)
    }

    /// A command's variables may turn up in its children's arguments, and in their requests.
    fn remember(&self, assignments: &[Vec<u8>]) {
        let mut current = lock(&self.variables);
        if lock(&current).bytes() > MAX_VALUES_BYTES {
            // Each command brings the sandbox's own again.
            *current = Arc::default();
        }
        let mut values = lock(&current);
        for assignment in assignments {
            if let Some(at) = assignment.iter().position(|&byte| byte == b'=') {
                values.insert(&assignment[..at], &assignment[at + 1..]);
            }
        }
    }

    /// Records a command's exit, once. `None` means that the guest no longer knows the command.
    pub fn ended(&self, job: &str, done: Option<&Done>) {
        self.commands.send_if_modified(|commands| {
            let Some(running) = commands.running.remove(job) else { return false };
            if let Some(ended) = &mut commands.ended_meanwhile {
                ended.insert(job.into());
            }
            if let Some(done) = done {
                self.push(
                    running.class,
                    "exit",
                    vec![Part::Plain(format!("{job} {}", describe::exit(done)))],
                );
            }
            false
        });
    }

    /// Leaves a command's exit to whichever client attaches to it.
    pub fn stop_following(&self, job: &str) {
        self.commands.send_if_modified(|commands| {
            commands.running.entry(job.into()).and_modify(|running| running.is_detached = false);
            if commands.running.len() > MAX_COMMANDS {
                commands.running.remove(job);
            }
            false
        });
    }

    /// Waits until some commands have no relay to see their exit, and returns them with a future that ends once
    /// there are more.
    pub async fn detached_commands(&self) -> (Vec<String>, impl Future<Output = ()> + use<>) {
        let mut changes = self.commands.subscribe();
        loop {
            let is_detached = |(job, running): (&String, &Running)| running.is_detached.then(|| job.clone());
            let jobs: Vec<String> =
                changes.borrow_and_update().running.iter().filter_map(is_detached).collect();
            if !jobs.is_empty() {
                return (jobs, async move { drop(changes.changed().await) });
            }
            let _ = changes.changed().await;
        }
    }

    /// Follows the commands that a restored guest says it runs. Only its word tells of those that are new here.
    pub async fn adopt_commands(&self, listing: impl Future<Output = Vec<ProcessInfo>>) {
        self.commands.send_modify(|commands| commands.ended_meanwhile = Some(HashSet::new()));
        let listed = listing.await;
        self.commands.send_modify(|commands| {
            let ended = commands.ended_meanwhile.take().unwrap_or_default();
            let runs = |process: &ProcessInfo| {
                process.done.is_none()
                    && !ended.contains(&process.job)
                    && ids::check_name(&process.job).is_ok()
            };
            let room = MAX_COMMANDS.saturating_sub(commands.running.len());
            for process in listed.into_iter().filter(runs).take(room) {
                commands
                    .running
                    .entry(process.job)
                    .or_insert(Running { class: Class::Reported, is_detached: true });
            }
        });
    }

    /// Reads which commands an earlier supervisor saw begin, and not end. It waits for the disk.
    pub fn recall_commands(&self) {
        let mut jobs = Vec::new();
        for entry in self.history.entries_of(&self.sandbox.id).unwrap_or_default() {
            let job = entry.detail.split(' ').next().unwrap_or_default();
            match entry.kind.as_str() {
                "command" | "service" => jobs.push(job.to_owned()),
                "exit" => jobs.retain(|other| other != job),
                _ => {}
            }
        }
        let running = Running { class: Class::Requested, is_detached: true };
        self.commands.send_modify(|commands| {
            commands.running.extend(jobs.into_iter().rev().take(MAX_COMMANDS).map(|job| (job, running)))
        });
    }
}

enum Work {
    Started(String),
    /// The relay has attached to a job that was there.
    Joined(String),
    Transfer(Transfer, Vec<u8>),
}

/// The job of one relay.
pub(crate) struct TrackedJob {
    recorder: Arc<Recorder>,
    work: Work,
}

impl TrackedJob {
    /// `done` is unset if the relay has ended before the job. `bytes` went one way or the other.
    pub fn finish(self, done: Option<&Done>, bytes: u64) {
        let Self { recorder, work } = self;
        match (work, done) {
            (Work::Started(job), Some(_)) => recorder.ended(&job, done),
            // A failure to attach says nothing about the command.
            (Work::Joined(job), Some(Done { exit: Some(_), .. })) => recorder.ended(&job, done),
            (Work::Joined(_), _) => {}
            (Work::Started(job), None) => recorder.commands.send_modify(|commands| {
                commands.running.entry(job).and_modify(|running| running.is_detached = true);
            }),
            (Work::Transfer(transfer, path), _) => {
                let (kind, success) = match transfer {
                    Transfer::Upload => ("upload", units::size(bytes)),
                    Transfer::Download => ("download", units::size(bytes)),
                    Transfer::WorkspaceSend => ("workspace", "sent".into()),
                    Transfer::WorkspaceScan => ("workspace", "searched for changes".into()),
                };
                let outcome = match done {
                    Some(Done { failure: Some(failure), .. }) => describe::failure(failure),
                    // A reader may leave as soon as it has what it wants.
                    None if matches!(transfer, Transfer::Upload | Transfer::WorkspaceSend) => {
                        "abandoned".into()
                    }
                    _ => success,
                };
                recorder.push(
                    Class::Requested,
                    kind,
                    vec![Part::Text(path), Part::Plain(format!(", {outcome}"))],
                );
            }
        }
    }
}
