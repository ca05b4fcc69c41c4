//! Brings a warm template's processes up before its snapshot.

use std::time::Duration;

use airlock_common::error::{Context, Result};
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_protocol::guest::{Command, work};
use tokio::time::sleep;

use super::build_vm::BuildVm;
use super::output::Output;
use crate::records::{TemplateRecord, WarmStart, apply_config};

/// How long a start command is given when nothing says that it is ready.
const UNCHECKED_START: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub async fn warm_up(
    vm: &BuildVm,
    template: &TemplateRecord,
    warm: &WarmStart,
    progress: &Progress,
) -> Result<()> {
    let spawn = async |script: &str| {
        let argv = ["/bin/sh", "-c", script].map(Vec::from).into();
        let env = warm.egress.placeholders().map(String::into_bytes).collect();
        let mut command = Command { argv, env, ..Command::default() };
        apply_config(&template.config, &mut command);
        vm.live.guest.start(work::Kind::Command(command)).await
    };
    let mut output = Output::new(progress.clone());
    let mut last_failure = None;
    let ready = async {
        if warm.ready.is_empty() {
            sleep(UNCHECKED_START).await;
            return Ok(());
        }
        loop {
            let mut check = spawn(&warm.ready).await.context("--ready")?;
            match Output::new(Progress::silent()).follow(&mut check, "--ready").await {
                Ok(()) => return check.leave().await,
                Err(error) => last_failure = Some(error),
            }
            sleep(CHECK_INTERVAL).await;
        }
    };
    let warming = async {
        let mut start = spawn(&warm.start).await.context("--start")?;
        let mut ready = std::pin::pin!(ready);
        tokio::select! {
            outcome = &mut ready => outcome?,
            // It may have put its server in the background.
            outcome = output.follow(&mut start, "--start") => {
                outcome?;
                if !warm.ready.is_empty() {
                    ready.await?;
                }
            }
        }
        start.leave().await
    };
    let limit = Duration::from_millis(warm.timeout_ms);
    vm.run_within(limit, progress, warming).await?.ok_or_else(|| {
        let limit = humantime::format_duration(limit);
        let late = Refusal::BuildTimedOut(format!("--start was not ready within {limit}")).into_error();
        let late = output.with_last_lines(late);
        last_failure.into_iter().fold(late, |late, why| {
            late.with_suffix(format_args!("\n{why}")).with_refusals(why.refusals().to_vec())
        })
    })
}
