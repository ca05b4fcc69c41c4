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
use super::sdk::in_login_shell;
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
    let guest = &vm.live.guest;
    let mut output = Output::new(progress.clone());
    let mut last_failure = None;
    let mut until_success = async |command: Command| loop {
        let mut check = guest.start(work::Kind::Command(command.clone())).await.context("--ready")?;
        match Output::new(Progress::silent()).follow(&mut check, "--ready").await {
            Ok(()) => return check.leave().await,
            Err(error) => last_failure = Some(error),
        }
        sleep(CHECK_INTERVAL).await;
    };
    let in_order: Vec<&WarmStart> = warm.service.as_deref().into_iter().chain([warm]).collect();
    let warming = async {
        if template.startup.init {
            check_init(vm).await?;
            until_success(command(template, warm, &template.startup.ready)).await?;
            check_init(vm).await?;
        }
        for warm in in_order {
            let kind = if warm.restarts { work::Kind::Service } else { work::Kind::Command };
            let mut start =
                guest.start(kind(command(template, warm, &warm.start))).await.context("--start")?;
            let mut ready = std::pin::pin!(async {
                if warm.ready.is_empty() {
                    sleep(UNCHECKED_START).await;
                    return Ok(());
                }
                until_success(command(template, warm, &warm.ready)).await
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
            start.leave().await?;
        }
        Ok(())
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

fn command(template: &TemplateRecord, warm: &WarmStart, script: &str) -> Command {
    let argv = if warm.login_shell {
        in_login_shell(script)
    } else {
        ["/bin/sh", "-c", script].map(String::from).into()
    };
    let argv = argv.into_iter().map(String::into_bytes).collect();
    let env = warm.egress.placeholders().map(String::into_bytes).collect();
    let mut command = Command { argv, env, ..Command::default() };
    let mut context = warm.context.as_ref().unwrap_or(&template.config).clone();
    // An inherited command also sees the variables that every process of its sandbox has.
    context.env = template.config.env.clone().into_iter().chain(context.env).collect();
    apply_config(&context, &mut command);
    command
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
