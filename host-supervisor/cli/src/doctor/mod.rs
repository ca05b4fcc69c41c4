//! `doctor`: what this host can do. It starts no supervisor, since that may be what is broken, but it asks one
//! that runs.

mod exercise;
mod host_details;

use std::time::Duration;

use airlock_client::daemon;
use airlock_client::internal::{Connection, reply_of};
use airlock_common::block_store::BlockStore;
use airlock_common::config::{BackendChoice, Config};
use airlock_common::error::{Context, Result};
use airlock_common::home::Home;
use airlock_common::units::{self, GIB};
use airlock_protocol::host;
use airlock_vmm::{self as vmm, Backends, Finding, to_message};
use serde_json::{Value, json};

use crate::flags::{Format, backend_name};
use crate::{print, storage};

const SUPERVISOR_DEADLINE: Duration = Duration::from_secs(90);

/// Exits with 1 if something would keep sandboxes from running.
pub async fn doctor(backend: Option<BackendChoice>, format: Format, full: bool) -> Result<u8> {
    let home = Home::from_env()?;
    let mut findings = vec![to_message(("home", space(&home)))];
    let config = Config::load(&home).unwrap_or_else(|error| {
        // The error quotes the file, which may hold a key.
        let detail = if full { "it is invalid; `airlock doctor` says why".into() } else { error.to_string() };
        findings.push(to_message(("config", Finding::Bad(detail))));
        Config::default()
    });
    findings.extend(examine(&home, &config, backend).await?);
    findings.push(to_message(("reflinks", reflinks(&home))));
    let is_healthy = |findings: &[host::Finding]| findings.iter().all(|finding| finding.status != "error");
    if full {
        findings.splice(..0, host_details::describe(&home).map(to_message));
        if is_healthy(&findings) {
            findings.extend(exercise::run(&home, backend).await.into_iter().map(to_message));
        }
        findings
            .iter_mut()
            .for_each(|finding| finding.detail = host_details::anonymize(&finding.detail, &home));
    }

    let code = u8::from(!is_healthy(&findings));
    if format.json {
        let to_json = |host::Finding { check, status, detail }| json!({"check": check, "status": status, "detail": detail});
        print::json(findings.into_iter().map(to_json).collect::<Value>());
    } else {
        print::columns(findings.into_iter().map(|found| [found.status, found.check, found.detail]).collect());
    }
    Ok(code)
}

async fn examine(home: &Home, config: &Config, backend: Option<BackendChoice>) -> Result<Vec<host::Finding>> {
    let asked = tokio::time::timeout(SUPERVISOR_DEADLINE, ask_supervisor(home, backend)).await;
    let (supervisor, asked) = match asked.context("no answer").flatten() {
        Ok(Some(findings)) => (Finding::Good("it runs, and made the checks below".into()), Some(findings)),
        Ok(None) => (
            Finding::Good("none runs; the checks below are for one that this shell would start".into()),
            None,
        ),
        Err(error) => {
            let advice =
                "the checks below are for one that this shell would start, as `airlock restart` does";
            (Finding::Warning(format!("it could not be asked ({error}); {advice}")), None)
        }
    };
    let findings = match asked {
        Some(findings) => findings,
        None => {
            let choice = backend.unwrap_or(config.backend);
            examine_here(home, config, choice).await?.into_iter().map(to_message).collect()
        }
    };
    Ok([to_message(("supervisor", supervisor))].into_iter().chain(findings).collect())
}

/// The trial VM needs the block store, if the home has one. The lock keeps a new supervisor from losing it.
async fn examine_here(
    home: &Home,
    config: &Config,
    choice: BackendChoice,
) -> Result<Vec<(&'static str, Finding)>> {
    let store = BlockStore(home);
    let lock =
        store.is_in_use().then(|| home.prepare().ok()).flatten().filter(|lock| lock.try_lock().is_ok());
    if let Some(Err(error)) = lock.as_ref().map(|_| store.mount()) {
        return Ok(vec![("store", Finding::Bad(error.to_string()))]);
    }
    let findings = vmm::examine(&Backends::default(), home, config, choice).await;
    if lock.is_some() {
        store.close();
    }
    findings
}

async fn ask_supervisor(home: &Home, backend: Option<BackendChoice>) -> Result<Option<Vec<host::Finding>>> {
    let Some(stream) = daemon::connect(home).await? else { return Ok(None) };
    let request = host::ExamineRequest { backend: backend_name(backend) };
    Ok(Some(reply_of(Connection::over(stream).await?.api().examine(request).await)?.findings))
}

fn space(home: &Home) -> Finding {
    let path = home.path().display();
    let free = home
        .path()
        .ancestors()
        .find_map(|folder| rustix::fs::statvfs(folder).ok())
        .map_or(0, |fs| fs.f_bavail * fs.f_frsize);
    match home.prepare() {
        Err(error) => Finding::Bad(error.to_string()),
        Ok(_) if free < 2 * GIB => Finding::Warning(format!(
            "{path} has only {} free; templates and disks need more",
            units::size(free)
        )),
        Ok(_) => Finding::Good(format!("{path}, {} free", units::size(free))),
    }
}

fn reflinks(home: &Home) -> Finding {
    let store = BlockStore(home);
    match airlock_common::files::has_reflinks(home.path()) {
        Ok(true) => Finding::Good("a checkpoint costs only what has changed".into()),
        _ if store.is_in_use() => {
            Finding::Good("by the block store, a checkpoint costs only what has changed".into())
        }
        _ if store.is_wanted() => Finding::Warning(
            "none yet; the first supervisor makes a block store for them, given mkfs.xfs and loop devices"
                .into(),
        ),
        _ => Finding::Warning(format!(
            "none here, so each checkpoint and fork copies its disk; {}",
            storage::ADVICE
        )),
    }
}
