//! `egress`: changes what a sandbox may reach, and shows what it tried.

use std::convert::Infallible;
use std::io::IsTerminal;

use airlock_client::Sandbox;
use airlock_client::internal::reply_of;
use airlock_common::error::{Result, error, from_status};
use airlock_common::{api_level, units};
use airlock_protocol::host::{self, EgressEntry};
use clap::Subcommand;
use serde_json::{Value, json};

use crate::client::connect;
use crate::egress_flags::EgressFlags;
use crate::flags::Format;
use crate::print;

#[derive(Subcommand)]
pub enum EgressAction {
    /// Change what a sandbox may reach, at once. Each kind of flag that is given replaces that list
    Set {
        #[command(flatten)]
        flags: EgressFlags,
        /// Take a checkpoint whenever a request that matches this goes out
        #[arg(long, value_name = "RULE")]
        checkpoint_on: Vec<String>,
        /// Make a connection that no rule covers wait for `egress approve` or `egress reject`
        #[arg(long)]
        ask: bool,
        /// Also empty the lists that are not given, and stop asking
        #[arg(long)]
        clear: bool,
        sandbox: String,
    },
    /// Allow more, and keep the rules that a sandbox has
    Add {
        sandbox: String,
        /// As --allow takes them
        #[arg(required = true, value_name = "RULE")]
        rules: Vec<String>,
    },
    /// List the connections that wait for an answer, in one sandbox with --ask or in all of them
    Pending {
        #[command(flatten)]
        format: Format,
        sandbox: Option<String>,
    },
    /// Let the waiting connections that a rule covers go on, and keep it as an allow rule
    Approve { sandbox: String, rule: String },
    /// Refuse the waiting connections that a rule covers, and ask about them no more
    Reject { sandbox: String, rule: String },
    /// Show a sandbox's lookups, connections and inspected requests
    Log {
        #[command(flatten)]
        format: Format,
        /// Go on until the sandbox is removed
        #[arg(short, long)]
        follow: bool,
        sandbox: String,
    },
    /// Print the fewest flags that allow all that a sandbox has tried
    Suggest {
        #[command(flatten)]
        format: Format,
        sandbox: String,
    },
}

pub async fn manage(action: EgressAction) -> Result<()> {
    let mut api = connect().await?.api();
    match action {
        EgressAction::Set { flags, checkpoint_on, ask, clear, sandbox } => {
            let level = (ask || !checkpoint_on.is_empty()).then_some(2);
            let egress = Some(host::Egress { checkpoint_on, ask, ..flags.into_message() });
            if !clear && egress == Some(host::Egress::default()) {
                return Err(error!(
                    Invalid,
                    "there is nothing to set; give --allow, --deny or --secret, or --clear to shut it all"
                ));
            }
            let request = host::SetEgressRequest { sandbox, egress, clear, add: false };
            reply_of(api.set_egress(api_level::request(request, level)).await)?;
        }
        EgressAction::Add { sandbox, rules } => {
            let egress = Some(host::Egress { allow: rules, ..Default::default() });
            let request = host::SetEgressRequest { sandbox, egress, clear: false, add: true };
            reply_of(api.set_egress(api_level::request(request, Some(2))).await)?;
        }
        EgressAction::Pending { format, sandbox } => {
            let request = host::SandboxRef { sandbox: sandbox.unwrap_or_default() };
            print_pending(reply_of(api.pending_egress(request).await)?.pending, format);
        }
        EgressAction::Approve { sandbox, rule } => {
            reply_of(api.answer_egress(host::AnswerRequest { sandbox, rule, approve: true }).await)?;
        }
        EgressAction::Reject { sandbox, rule } => {
            reply_of(api.answer_egress(host::AnswerRequest { sandbox, rule, approve: false }).await)?;
        }
        EgressAction::Log { format, follow, sandbox } => {
            let mut entries = reply_of(api.egress_log(host::EgressLogRequest { sandbox, follow }).await)?;
            while let Some(entry) = entries.message().await.map_err(from_status)? {
                if !print::try_line(if format.json { to_json(&entry).to_string() } else { to_line(&entry) }) {
                    break;
                }
            }
        }
        EgressAction::Suggest { format, sandbox } => {
            let suggested = reply_of(api.suggest_egress(host::SandboxRef { sandbox }).await)?;
            if format.json {
                print::json(json!({"allow": suggested.allow, "secrets": suggested.secrets}));
            } else {
                suggested.allow.iter().for_each(|rule| print::line(allow_flag(rule)));
                suggested.secrets.iter().for_each(|name| print::line(format_args!("--secret {name}")));
            }
        }
    }
    Ok(())
}

