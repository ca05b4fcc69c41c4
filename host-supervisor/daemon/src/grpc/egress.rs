//! The requests about egress and secrets.

use airlock_common::OPERATOR;
use airlock_common::error::{ErrorKind, Result, error};
use airlock_common::refusal::Refusal;
use airlock_core::sandbox::{Request, Sandbox};
use airlock_egress::audit::Entry;
use airlock_egress::secrets::{NewSecret, Secret, Source};
use airlock_egress::{Rules, RulesUpdate};
use airlock_protocol::host::{self, set_secret_request};

use super::follow::Following;

pub type Entries = Following<Entry>;

pub fn rules(egress: Option<host::Egress>) -> Rules {
    let host::Egress { allow, deny, secrets, ask, checkpoint_on } = egress.unwrap_or_default();
    Rules { allow, deny, secrets, ask, checkpoint_on, ..Rules::default() }
}

pub fn describe(Rules { allow, deny, secrets, ask, checkpoint_on, .. }: Rules) -> host::Egress {
    host::Egress { allow, deny, secrets, ask, checkpoint_on }
}

pub fn update(request: host::SetEgressRequest) -> Result<RulesUpdate> {
    let rules = rules(request.egress);
    match (request.add, request.clear) {
        (true, true) => {
            Err(error!(Invalid, "a request can't both add rules and clear them; give one of the two"))
        }
        (true, false) => Ok(RulesUpdate::Add(rules)),
        (false, clear) => Ok(RulesUpdate::Set { rules, clear }),
    }
}

pub fn advice(sandbox: &Sandbox) -> Vec<String> {
    sandbox.egress.audit.advice()
}

pub fn pending(sandboxes: &[Sandbox]) -> host::PendingList {
    let mut pending = Vec::new();
    for sandbox in sandboxes {
        pending.extend(sandbox.egress.pending().into_iter().map(|question| host::Pending {
            sandbox: sandbox.with_record(|record| record.id.clone()),
            rule: question.rule(),
            since_unix_ms: question.since_ms,
            expires_unix_ms: question.expires_ms,
        }));
    }
    pending.sort_by_key(|one| one.since_unix_ms);
    host::PendingList { pending }
}

pub async fn answer(sandbox: &Sandbox, request: host::AnswerRequest) -> Result<()> {
    if !request.approve {
        return sandbox.egress.reject(&request.rule);
    }
    let update = sandbox.egress.approval(&request.rule).map_err(|error| match error.kind() {
        ErrorKind::NotFound => error.with_suffix("; `airlock egress add` allows a rule at any time"),
        _ => error,
    })?;
    sandbox.request(Request::SetEgress(update)).await
}

pub fn new_secret(request: host::SetSecretRequest) -> Result<NewSecret> {
    let host::SetSecretRequest { name, hosts, header, basic_user, source, service, query } = request;
    let given = |text: String| (!text.is_empty()).then_some(text);
    let source = match source.ok_or_else(|| error!(Invalid, "the secret has neither a value nor a source"))? {
        set_secret_request::Source::Value(value) => Source::Value(value),
        set_secret_request::Source::Variable(name) => Source::Variable(name),
        set_secret_request::Source::File(path) => Source::File(path.into()),
        set_secret_request::Source::Command(script) => Source::Command(script),
    };
    if hosts.is_empty() && service.is_empty() {
        return Err(Refusal::SecretNeedsHosts.into_error());
    }
    Ok(NewSecret {
        owner: OPERATOR.into(),
        name,
        hosts,
        header,
        basic_user,
        query: given(query),
        service: given(service),
        labels: Default::default(),
        source,
    })
}

pub fn secret(secret: &Secret) -> host::Secret {
    let record = secret.record.clone();
    host::Secret {
        name: record.name,
        owner: record.owner,
        hosts: record.hosts,
        header: record.header,
        source: record.source,
        created_unix_ms: record.created_ms,
        service: record.service.unwrap_or_default(),
        query: record.query.unwrap_or_default(),
    }
}

pub fn log(sandbox: &Sandbox, follow: bool) -> Entries {
    let (stored, later) = tokio::task::block_in_place(|| sandbox.egress.audit.read(follow));
    let gap = |reason| Entry {
        unix_ms: airlock_common::units::now_ms(),
        kind: "gap".into(),
        reason,
        ..Entry::default()
    };
    super::follow::follow(stored, later, std::sync::Arc::unwrap_or_clone, gap)
}
