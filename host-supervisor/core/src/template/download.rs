//! Downloads the file of an `ADD`, under the build's network rules.

use std::io::Write;
use std::time::{Duration, SystemTime};

use airlock_common::error::{Context, Result};
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_egress::Egress;
use tokio::task::block_in_place;

use super::build_vm::{BuildVms, build_stopped};
use super::request::BuildRequest;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);

/// Returns when the file was last modified, if the server says.
pub async fn download(
    vms: &BuildVms,
    request: &BuildRequest,
    progress: &Progress,
    url: &str,
    file: &mut dyn Write,
) -> Result<Option<SystemTime>> {
    let folder = vms.home.scratch()?;
    let egress = Egress::new(&vms.gateway, &request.owner, request.egress.clone(), folder.path().into());
    let mut write = |data: &[u8]| block_in_place(|| file.write_all(data)).context("saving the file");
    let limit = request.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let outcome = tokio::select! {
        outcome = airlock_egress::download(&egress, url, &mut write) => outcome,
        () = progress.cancelled() => Err(build_stopped()),
        () = tokio::time::sleep(limit) => {
            let limit = humantime::format_duration(limit);
            Err(Refusal::BuildTimedOut(format!("the download did not end within {limit}")).into_error())
        }
    };
    egress.audit.close();
    // A refusal that a rule would mend is told as a `RUN`'s is, so that front ends can name their flag.
    outcome.map_err(|error| match egress.audit.blocked() {
        blocked if blocked.is_empty() => error,
        blocked => Refusal::BuildBlocked(blocked).into_error(),
    })
}
