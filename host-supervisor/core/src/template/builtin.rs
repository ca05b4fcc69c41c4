//! The templates that are built from Debian on their first use. They are the operator's, and anyone may
//! use them.

use airlock_common::error::{Context, Result};
use airlock_common::units::{self, GIB};
use airlock_common::{OPERATOR, ids};
use airlock_image::{self as builder, BASE_RECIPE};
use airlock_vmm::Size;

use super::debian::DebianBuilder;
use crate::image;
use crate::records::{Startup, TemplateRecord, WarmStart};

pub const BASE: &str = "base";
/// The server starts in the background, so that it is not among the sandbox's commands.
const START_INTERPRETER: &str = "setsid -f airlock-interpreter >/var/log/airlock-interpreter.log 2>&1";
const INTERPRETER_IS_READY: &str =
    "curl -fsS http://127.0.0.1:49999/health || ! tail /var/log/airlock-interpreter.log";
const DOCKER_IS_READY: &str = "docker info";
const READY_TIMEOUT_MS: u64 = 600_000;

#[derive(Clone, Copy)]
pub enum BuiltIn {
    Base,
    Interpreter,
    Docker,
}

impl BuiltIn {
    pub const ALL: [Self; 3] = [Self::Base, Self::Interpreter, Self::Docker];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|template| template.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Base => BASE,
            Self::Interpreter => "code-interpreter-v1",
            Self::Docker => "docker",
        }
    }

    pub fn size(self) -> Size {
        match self {
            Self::Base => Size::default(),
            Self::Interpreter => Size { memory_bytes: GIB, ..Size::default() },
            Self::Docker => Size { memory_bytes: 2 * GIB, disk_bytes: 32 * GIB, ..Size::default() },
        }
    }

    pub fn recipe(self) -> String {
        match self {
            Self::Base => BASE_RECIPE.into(),
            Self::Interpreter => builder::interpreter_recipe(),
            Self::Docker => builder::docker_recipe(),
        }
    }

    /// Finds a finished image, or builds one. Returns its id.
    pub fn image(self, debian: &DebianBuilder) -> Result<String> {
        let home = &debian.vms.home;
        let name = self.name();
        let recipe = self.recipe();
        if let Some(id) = image::find_by_recipe(home, &recipe) {
            return Ok(id);
        }
        let time = if matches!(self, Self::Base) { "about a minute" } else { "a few minutes" };
        debian.progress.report(format!(
            "building the {name} template from Debian 13; this happens once, and takes {time}"
        ));
        let out = home.scratch()?;
        let scratch = home.scratch()?;
        let building = format!("building the {name} template");
        let built = debian.with_build(|build| match self {
            Self::Base => build.base(out.path(), scratch.path()),
            Self::Interpreter => build.interpreter(out.path(), scratch.path()),
            Self::Docker => build.docker(out.path(), scratch.path()),
        });
        built.context(&building)?;
        image::add_built(home, out.path(), &recipe).context(&building)
    }

    pub fn record(self, image: String) -> TemplateRecord {
        let plain = TemplateRecord {
            id: ids::new(),
            owner: OPERATOR.into(),
            name: self.name().into(),
            image,
            created_ms: units::now_ms(),
            size: self.size(),
            ..TemplateRecord::default()
        };
        let warm = |start: &str, ready: &str, restarts| {
            Some(WarmStart {
                start: start.into(),
                ready: ready.into(),
                timeout_ms: READY_TIMEOUT_MS,
                restarts,
                ..WarmStart::default()
            })
        };
        match self {
            Self::Base => plain,
            Self::Interpreter => {
                TemplateRecord { warm: warm(START_INTERPRETER, INTERPRETER_IS_READY, false), ..plain }
            }
            Self::Docker => TemplateRecord {
                warm: warm("exec dockerd --log-level warn", DOCKER_IS_READY, true),
                startup: Startup { init: false, ready: DOCKER_IS_READY.into() },
                ..plain
            },
        }
    }
}

pub fn built_in_names() -> impl Iterator<Item = &'static str> {
    BuiltIn::ALL.into_iter().map(BuiltIn::name)
}

/// Such a template is every owner's, and is built on its first use.
pub fn is_built_in(name: &str) -> bool {
    BuiltIn::named(name).is_some()
}

/// Every template that a user has built has a source.
pub fn is_built_in_record(template: &TemplateRecord) -> bool {
    template.owner == OPERATOR && template.source.is_empty() && is_built_in(&template.name)
}

/// No user's template may have such a name. Users had `docker` before it was built in, and theirs hides ours.
pub fn is_reserved(name: &str) -> bool {
    matches!(BuiltIn::named(name), Some(BuiltIn::Base | BuiltIn::Interpreter)) || name == "scratch"
}
