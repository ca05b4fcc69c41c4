//! The requests about egress and secrets.

use airlock_common::OPERATOR;
use airlock_common::error::{Result, error};
use airlock_common::refusal::Refusal;
use airlock_core::sandbox::Sandbox;
use airlock_egress::audit::Entry;
use airlock_egress::secrets::{NewSecret, Secret, Source};
use airlock_egress::{Rules, RulesUpdate};
use airlock_protocol::host::{self, set_secret_request};

use super::follow::Following;

pub type Entries = Following<Entry>;

pub fn rules(egress: Option<host::Egress>) -> Rules {
    let host::Egress { allow, deny, secrets, checkpoint_on, .. } = egress.unwrap_or_default();
    Rules { allow, deny, secrets, checkpoint_on, ..Rules::default() }
}

pub fn describe(Rules { allow, deny, secrets, checkpoint_on, .. }: Rules) -> host::Egress {
    host::Egress { allow, deny, secrets, checkpoint_on, ..Default::default() }
}

pub fn update(request: host::SetEgressRequest) -> Result<RulesUpdate> {
    Ok(RulesUpdate::Set { rules: rules(request.egress), clear: request.clear })
}

pub fn advice(_sandbox: &Sandbox) -> Vec<String> {
    Vec::new()
}

pub fn pending(_sandboxes: &[Sandbox]) -> host::PendingList {
    host::PendingList::default()
}

pub async fn answer(_sandbox: &Sandbox, _request: host::AnswerRequest) -> Result<()> {
    Err(error!(Invalid, "nothing waits for an answer"))
}

pub fn new_secret(request: host::SetSecretRequest) -> Result<NewSecret> {
    let host::SetSecretRequest { name, hosts, header, basic_user, source, .. } = request;
    let source = match source.ok_or_else(|| error!(Invalid, "the secret has neither a value nor a source"))? {
        set_secret_request::Source::Value(value) => Source::Value(value),
        set_secret_request::Source::Variable(name) => Source::Variable(name),
        set_secret_request::Source::File(path) => Source::File(path.into()),
        set_secret_request::Source::Command(script) => Source::Command(script),
    };
    if hosts.is_empty() {
        return Err(Refusal::SecretNeedsHosts.into_error());
    }
    Ok(NewSecret {
        owner: OPERATOR.into(),
        name,
        hosts,
        header,
        basic_user,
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
        ..Default::default()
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
