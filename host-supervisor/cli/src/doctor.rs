//! `doctor`: what this host can do. It needs no supervisor, since that may be what is broken.

use airlock_common::config::{BackendChoice, Config};
use airlock_common::error::Result;
use airlock_common::home::Home;
use airlock_common::units::{self, GIB};
use airlock_vmm as vmm;
use airlock_vmm::Finding;
use serde_json::{Value, json};

use crate::flags::Format;
use crate::print;

/// Exits with 1 if something would keep sandboxes from running.
pub fn doctor(backend: Option<BackendChoice>, format: Format) -> Result<u8> {
    let home = Home::from_env()?;
    let mut findings = vec![("home", space(&home))];
    let config = Config::load(&home).unwrap_or_else(|error| {
        findings.push(("config", Finding::Bad(error.to_string())));
        Config::default()
    });
    findings.extend(vmm::examine(&home, &config, backend.unwrap_or(config.backend)));
    findings.push(("tools", tools()));
    findings.push(("reflinks", reflinks(&home)));

    let healthy = !findings.iter().any(|(_, finding)| matches!(finding, Finding::Bad(_)));
    let rows = findings.into_iter().map(|(check, finding)| match finding {
        Finding::Good(detail) => ["ok".into(), check.into(), detail],
        Finding::Warning(detail) => ["warning".into(), check.into(), detail],
        Finding::Bad(detail) => ["error".into(), check.into(), detail],
    });
    if format.json {
        let to_json = |[status, check, detail]: [String; 3]| json!({"check": check, "status": status, "detail": detail});
        print::json(rows.map(to_json).collect::<Value>());
    } else {
        print::columns(rows.collect());
    }
    Ok(u8::from(!healthy))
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
    match airlock_common::files::has_reflinks(home.path()) {
        Ok(true) => Finding::Good("a checkpoint costs only what has changed".into()),
        _ => Finding::Warning(
            "none here, so a checkpoint or fork copies the written part of the disk while the sandbox is stopped; put AIRLOCK_HOME on XFS or btrfs".into(),
        ),
    }
}

fn tools() -> Finding {
    let mut packages: Vec<&str> =
        airlock_image::missing_tools().into_iter().map(|(_, package)| package).collect();
    packages.dedup();
    if packages.is_empty() {
        Finding::Good("all that building a template needs is installed".into())
    } else {
        Finding::Bad(format!("building a template needs more; apt-get install {}", packages.join(" ")))
    }
}
