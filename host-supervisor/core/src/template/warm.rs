//! Brings a warm template's processes up before its snapshot.

use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_protocol::INIT_JOB;
use airlock_protocol::guest::{Command, Request, reply, request, work};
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
    let spawn = async |script: &str, kind: fn(Command) -> work::Kind| {
        let argv = ["/bin/sh", "-c", script].map(Vec::from).into();
        let env = warm.egress.placeholders().map(String::into_bytes).collect();
        let mut command = Command { argv, env, ..Command::default() };
        apply_config(&template.config, &mut command);
        vm.live.guest.start(kind(command)).await
    };
    let mut output = Output::new(progress.clone());
    let mut last_failure = None;
    let mut until_success = async |script: &str| loop {
        let mut check = spawn(script, work::Kind::Command).await.context("--ready")?;
        match Output::new(Progress::silent()).follow(&mut check, "--ready").await {
            Ok(()) => return check.leave().await,
            Err(error) => last_failure = Some(error),
        }
        sleep(CHECK_INTERVAL).await;
    };
    let warming = async {
        if template.startup.init {
            check_init(vm).await?;
            until_success(&template.startup.ready).await?;
            check_init(vm).await?;
        }
        let kind = if warm.restarts { work::Kind::Service } else { work::Kind::Command };
        let mut start = spawn(&warm.start, kind).await.context("--start")?;
        let mut ready = std::pin::pin!(async {
            if warm.ready.is_empty() {
                sleep(UNCHECKED_START).await;
                return Ok(());
            }
            until_success(&warm.ready).await
        });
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
        let what = if warm.start.is_empty() && template.startup.init { "--init" } else { "--start" };
        let late = Refusal::BuildTimedOut(format!("{what} was not ready within {limit}")).into_error();
        let late = output.with_last_lines(late);
        last_failure.into_iter().fold(late, |late, why| {
            late.with_suffix(format_args!("\n{why}")).with_refusals(why.refusals().to_vec())
        })
    })
}

async fn check_init(vm: &BuildVm) -> Result<()> {
    let request = Request { id: String::new(), kind: Some(request::Kind::Process(INIT_JOB.into())) };
    match vm.live.guest.call(request).await?.kind {
        Some(reply::Kind::Processes(list)) if list.processes.iter().any(|init| init.done.is_none()) => Ok(()),
        _ => Err(error!(
            Invalid,
            "--init: the image's /sbin/init is missing, or has exited; install one, such as Debian's systemd-sysv"
        )),
    }
}
