//! What a build is asked to make.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use airlock_common::config::BackendChoice;
use airlock_egress::Rules;
use airlock_image::{Dockerfile, Inputs};
use airlock_vmm::{Machine, Size};

use super::build_vm::Payer;
use super::sdk::SdkBuild;

pub enum Source {
    Image(String),
    Dockerfile(Dockerfile, Inputs),
}

/// Its paths are opened as they are, so they must be the supervisor's own or the operator's.
pub struct BuildRequest {
    pub owner: String,
    pub name: String,
    pub source: Source,
    pub docker_config: Option<PathBuf>,
    pub kernel: Option<PathBuf>,
    pub backend: Option<BackendChoice>,
    /// The size of its steps' VMs, and its sandboxes' default.
    pub size: Size,
    /// The caller holds room in the owner's account for a VM of this size, which the steps then get instead.
    pub reserved: Option<Machine>,
    /// The rules for its steps and its start command.
    pub egress: Rules,
    pub sdk: Option<SdkBuild>,
    /// The values for `RUN --mount=type=secret`, by id.
    pub build_secrets: BTreeMap<String, Vec<u8>>,
    pub init: bool,
    pub start: String,
    pub ready: String,
    /// The limit for each step, and for getting ready.
    pub timeout: Option<Duration>,
}

impl BuildRequest {
    pub(super) fn payer(&self) -> Payer<'_> {
        Payer { owner: &self.owner, reserved: self.reserved, is_create: false }
    }

    /// Asks for an image as it is, with no steps.
    pub fn of_image(owner: &str, reference: &str) -> Self {
        Self {
            owner: owner.into(),
            name: reference.into(),
            source: Source::Image(reference.into()),
            docker_config: None,
            kernel: None,
            backend: None,
            size: Size::default(),
            reserved: None,
            egress: Rules::default(),
            sdk: None,
            build_secrets: BTreeMap::new(),
            init: false,
            start: String::new(),
            ready: String::new(),
            timeout: None,
        }
    }
}
