//! Reads the history, of sandboxes that are here and of those that are gone.

use std::sync::Arc;

use airlock_common::error::Result;
use airlock_common::ids::Named;
use airlock_common::task::blocking;

use super::registry::Supervisor;
use crate::history::{Entry, Page, Reading, Subject};
use crate::sandbox::Sandbox;

impl Supervisor {
    /// `wanted` is an id, a name or a prefix of an id. Without it, this reads the entries of all sandboxes.
    pub async fn history(self: &Arc<Self>, wanted: Option<String>, follow: bool) -> Result<Reading> {
        let supervisor = self.clone();
        blocking(move || {
            let history = &supervisor.history;
            let Some(wanted) = wanted else { return history.read(None, follow) };
            let subject = |sandbox: Sandbox| Subject {
                id: sandbox.id().into(),
                name: sandbox.name().into(),
                owner: sandbox.owner(),
            };
            let found = history.find(&wanted, supervisor.list().into_iter().map(subject).collect())?;
            let mut reading = history.read(Some(&found.id), follow)?;
            // A sandbox that has gone since the read has its last entries on their way.
            if supervisor.get(&found.id).is_none() {
                reading = history.read(Some(&found.id), false)?;
            }
            Ok(reading)
        })
        .await
    }

    /// Returns `None` if the history has nothing of that owner's sandbox.
    pub(crate) async fn history_page(
        &self,
        owner: String,
        id: String,
        page: Page,
    ) -> Result<Option<Vec<Entry>>> {
        let history = self.history.clone();
        blocking(move || history.page(&owner, &id, page)).await
    }
}
