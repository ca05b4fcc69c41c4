//! Builds the template that has an agent in it, unless the last build will do.

use std::os::unix::ffi::OsStringExt;

use airlock_client::Client;
use airlock_client::internal::{absolute_reference, docker_config, reply_of};
use airlock_common::checksums;
use airlock_common::error::{Context, ErrorKind, Result, error};
use airlock_protocol::guest::Empty;
use airlock_protocol::host::{BuildTemplateRequest, CreateRequest, Egress, Template};

use super::definition::Definition;
use crate::{print, templates};

const BASE: &str = "base";
/// `FROM` knows these before their first use. To it, `docker` means the image.
const BUILT_IN: [&str; 2] = [BASE, "code-interpreter-v1"];
/// A template's source is its Dockerfile's name. Ours is a checksum of the recipe, and then this.
const SOURCE_SUFFIX: &str = ".agent";
/// The supervisor says this if it can't resolve `@npm`.
const NO_NPM: &str = "neither npm nor its settings";

/// This step is the same for every agent, so they share its layer. Agents search with ripgrep.
const INSTALL_NPM: &str = "RUN command -v npm || { apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
    nodejs npm ripgrep >/dev/null && rm -rf /var/lib/apt/lists/*; }\nARG NPM_PACKAGE\n";
const INSTALL_PACKAGE: &str = "npm install --global --no-audit --no-fund --no-update-notifier \
    --cache /tmp/npm -- \"$NPM_PACKAGE\"\nrm -rf /tmp/npm\n";

/// Returns the name of the template for `sandbox`, whose own template is the one to install the agent on.
pub async fn prepare(
    client: &Client,
    agent: &Definition,
    sandbox: &CreateRequest,
    update: bool,
) -> Result<String> {
    let chosen = print::non_empty(&sandbox.template).map(absolute_reference);
    let parent =
        chosen.clone().or(agent.fields.template.as_deref().map(absolute_reference)).unwrap_or(BASE.into());
    let package = agent.fields.npm.as_deref().and_then(print::non_empty);
    let script = agent.fields.install.as_deref().unwrap_or_default();
    if package.is_none() && script.is_empty() {
        return Ok(parent);
    }
    let name = match &chosen {
        Some(parent) => format!("agent-{}-{}", agent.name, &checksum(parent)[..8]),
        None => format!("agent-{}", agent.name),
    };
    let dockerfile = dockerfile(&parent, package.is_some(), script);
    let source = checksum(&format!("{package:?}{dockerfile}")) + SOURCE_SUFFIX;

    let all = reply_of(client.api().list_templates(Empty {}).await)?.templates;
    let find = |name: &str| all.iter().find(|template| template.name == name);
    let inherited = find(&parent).cloned().unwrap_or_default();
    match find(&name) {
        Some(other) if !other.source.ends_with(SOURCE_SUFFIX) => {
            return Err(error!(
                AlreadyExists,
                "the agent's template would replace yours, {name}; build yours under another name, and `airlock template rm {name}`"
            ));
        }
        Some(last)
            if !update && last.source == source && last.created_unix_ms >= inherited.created_unix_ms =>
        {
            return Ok(name);
        }
        _ => check_parent(&parent, &inherited)?,
    }

    print::note(format_args!("installing {} in the template {name}; later runs start from that", agent.name));
    let context = tempfile::tempdir().context("making a folder for the build")?;
    let file = context.path().join(source);
    std::fs::write(&file, dockerfile).context("writing the agent's Dockerfile")?;
    let request = BuildTemplateRequest {
        name,
        context: context.path().to_owned().into_os_string().into_vec(),
        dockerfile: file.into_os_string().into_vec(),
        args: package.map(|package| ("NPM_PACKAGE".into(), package.into())).into_iter().collect(),
        no_cache: update,
        init: inherited.init,
        start: inherited.start,
        ready: inherited.ready,
        docker_config: docker_config(),
        backend: sandbox.backend.clone(),
        cpus: sandbox.cpus,
        memory_bytes: sandbox.memory_bytes,
        disk_bytes: sandbox.disk_bytes,
        ..Default::default()
    };
    let build = |allow: Vec<String>| {
        let egress = Some(Egress { allow, ..Egress::default() });
        templates::run_build(client, BuildTemplateRequest { egress, ..request.clone() })
    };
    let built = match (&agent.fields.install_allow, package) {
        (None, Some(_)) => match build(vec!["@apt".into(), "@npm".into()]).await {
            // Only the guest's npm knows its registry then. The build has no workspace or secret to leak.
            Err(error) if error.kind() == ErrorKind::NotFound && error.to_string().contains(NO_NPM) => {
                print::note(
                    "this host has no npm to name a registry, so the build may reach any public address",
                );
                build(vec!["@apt".into(), "*".into()]).await
            }
            built => built,
        },
        (allow, _) => build(allow.clone().unwrap_or_default()).await,
    };
    Ok(built.map_err(|error| error.with_prefix(format_args!("installing {}", agent.name)))?.name)
}

fn checksum(text: &str) -> String {
    format!("{:016x}", checksums::of_page(text.as_bytes()))
}

fn dockerfile(parent: &str, has_package: bool, script: &str) -> String {
    let (npm, package) = if has_package { (INSTALL_NPM, INSTALL_PACKAGE) } else { ("", "") };
    let parent = serde_json::Value::from(parent).to_string().replace('$', r"\$");
    format!(
        "FROM {parent}\nUSER root\n{npm}RUN <<'INSTALL_AGENT'\nset -e\n{package}{script}\nINSTALL_AGENT\n"
    )
}

/// `FROM` takes any other name for an image's, and a mistyped name must not fetch a stranger's image.
fn check_parent(parent: &str, found: &Template) -> Result<()> {
    if !found.source.is_empty() || BUILT_IN.contains(&parent) || parent.contains([':', '/', '@']) {
        return Ok(());
    }
    Err(error!(
        NotFound,
        "{parent:?} is no template that an agent can be installed on; give base, one that you have built, or an image with its tag"
    ))
}
