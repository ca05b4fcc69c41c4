//! The tool that shows the workspace's changes. No tool applies them: that stays with the user.

use airlock_common::error::Result;
use airlock_common::task::blocking;
use airlock_workspace::{Guest, PatchStyle, Remark, Summary};

use crate::clip::ClippedOutput;
use crate::session::Session;
use crate::tools::Diff;

pub async fn diff(session: &Session, diff: Diff) -> Result<String> {
    let guest = Guest::new(session.find(&diff.sandbox).await?.sandbox.clone()).await?;
    let workspaces = session.workspaces.clone();
    let mut text = ClippedOutput::new(session.limits.max_output);
    blocking(move || {
        let outcome = workspaces.look(&guest)?;
        let summary = Summary::of(&outcome.changes().stat()?);
        let sandbox = outcome.sandbox();
        text.push(
            format!("{summary}. The user can take them with `airlock workspace apply {sandbox}`.\n")
                .as_bytes(),
        );
        let left_out = &outcome.left_out;
        if !left_out.is_empty() {
            text.push(format!("Left out:{}\n", Remark::list(left_out)).as_bytes());
        }
        text.push(&outcome.changes().patch(PatchStyle::Readable)?);
        Ok(text.into_text())
    })
    .await
}