fn print_pending(pending: Vec<host::Pending>, format: Format) {
    if format.json {
        let to_json = |one: &host::Pending| {
            json!({
                "sandbox": one.sandbox,
                "rule": one.rule,
                "since": print::timestamp(one.since_unix_ms),
                "expires": print::timestamp(one.expires_unix_ms),
            })
        };
        return print::json(pending.iter().map(to_json).collect::<Value>());
    }
    let rows = pending.into_iter().map(|one| {
        let seconds_left = one.expires_unix_ms.saturating_sub(units::now_ms()) / 1000;
        [one.sandbox, one.rule, print::age(one.since_unix_ms), format!("in {seconds_left}s")]
    });
    print::table(["SANDBOX", "RULE", "ASKED", "EXPIRES"], rows);
}

/// Quotes the rule if a shell would need that.
fn allow_flag(rule: &str) -> String {
    if rule.bytes().all(|c| c.is_ascii_alphanumeric() || b".:,/_-".contains(&c)) {
        format!("--allow {rule}")
    } else {
        format!("--allow '{}'", rule.replace('\'', r"'\''"))
    }
}

/// Tells the user of each connection that starts to wait, since the command would seem to hang. It never returns.
pub async fn note_questions(sandbox: &Sandbox) -> Infallible {
    let id = sandbox.id();
    let request = host::EgressLogRequest { sandbox: id.into(), follow: true };
    if let Ok(mut entries) = reply_of(sandbox.api().egress_log(request).await) {
        // The terminal may be in raw mode.
        let end = if std::io::stderr().is_terminal() { "\r" } else { "" };
        while let Ok(Some(EgressEntry { verdict, host, port, .. })) = entries.message().await {
            if verdict == "pending" {
                print::note(format_args!(
                    "{host}:{port} waits; allow it with `airlock egress approve {id} {host}:{port}`, or `reject` it{end}"
                ));
            }
        }
    }
    std::future::pending().await
}

/// Tells the user, at the end of `run`, what was blocked and how to allow it, and of other mistakes.
pub fn note_blocked(host::Sandbox { blocked, forbidden, egress_advice, .. }: &host::Sandbox) {
    egress_advice.iter().for_each(print::note);
    if blocked.is_empty() {
        if !forbidden.is_empty() {
            print::note(format_args!("blocked {forbidden}"));
        }
        return;
    }
    let flags: Vec<_> = blocked.iter().map(|rule| allow_flag(rule)).collect();
    let them = if blocked.len() == 1 { "it" } else { "them" };
    // A refused DNS lookup has no port.
    let ports = if blocked.iter().all(|rule| rule.contains(':')) {
        ""
    } else {
        " (add :PORT unless it is 80 or 443)"
    };
    print::note(format_args!("blocked {}; allow {them} with {}{ports}", blocked.join(", "), flags.join(" ")));
}

fn to_json(entry: &EgressEntry) -> Value {
    let number = |number: u32| (number != 0).then_some(number);
    json!({
        "time": print::timestamp(entry.unix_ms),
        "kind": entry.kind,
        "host": entry.host,
        "port": number(entry.port),
        "address": print::non_empty(&entry.address),
        "method": print::non_empty(&entry.method),
        "path": print::non_empty(&entry.path),
        "status": number(entry.status),
        "verdict": entry.verdict,
        "rule": print::non_empty(&entry.rule),
        "reason": print::non_empty(&entry.reason),
        "sent_bytes": entry.sent_bytes,
        "received_bytes": entry.received_bytes,
        "secrets": entry.secrets,
    })
}

fn to_line(entry: &EgressEntry) -> String {
    let port = if entry.port == 0 { String::new() } else { format!(":{}", entry.port) };
    let what = format!("{} {}{port}{}", entry.method, entry.host, entry.path);
    let labelled = |label: &str, text: &str| print::non_empty(text).map(|text| format!("{label}{text}"));
    let details = [
        (entry.status != 0).then(|| entry.status.to_string()),
        labelled("at ", &entry.address).filter(|_| entry.kind == "connect"),
        labelled("rule ", &entry.rule).filter(|_| entry.reason.is_empty()),
        labelled("sent secret ", &entry.secrets.join(" and ")),
        entry.sent_bytes.map(|bytes| format!("{} out", units::size(bytes))),
        entry.received_bytes.map(|bytes| format!("{} in", units::size(bytes))),
        labelled("", &entry.reason),
    ];
    let time = print::timestamp(entry.unix_ms);
    let details = details.into_iter().flatten().collect::<Vec<_>>();
    format!("{time}  {:7}  {:7}  {}  ({})", entry.verdict, entry.kind, what.trim(), details.join(", "))
}
