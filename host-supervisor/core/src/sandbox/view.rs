//! What a sandbox's task shows to its handles.

use std::sync::Arc;

use airlock_common::error::{Error, error};
use airlock_common::refusal::{HUNG_CAUSE, Refusal, STALLED_CAUSE};
use airlock_vmm::{KillSwitch, VmmVersion};

use crate::guest::Guest;
use crate::live_vm::LiveVm;
use crate::records::{SandboxRecord, State};

#[derive(Clone)]
pub struct View {
    pub record: SandboxRecord,
    /// The VMM's process id and version, while there is one.
    pub vmm: Option<(u32, VmmVersion)>,
    pub is_hung: bool,
    pub is_stalled: bool,
    pub(super) kill_switch: KillSwitch,
}

impl View {
    pub(super) fn new(record: &SandboxRecord, live: Option<&LiveVm>, is_stalled: bool) -> Self {
        Self {
            record: record.clone(),
            vmm: live.map(|live| (live.vm.pid(), live.vm.metadata.build.clone())),
            is_hung: live.is_some_and(|live| live.guest.is_hung()),
            is_stalled,
            kill_switch: live.map(|live| live.vm.kill_switch()).unwrap_or_default(),
        }
    }

    /// Says whether the guest, running or saved with its memory, was offered VMX or SVM.
    pub fn has_nested_virtualization(&self) -> bool {
        let build = match &self.record.state {
            State::Paused { folder: Some(_), saved, .. } => Some(&saved.build),
            _ => self.vmm.as_ref().map(|(_, build)| build),
        };
        build.is_some_and(|build| !build.hides_virtualization)
    }

    /// Returns the state's name, and its cause if that is a fault.
    pub fn state(&self) -> (&'static str, &str) {
        match &self.record.state {
            State::Running { .. } if self.is_stalled => ("stalled", STALLED_CAUSE),
            State::Running { .. } if self.is_hung => ("hung", HUNG_CAUSE),
            State::Running { .. } => ("running", ""),
            State::Paused { .. } => ("paused", ""),
            State::Lost { cause } => ("lost", cause),
        }
    }
}

/// The guest and its users are under one lock, so that an idle pause and a new request can't both win.
#[derive(Default)]
pub(super) struct GuestAccess {
    pub guest: Option<Arc<Guest>>,
    pub users: usize,
}

pub(super) fn removed(id: &str) -> Error {
    error!(NotFound, "sandbox {id} was removed")
}

pub(super) fn not_running(record: &SandboxRecord) -> Error {
    let id = record.id.clone();
    match &record.state {
        State::Lost { cause } => Refusal::Lost { id, last_checkpoint: record.parent.clone() }
            .into_error()
            .with_suffix(format_args!(". The cause: {cause}")),
        _ => Refusal::Paused { id }.into_error(),
    }
}
