//! The words of entries. A guest's text gets in only where it is marked as such, or is a name that it asked for.

use airlock_egress::Rules;
use airlock_egress::audit::{self, ALLOWED};
use airlock_protocol::guest::exit::Cause;
use airlock_protocol::guest::{Command, Done, Failure, file_work, workspace_work};

use super::redact::Part;

/// This leaves room for the longest secret, which is hidden only if it is whole.
const MAX_COMMAND_BYTES: usize = 20 << 10;

pub(super) fn words(nul_separated: &[u8]) -> Part {
    Part::Command(nul_separated[..nul_separated.len().min(MAX_COMMAND_BYTES)].into())
}

pub(super) fn command(job: &str, command: &Command) -> Vec<Part> {
    let user = (!command.user.is_empty()).then(|| Part::Plain(format!("(as {}) ", command.user)));
    let line = if command.argv.is_empty() {
        Part::Plain("(login shell)".into())
    } else {
        words(&command.argv.join(&0))
    };
    [Part::Plain(format!("{job} "))].into_iter().chain(user).chain([line]).collect()
}

/// Only the failure's kind is told, since its message is the guest's.
pub(super) fn failure(failure: &Failure) -> String {
    format!("failed: {}", failure.kind().as_str_name().to_lowercase().replace('_', " "))
}

pub(super) fn exit(done: &Done) -> String {
    let Some(exit) = done.exit else { return done.failure.as_ref().map_or_else(|| "failed".into(), failure) };
    match exit.cause() {
        Cause::Exited => format!("code {}", exit.code),
        Cause::Signaled => format!("signal {}", exit.signal),
        Cause::TimedOut => "timed out".into(),
        Cause::OutOfMemory => "out of memory".into(),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transfer {
    Upload,
    Download,
    WorkspaceSend,
    WorkspaceScan,
}

impl Transfer {
    /// Listing and watching move no files. A workspace's send or diff takes several jobs, of which one counts.
    pub fn of(work: &file_work::Kind) -> Option<Self> {
        use file_work::Kind;
        match work {
            Kind::Write(_) | Kind::Put(_) | Kind::Unpack(_) => Some(Self::Upload),
            Kind::Read(_) | Kind::Pack(_) => Some(Self::Download),
            Kind::Workspace(work) => match work.kind.as_ref()? {
                workspace_work::Kind::Index(_) => Some(Self::WorkspaceSend),
                workspace_work::Kind::Scan(_) => Some(Self::WorkspaceScan),
                _ => None,
            },
            Kind::List(_) | Kind::Walk(_) | Kind::Watch(_) => None,
        }
    }
}

/// A lookup that was allowed, and the end of a connection, are only in the egress log.
pub(super) fn egress(entry: &audit::Entry) -> Option<Vec<Part>> {
    let audit::Entry { kind, verdict, host, port, method, path, status, reason, secrets, .. } = entry;
    let target = match kind.as_str() {
        "close" => return None,
        "lookup" if verdict == ALLOWED => return None,
        "lookup" => format!("{method} lookup of {host}"),
        "request" => format!("{method} {host}:{port}{path}"),
        _ => format!("{host}:{port}"),
    };
    let outcome = [
        (*status != 0).then(|| format!(", status {status}")),
        (!secrets.is_empty()).then(|| format!(", with {}", secrets.join(" and "))),
    ];
    let mut parts = vec![
        Part::Plain(format!("{verdict} ")),
        Part::Text(target.into()),
        Part::Plain(outcome.into_iter().flatten().collect()),
    ];
    parts.extend((!reason.is_empty()).then(|| Part::Text(format!(": {reason}").into())));
    Some(parts)
}

pub(super) fn rules(rules: &Rules) -> String {
    let lists = [
        ("allow", &rules.allow),
        ("deny", &rules.deny),
        ("secrets", &rules.secrets),
        ("checkpoint on", &rules.checkpoint_on),
    ];
    let mut told: Vec<String> = lists
        .iter()
        .filter(|(_, list)| !list.is_empty())
        .map(|(name, list)| format!("{name} {}", list.join(", ")))
        .collect();
    told.extend(rules.ask.then(|| "ask".into()));
    if told.is_empty() { "none".into() } else { told.join("; ") }
}
