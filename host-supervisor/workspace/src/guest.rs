//! The requests to a guest's agent, as blocking calls with deadlines.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use airlock_client::internal::JobWriter;
use airlock_client::{Command, Event, Sandbox};
use airlock_common::error::{Context, Result, error};
use airlock_common::job::{Job, Records};
use airlock_protocol::guest::workspace_path::State;
use airlock_protocol::guest::{
    Empty, FileOp, UserPath, WorkspaceEntry, WorkspacePath, WorkspaceWork, file_op, file_work, request,
    workspace_work,
};
use airlock_protocol::host;
use prost::Message;
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::select::{Entries, Scanner};
use crate::workspace::LABEL;

/// A guest has this long for each answer, and [`TOTAL_TIMEOUT`] for all of one command's.
const STEP_TIMEOUT: Duration = Duration::from_mins(10);
const TOTAL_TIMEOUT: Duration = Duration::from_hours(2);

/// A sandbox that has a workspace.
#[derive(Clone)]
pub struct Guest {
    pub(crate) about: host::Sandbox,
    sandbox: Sandbox,
    runtime: Handle,
    deadline: Instant,
}

impl Guest {
    /// This is made on an async thread, and used on another.
    pub async fn new(sandbox: Sandbox) -> Result<Self> {
        let asked = host::SandboxRef { sandbox: sandbox.id().into() };
        let about = airlock_client::internal::reply_of(sandbox.api().inspect(asked).await)?;
        if !about.labels.contains_key(LABEL) {
            return Err(error!(
                Refused,
                "sandbox {} has no workspace; create one with --workspace DIR",
                sandbox.id()
            ));
        }
        Ok(Self { about, sandbox, runtime: Handle::current(), deadline: Instant::now() + TOTAL_TIMEOUT })
    }

    pub fn workspace_id(&self) -> &str {
        &self.about.labels[LABEL]
    }

    fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let deadline = self.deadline.min(Instant::now() + STEP_TIMEOUT);
        let answer = self.runtime.block_on(async { tokio::time::timeout_at(deadline, work).await });
        answer.map_err(|_| {
            error!(Unavailable, "the sandbox took too long to answer; if it is stuck, roll it back")
        })?
    }

    fn start(&self, dir: &Path, kind: workspace_work::Kind, paths: Vec<WorkspacePath>) -> Result<Job> {
        let work = file_work::Kind::Workspace(WorkspaceWork { kind: Some(kind) });
        let input: Vec<u8> = paths.iter().flat_map(Message::encode_length_delimited_to_vec).collect();
        self.wait(async {
            let (job, mut stdin) = self.sandbox.files().start(dir, work).await?.with_input()?;
            // If the guest has stopped listening, the job's result says why.
            if stdin.write(input).await.is_ok() {
                stdin.close();
            }
            Ok(job)
        })
    }

    pub(crate) fn update_index(&self, dir: &Path, name: &str, files: Vec<(Vec<u8>, State)>) -> Result<()> {
        let paths =
            files.into_iter().map(|(path, state)| WorkspacePath { path, state: state.into() }).collect();
        self.wait(self.start(dir, workspace_work::Kind::Index(name.into()), paths)?.finished())
    }

    /// Unpacks what `write` writes. The files belong to the image's user, as whom commands run.
    pub(crate) fn unpack(&self, dir: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let user = &self.about.user;
        let path =
            UserPath { path: dir.as_os_str().as_encoded_bytes().into(), user: user.clone(), elevated: true };
        let make_dir = FileOp { path: Some(path), kind: Some(file_op::Kind::MakeDir(Empty {})) };
        self.wait(self.sandbox.call(request::Kind::File(make_dir)))?;
        let work = file_work::Kind::Unpack(file_work::Unpack { root: None });
        let (mut job, input) = self.wait(self.sandbox.files().user(user).start(dir, work))?.with_input()?;
        let mut writer = JobWriter::new(input, self.runtime.clone(), Some(STEP_TIMEOUT));
        let sent = write(&mut writer).and_then(|()| writer.flush().context("sending the files"));
        writer.finish(sent)?;
        self.wait(job.finished())
    }

    /// Runs a script in the workspace, and says whether it succeeded. Its output is dropped.
    pub(crate) fn run(&self, dir: &Path, script: &str, input: Vec<u8>) -> Result<bool> {
        let command = Command::new(["sh", "-c", script]).current_dir(dir).stdin().timeout(STEP_TIMEOUT);
        self.wait(async {
            let mut process = self.sandbox.spawn(command).await?;
            if let Some(mut stdin) = process.take_stdin() {
                let _ = stdin.write(input).await;
                stdin.close();
            }
            loop {
                if let Event::Exit(exit) = process.next_event().await? {
                    return Ok(exit.code() == 0);
                }
            }
        })
    }

    pub(crate) fn scanner<'a>(&'a self, dir: &'a Path) -> Box<Scanner<'a>> {
        Box::new(move |kind, paths: Vec<Vec<u8>>| -> Result<Entries<'a>> {
            let paths = paths.into_iter().map(|path| WorkspacePath { path, state: 0 }).collect();
            let mut records = Records::new(self.start(dir, kind, paths)?);
            Ok(Box::new(std::iter::from_fn(move || self.wait(records.next::<WorkspaceEntry>()).transpose())))
        })
    }
}
